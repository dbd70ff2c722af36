"""Small ONNX models from `x` to `y`, and requests for them."""

import json

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

RANDOM = np.random.default_rng(0)


def build(text, **shapes):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> model {text}')
    for name, shape in shapes.items():
        weight = RANDOM.normal(0, 0.1, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


def mlp():
    text = (
        "(float[N, 64] x) => (float[N, 10] y) { a = Gemm(x, w, b) r = Relu(a) y = Gemm(r, v, c) }"
    )
    return build(text, w=(64, 128), b=128, v=(128, 10), c=10), (1, 64)


def cnn():
    conv = "Conv<strides = [2, 2], pads = [1, 1, 1, 1]>"
    layers = " ".join(
        f"c{i} = {conv}({x}, w{i}) r{i} = Relu(c{i})" for i, x in enumerate(["x", "r0", "r1"])
    )
    head = "p = GlobalAveragePool(r2) f = Flatten(p) y = MatMul(f, v)"
    text = f"(float[N, 3, 224, 224] x) => (float[N, 10] y) {{ {layers} {head} }}"
    weights = {"w0": (16, 3, 3, 3), "w1": (32, 16, 3, 3), "w2": (64, 32, 3, 3), "v": (64, 10)}
    return build(text, **weights), (1, 3, 224, 224)


def request_for(x, binary):
    tensor = {"name": "x", "shape": x.shape, "datatype": "FP32"}
    if not binary:
        body = json.dumps({"inputs": [tensor | {"data": x.ravel().tolist()}]}).encode()
        return body, {"Content-Type": "application/json"}
    tensor["parameters"] = {"binary_data_size": x.nbytes}
    head = json.dumps({"parameters": {"binary_data_output": True}, "inputs": [tensor]}).encode()
    return head + x.tobytes(), {
        "Content-Type": "application/octet-stream",
        "Inference-Header-Content-Length": str(len(head)),
    }


def answer(model, x):
    return ReferenceEvaluator(model).run(None, {"x": x})[0]
