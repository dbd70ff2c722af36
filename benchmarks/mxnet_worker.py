"""MXNet's side of the model benchmark: export a model, then time one run for each line read."""

import json
import sys
import time
from pathlib import Path

import mxnet as mx
import numpy as np
import onnx

folder = Path(sys.argv[1])
with np.load(folder / "io.npz") as recording:
    inputs = {key[3:]: recording[key] for key in recording if key.startswith("in:")}
symbol, weights, statistics = mx.model.load_checkpoint(str(folder / "model"), 0)
order = [name for name in symbol.list_inputs() if name in inputs]


def export(path):
    """By MXNet's own exporter, with its known faults repaired and its weights made constant."""
    values = {**weights, **statistics}
    for name, attributes in symbol.attr_dict().items():
        gamma = f"{name.removesuffix('_fwd')}_gamma"
        if attributes.get("fix_gamma") == "True" and gamma in values:
            values[gamma] = mx.nd.ones_like(values[gamma])
    shapes, types = ([getattr(inputs[name], key) for name in order] for key in ("shape", "dtype"))
    graph = json.loads(symbol.tojson())
    for node in graph["nodes"]:
        if node["op"] == "FullyConnected":
            node["attrs"].setdefault("flatten", "True")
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


def run():
    return [output.asnumpy() for output in executor.forward(is_train=False, **arrays)]


export(folder / "exported.onnx")
arrays = {name: mx.nd.array(array) for name, array in inputs.items()}
executor = symbol.simple_bind(mx.cpu(), "null", **{name: a.shape for name, a in inputs.items()})
executor.copy_params_from(weights, statistics, allow_extra_params=True)
np.savez(folder / "mxnet.npz", *run())
print("ready", flush=True)
for _ in sys.stdin:
    started = time.perf_counter()
    run()
    print(time.perf_counter() - started, flush=True)
