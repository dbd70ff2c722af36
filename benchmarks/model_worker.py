"""A peer's side of the model benchmark: run once, then time one run for each line read.

It is given its name, a folder that holds the checkpoint and inputs.npz, and a number of threads.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

peer, folder, threads = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
inputs = dict(np.load(folder / "inputs.npz"))


def export(symbol, values, path):
    """By MXNet's own exporter, with its known faults repaired and its weights made constant."""
    import mxnet as mx
    import onnx

    for name, attributes in symbol.attr_dict().items():
        gamma = f"{name.removesuffix('_fwd')}_gamma"
        if attributes.get("fix_gamma") == "True" and gamma in values:
            values[gamma] = mx.nd.ones_like(values[gamma])
    arrays = [inputs[name] for name in symbol.list_inputs() if name in inputs]
    shapes, types = [a.shape for a in arrays], [a.dtype for a in arrays]
    graph = json.loads(symbol.tojson())
    for node in graph["nodes"]:
        if node["op"] == "FullyConnected":
            node["attrs"].setdefault("flatten", "True")
        elif node["op"] == "SoftmaxOutput":
            node.update(op="softmax", attrs={"axis": "1"}, inputs=node["inputs"][:1])
    mx.onnx.export_model(mx.sym.load_json(json.dumps(graph)), values, shapes, types, str(path))
    model = onnx.load(str(path))
    slopes = {node.input[1] for node in model.graph.node if node.op_type == "PRelu"}
    for tensor in model.graph.initializer:
        if tensor.name in slopes:
            tensor.dims.extend([1, 1])
    kept = [value for value in model.graph.input if value.name in inputs]
    del model.graph.input[:]
    model.graph.input.extend(kept)
    onnx.save(model, str(path))


def mxnet():
    import mxnet as mx

    symbol, weights, statistics = mx.model.load_checkpoint(str(folder / "model"), 0)
    export(symbol, weights | statistics, folder / "exported.onnx")
    arrays = {name: mx.nd.array(array) for name, array in inputs.items()}
    executor = symbol.simple_bind(mx.cpu(), "null", **{n: a.shape for n, a in inputs.items()})
    executor.copy_params_from(weights, statistics, allow_extra_params=True)
    return lambda: [output.asnumpy() for output in executor.forward(is_train=False, **arrays)]


def openvino():
    import openvino as ov

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # or it would take bfloat16 where there is that
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = ov.compile_model(folder / "portable.onnx", "CPU", settings).create_infer_request()
    return lambda: list(request.infer(inputs, share_inputs=True).values())


run = {"mxnet": mxnet, "openvino": openvino}[peer]()
np.savez(folder / f"{peer}.npz", *run())
print("ready", flush=True)
for _ in sys.stdin:
    started = time.perf_counter()
    run()
    print(time.perf_counter() - started, flush=True)
