"""Record MXNet's own Monitor: `python -m tests.recorder.monitor`, under MXNet 1.9.1."""

import json
import os
from pathlib import Path

import numpy as np

os.environ["MXNET_SUBGRAPH_BACKEND"] = "NONE"  # or MXNet would fuse layers, and rename them
import mxnet as mx

ROOT = Path(__file__).parents[2]
OUT = ROOT / "tests/monitoring/recorded"


def fingerprint(array):
    """Unlike the root mean square, it changes with the order of the values."""
    values = array.asnumpy().astype(float).ravel()
    return mx.nd.array([np.mean(values * np.cos(np.arange(values.size)))])


def monitored(symbol, weights, inputs, stat_func=None, monitor_all=False, interval=1, batches=1):
    """For each batch, the rows of `toc`."""
    executor = symbol.simple_bind(
        mx.cpu(),
        grad_req="null",
        type_dict={name: array.dtype for name, array in inputs.items()},
        **{name: array.shape for name, array in inputs.items()},
    )
    weights = {name.split(":")[-1]: array for name, array in weights.items()}
    for name, array in {**executor.arg_dict, **executor.aux_dict}.items():
        array[:] = inputs.get(name, weights.get(name, 0))
    monitor = mx.monitor.Monitor(interval, stat_func, monitor_all=monitor_all)
    monitor.install(executor)
    found = []
    for _ in range(batches):
        monitor.tic()
        executor.forward(is_train=False)
        found.append([(step, name, float(text)) for step, name, text in monitor.toc()])
    return found


def write_branches():
    """Channels-last input, a folded pad, scale and BatchNorm, and operators of several operands."""
    data = mx.sym.transpose(mx.sym.var("data"), (0, 3, 1, 2), name="turn")
    padded = mx.sym.pad(data, "constant", (0, 0, 0, 0, 1, 1, 1, 1), name="pad")
    conv = mx.sym.Convolution(padded, kernel=(3, 3), num_filter=4, name="conv")
    norm = mx.sym.BatchNorm(conv, fix_gamma=False, name="norm")
    gate = mx.sym.LeakyReLU(mx.sym._internal._mul_scalar(norm, 3, name="triple"), name="gate")
    back = mx.sym.transpose(gate, (0, 2, 3, 1), name="back")
    soft = mx.sym.transpose(mx.sym.tanh(back, name="soft"), (0, 3, 1, 2), name="again")
    left, right = mx.sym.split(soft, 2, name="halves")
    joined = mx.sym.concat(mx.sym.elemwise_add(left, right, name="sum"), gate, name="join")
    kept = mx.sym.BatchNorm(mx.sym.relu(joined, name="relu"), name="kept")
    pooled = mx.sym.Pooling(kept, kernel=(2, 2), name="pool")
    symbol = mx.sym.FullyConnected(pooled, num_hidden=3, name="fc")
    random = np.random.RandomState(0)
    arguments, _, states = symbol.infer_shape(data=(2, 5, 6, 3))
    shapes = zip(symbol.list_arguments() + symbol.list_auxiliary_states(), arguments + states)  # noqa: B905
    arrays = {n: random.uniform(0.5 if n.endswith("var") else -1, 1, s) for n, s in shapes}
    np.save(OUT / "branches.npy", arrays.pop("data").astype("float32"))
    symbol.save(str(OUT / "branches-symbol.json"))
    mx.nd.save(str(OUT / "branches-0000.params"), {n: mx.nd.array(a) for n, a in arrays.items()})


def record(prefix, epoch, data):
    model = (
        mx.sym.load(f"{prefix}-symbol.json"),
        mx.nd.load(f"{prefix}-{epoch:04}.params"),
        {"data": data.astype("float32")},
    )
    found = {
        "rms": monitored(*model)[0],
        "all": monitored(*model, fingerprint, monitor_all=True)[0],
        "steps": [
            sorted({row[0] for row in rows}) for rows in monitored(*model, None, False, 3, 7)
        ],
    }
    (OUT / f"{prefix.name}.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    OUT.mkdir(parents=True, exist_ok=True)
    write_branches()
    record(OUT / "branches", 0, np.load(OUT / "branches.npy"))
    digits = ROOT / "examples/digits"
    record(digits / "digits", 30, np.load(digits / "held_out.npz")["data"][:4])
