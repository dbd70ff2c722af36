"""Record what MXNet computes for a checkpoint, for `symserve verify`.

    python record_outputs.py model-symbol.json model-0000.params --shape data=1,3,224,224

Run it wherever MXNet still works. It needs Python 3.6 or later, and nothing of Symserve.
"""

import argparse
import os
from typing import Any


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("symbol")
    parser.add_argument("params")
    parser.add_argument("--inputs", metavar="FILE.npz", help="real inputs, by name")
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="INPUT=1,3,224,224",
        help="fill an input with random numbers from 0 to 1",
    )
    parser.add_argument("--output", action="append", metavar="LAYER", help="as in symserve convert")
    parser.add_argument("--layers", action="store_true", help="record every inner layer too")
    parser.add_argument("-o", "--out", default="expected.npz")
    arguments = parser.parse_args()
    if not (arguments.inputs or arguments.shape):
        parser.error("give --inputs or --shape")
    return arguments


def forward(mx: Any, symbol: Any, known: "dict[str, Any]") -> "list[Any]":
    names = symbol.list_arguments()
    arrays = dict(known)
    if any(name not in known for name in names):  # labels, whose values do not matter
        try:
            shapes = symbol.infer_shape_partial(**{n: known[n].shape for n in names if n in known})[
                0
            ]
        except mx.MXNetError:
            shapes = [()] * len(names)
        for index, name in enumerate(names):
            if name not in known:
                if "label" not in name or not shapes[index] or 0 in shapes[index]:
                    raise SystemExit(f"error: give {name!r} with --shape or --inputs")
                arrays[name] = mx.nd.zeros(shapes[index])
    results = mx.nd.CachedOp(symbol)(*[arrays[name] for name in symbol.list_inputs()])
    return [result.asnumpy() for result in (results if isinstance(results, list) else [results])]


def main() -> None:
    arguments = parse_arguments()
    os.environ["MXNET_SUBGRAPH_BACKEND"] = "NONE"  # MXNet's own fusion miscomputes some models
    import mxnet as mx
    import numpy as np

    inputs = dict(np.load(arguments.inputs)) if arguments.inputs else {}
    for setting in arguments.shape:
        name, shape = setting.rsplit("=", 1)
        inputs[name] = np.random.RandomState(len(inputs)).rand(*map(int, shape.split(",")))
    inputs = {n: a.astype("float32") if a.dtype == "float64" else a for n, a in inputs.items()}
    weights = mx.nd.load(arguments.params)
    known = {k[4:] if k.startswith(("arg:", "aux:")) else k: w for k, w in weights.items()}
    known.update({name: mx.nd.array(array, dtype=array.dtype) for name, array in inputs.items()})

    symbol = mx.sym.load(arguments.symbol)
    if arguments.output:
        inner = symbol.get_internals()
        names = inner.list_outputs()
        wanted = [name if name in names else name + "_output" for name in arguments.output]
        symbol = mx.sym.Group([inner[names.index(name)] for name in wanted])
    record = {"in:" + name: array for name, array in inputs.items() if "label" not in name}
    record["names"] = np.array(symbol.list_outputs())
    record.update({f"out:{i}": array for i, array in enumerate(forward(mx, symbol, known))})
    if arguments.layers:
        inner, variables = symbol.get_internals(), set(symbol.list_inputs())
        layers = [(i, name) for i, name in enumerate(inner.list_outputs()) if name not in variables]
        values = forward(mx, mx.sym.Group([inner[i] for i, _ in layers]), known)
        for position, (_, name) in enumerate(layers):
            record.setdefault("layer:" + name, values[position])
    np.savez(arguments.out, **record)
    print("Wrote", arguments.out)


if __name__ == "__main__":
    main()
