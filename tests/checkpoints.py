"""Write MXNet checkpoints by hand, for cases that need no recorded values."""

import json
import struct

import numpy as np

_TYPE_FLAGS = ["float32", "float64", "float16", "uint8", "int32", "int8", "int64"]
V1, V2 = 0xF993FAC8, 0xF993FAC9


def params_chunks(arrays, magic=V2):
    """MXNet's array list. `magic=None` is the oldest form, with 32-bit sizes."""
    yield struct.pack("<QQQ", 0x112, 0, len(arrays))
    for array in arrays.values():
        yield {None: b"", V1: struct.pack("<I", V1), V2: struct.pack("<Ii", V2, 0)}[magic]
        yield struct.pack(f"<I{array.ndim}{'q' if magic else 'I'}", array.ndim, *array.shape)
        yield struct.pack("<iii", 1, 0, _TYPE_FLAGS.index(array.dtype.name))
        yield array.tobytes()
    yield struct.pack("<Q", len(arrays))
    yield from (struct.pack("<Q", len(name.encode())) + name.encode() for name in arrays)


class Sketch:
    """A graph under construction. A layer is known by its index."""

    def __init__(self):
        self.nodes, self.weights = [], {}
        self._random = np.random.default_rng(0)

    def add(self, op, *inputs, name=None, **attrs):
        self.nodes.append(
            {
                "op": op,
                "name": name or f"{op.lower()}{len(self.nodes)}",
                "attrs": {key: str(value) for key, value in attrs.items()},
                "inputs": [[index, 0, 0] for index in inputs],
            }
        )
        return len(self.nodes) - 1

    def variable(self, name="data", **attrs):
        return self.add("null", name=name, **attrs)

    def weight(self, *shape, low=-0.1, high=0.1, name=None):
        name = name or f"layer{len(self.nodes)}_weight"
        self.weights[f"arg:{name}"] = self._random.random(shape, np.float32) * (high - low) + low
        return self.variable(name)

    def dense(self, data, inputs, units, name=None):
        weights = self.weight(units, inputs), self.weight(units)
        return self.add("FullyConnected", data, *weights, num_hidden=units, name=name)

    def convolution(self, data, channels, filters, size=3, stride=1):
        window = {"kernel": (size, size), "stride": (stride, stride), "pad": (size // 2,) * 2}
        weight = self.weight(filters, channels, size, size)
        return self.add("Convolution", data, weight, num_filter=filters, no_bias=True, **window)

    def batch_norm(self, data, channels):
        statistics = (self.weight(channels, low=0.5, high=1) for _ in range(4))
        return self.add("BatchNorm", data, *statistics, fix_gamma=False)

    def save(self, folder, *heads, prefix="model", epoch=0):
        graph = {
            "nodes": self.nodes,
            "heads": [[head, 0, 0] for head in heads or [len(self.nodes) - 1]],
            "attrs": {"mxnet_version": ["int", 10901]},
        }
        symbol = folder / f"{prefix}-symbol.json"
        symbol.write_text(json.dumps(graph))
        with (folder / f"{prefix}-{epoch:04}.params").open("wb") as file:
            file.writelines(params_chunks(self.weights))
        return symbol
