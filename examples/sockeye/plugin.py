"""The three Python operators of Sockeye 1's transformers, lowered into standard ONNX.

symserve convert symbol.json --params params.best --plugin examples/sockeye/plugin.py ...
"""

import numpy as np

import symserve

#: What Sockeye adds to the score of a position that attention must not see.
HIDDEN = -1e8


@symserve.lowering("Custom:positional_encodings")
def positional_encodings(g, *, length: int, depth: int, dtype: str = "float32"):
    angles = np.arange(length)[:, None] / 10000 ** (2 * np.arange(depth // 2) / depth)
    return g.constant(np.concatenate([np.sin(angles), np.cos(angles)], 1)[None], dtype)


@symserve.lowering("Custom:auto_regressive_bias")
def auto_regressive_bias(g, *, length: int, dtype: str = "float32"):
    return g.constant(np.triu(np.full((1, length, length), HIDDEN), 1), dtype)


@symserve.lowering("Custom:variable_length_bias")
def variable_length_bias(g, lengths, *, max_length: int):
    is_padding = g.arange(max_length, lengths.dtype) >= lengths[:, None]
    return g.Where(is_padding, g.tensor(HIDDEN, lengths.dtype), 0)
