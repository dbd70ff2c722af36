"""Models that did not come from MXNet. The first use downloads them from Hugging Face."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.peers import CACHE, peer_python

NAMES = "BERT", "ResNet-50"


def recording(name):
    """PyTorch's inputs and outputs at batch 1, as `symserve verify` reads them."""
    # The recording is written last, so it marks a finished export.
    if not (file := CACHE / "exported" / f"{name}.npz").exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        python = peer_python("torch", "torch==2.13.0", "transformers", "onnxscript")
        script = Path(__file__).with_name("pytorch_export.py")
        subprocess.run(
            [python, script, name, file.with_suffix(".onnx")], stdout=sys.stderr, check=True
        )
    return file


def exported(name):
    """The ONNX file, and its inputs by name."""
    return recording(name).with_suffix(".onnx"), _arrays(name, "in:")


def answers(name):
    """PyTorch's outputs for those inputs, in order."""
    return list(_arrays(name, "out:").values())


def _arrays(name, prefix):
    with np.load(recording(name)) as arrays:
        return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
