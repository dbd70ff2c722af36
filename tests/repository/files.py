"""Models on disk whose answers tell them apart."""

import shutil

import numpy as np
import onnx

from tests.support import DIGITS, model


def adder(amount, size=1):
    """y = x + amount, by way of a weight of `size` floats."""
    built = model("(float[N] x) => (float[N] y) <int64 i = {0}> { a = Gather(w, i) y = Add(x, a) }")
    if size > 1:  # with an index that is not constant, the weight cannot be folded away
        built = model("""(float[N] x) => (float[N] y) {
            i = Cast<to = 7>(x) a = Gather(w, i) y = Add(x, a) }""")
    weight = onnx.numpy_helper.from_array(np.full(size, amount, np.float32), "w")
    built.graph.initializer.append(weight)
    return built


def put(path, content):
    """A number stands for its adder. Written in place, as `cp` does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    content = adder(content) if isinstance(content, int) else content
    path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    return path


def put_external(path, amount, location="weights.bin"):
    built = adder(amount, size=4096)
    weight = built.graph.initializer[-1]
    data = weight.raw_data
    onnx.external_data_helper.set_external_data(weight, location)
    weight.ClearField("raw_data")
    put(path, built)
    return data


def put_digits(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("digits-symbol.json", "digits-0030.params", "signature.json", "synset.txt"):
        shutil.copy(DIGITS / name, folder)
    return folder
