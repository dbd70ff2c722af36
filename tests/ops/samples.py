"""Operators and models that several of these tests use."""

import json
import math
import os
import subprocess
import sys

import numpy as np
import onnx.parser

import symserve
from symserve import TensorType
from tests.support import ROOT

X = np.random.default_rng(0).normal(size=(5, 3)).astype("f")
PLACES = np.array([2, 0, 1, 1, 2])
#: `total` is read by nothing, and `k` is a constant.
PICK = """(float[N,3] x, int64[N] at) => (float[N] y)
<float[N] p, double[N] total, float[1] k = {4}> {
    a = Neg(x)
    p, total = symserve.pick<scale = [2, 3], exp = 1>(a, at, k)
    y = Neg(p)
}"""
PICKED = -(6 * np.exp(-X[np.arange(5), PLACES]) + 4)


def model(text):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21, "symserve" : 1, "other" : 1]> test {text}'
    )


def unary(node, shape="N,3"):
    return model(f"(float[{shape}] x) => (float[{shape}] y) {{ y = symserve.{node}(x) }}")


def product(pair):
    return pair[0] * pair[1]


def define_pick():
    @symserve.operator("pick", outputs=["picked", "total"], batched=["x", "at"])
    def pick(x, at, k, *, scale: tuple[int, ...] = (1, 1), exp=False, shift: float = 0):
        if len(x.shape) != 2:
            raise ValueError("x must be a matrix")
        return TensorType(at.shape, x.dtype), TensorType(at.shape, "float64")

    @pick.kernel
    def _(index, x, at, k, picked, total, *, shift, exp, scale):
        (row,) = index
        if at[row] < 0:
            raise ValueError("a place is negative")
        value = x[row, at[row]]
        picked[row] = product(scale) * (math.exp(value) if exp else value) + k[0] + shift
        for column in range(x.shape[1]):
            total[row] += x[row, column]

    return pick


def define_twice(**options):
    twice = symserve.operator("twice", **options)(lambda x: x)
    twice.numpy(lambda x: 2 * x)
    return twice


def write_symbol(folder, *nodes, heads=None):
    """Each node is (op, name, attributes, inputs), where an input is a place or (place, output)."""
    listed = [
        {
            "op": op,
            "name": name,
            "attrs": attrs,
            "inputs": [[*(i if isinstance(i, tuple) else (i, 0)), 0] for i in inputs],
        }
        for op, name, attrs, inputs in nodes
    ]
    file = folder / "model-symbol.json"
    file.write_text(json.dumps({"nodes": listed, "heads": heads or [[len(nodes) - 1, 0, 0]]}))
    return file


def python(script, **environment):
    result = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        timeout=300,
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout
