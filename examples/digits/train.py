"""Train the example checkpoint with MXNet, and write sample inputs for it.

    pip install mxnet==1.9.1 numpy==1.23.5 scikit-learn      # Python 3.10
    python train.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak, UCI Machine Learning Repository, CC BY 4.0): 1,797 images of 8x8 pixels from 0 to 16.
"""

import json
from pathlib import Path

import mxnet as mx
import numpy as np
from sklearn.datasets import load_digits

HERE = Path(__file__).parent
HELD_OUT = 300
EPOCHS = 30


def network():
    layer = mx.sym.var("data") / 16
    for index, filters in enumerate((16, 32), 1):
        layer = mx.sym.Convolution(
            layer, kernel=(3, 3), pad=(1, 1), num_filter=filters, no_bias=True, name=f"conv{index}"
        )
        layer = mx.sym.BatchNorm(layer, fix_gamma=False, name=f"bn{index}")
        layer = mx.sym.Activation(layer, act_type="relu", name=f"relu{index}")
        layer = mx.sym.Pooling(layer, kernel=(2, 2), stride=(2, 2), name=f"pool{index}")
    layer = mx.sym.FullyConnected(mx.sym.Dropout(layer, p=0.3), num_hidden=10, name="fc")
    return mx.sym.SoftmaxOutput(layer, name="softmax")


def main():
    mx.random.seed(0)
    np.random.seed(0)
    digits = load_digits()
    images, labels = digits.images[:, None].astype("float32"), digits.target
    training = mx.io.NDArrayIter(images[:-HELD_OUT], labels[:-HELD_OUT], 50, shuffle=True)
    held_out = mx.io.NDArrayIter(images[-HELD_OUT:], labels[-HELD_OUT:], 50)

    module = mx.mod.Module(network())
    module.fit(
        training,
        optimizer="adam",
        optimizer_params={"learning_rate": 0.003},
        initializer=mx.init.Xavier(),
        num_epoch=EPOCHS,
    )
    module.save_checkpoint(str(HERE / "digits"), EPOCHS)
    print("held-out", module.score(held_out, "accuracy"))

    signature = {"inputs": [{"data_name": "data", "data_shape": [0, 1, 8, 8]}]}
    (HERE / "signature.json").write_text(json.dumps(signature) + "\n")
    seven = next(i for i in range(len(labels) - HELD_OUT, len(labels)) if labels[i] == 7)
    rows = ",\n".join("    " + ",".join(f"{int(v):3}" for v in row) for row in images[seven, 0])
    tensor = f'"name": "data", "datatype": "FP32", "shape": [1, 1, 8, 8], "data": [\n{rows}\n]'
    (HERE / "request.json").write_text(f'{{"inputs": [{{{tensor}}}]}}\n')
    np.savez_compressed(HERE / "samples.npz", data=images[:200].astype("uint8"))
    np.savez_compressed(
        HERE / "held_out.npz", data=images[-HELD_OUT:].astype("uint8"), label=labels[-HELD_OUT:]
    )


if __name__ == "__main__":
    main()
