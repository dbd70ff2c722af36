"""Export a pretrained model as a PyTorch user would, and record PyTorch's answers beside it."""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

name, file = sys.argv[1], Path(sys.argv[2])
torch.manual_seed(0)
if name == "BERT":
    model = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased")
    tokens = torch.randint(1000, 20_000, (2, 128))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    axes = {0: "batch", 1: "tokens"}
else:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    patches = torch.randn(2, 3, 14, 14)
    inputs = {"pixel_values": torch.nn.functional.interpolate(patches, 224, mode="bicubic")}
    axes = {0: "batch"}

# It is traced on two rows, because the exporter takes an axis of 1 for a fixed one.
first = {key: tensor[:1] for key, tensor in inputs.items()}
with torch.no_grad():
    outputs = model.eval()(**first)
torch.onnx.export(
    model,
    kwargs=inputs,
    f=file,
    output_names=list(outputs),
    dynamic_shapes=dict.fromkeys(inputs, axes),
    external_data=False,
    verbose=False,
)
np.savez(
    file.with_suffix(".npz"),
    names=list(outputs),
    **{f"in:{key}": tensor.numpy() for key, tensor in first.items()},
    **{f"out:{index}": tensor.numpy() for index, tensor in enumerate(outputs.values())},
)
