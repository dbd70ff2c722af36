"""Small graphs that reduce a tensor `x` to a few numbers, where it is made.

They use only forms that mean the same in every opset from `OLDEST_OPSET` on.
"""

from functools import cache

import numpy as np
import onnx
import onnx.parser

OLDEST_OPSET = 9

#: The fields of `summary.Totals`. ReduceMin and ReduceMax may skip a NaN, so those go first.
TOTALS = """(size, finite, nonzero, low, high, scale, sum, sum_abs, sum_squares) {{
    any_size = Constant<value = int64[1] {{-1}}>()
    tiny = Constant<value = {name} {{{tiny}}}>()
    typed = Cast<to = {code}>(x)
    flat = Reshape(typed, any_size)
    zero_or_nan = Sub(flat, flat)
    is_bad = Cast<to = 9>(zero_or_nan)
    is_good = Not(is_bad)
    values = Compress(flat, is_good)
    size = Size(flat)
    finite = Size(values)
    is_nonzero = Cast<to = 9>(values)
    ones = Cast<to = 6>(is_nonzero)
    nonzero = ReduceSum<keepdims = 0>(ones)
    low = ReduceMin<keepdims = 0>(values)
    high = ReduceMax<keepdims = 0>(values)
    depth = Neg(low)
    scale = Max(depth, high, tiny)
    scaled = Div(values, scale)
    wide = Cast<to = 11>(scaled)
    sum = ReduceSum<keepdims = 0>(wide)
    sum_abs = ReduceL1<keepdims = 0>(wide)
    sum_squares = ReduceSumSquare<keepdims = 0>(wide)
}}"""

#: Far cheaper. The first is NaN if any value is, and the second if any is not finite.
SOUNDNESS = """(nan, nonfinite) {{
    typed = Cast<to = {code}>(x)
    nan = ReduceL1<keepdims = 0>(typed)
    zero_or_nan = Sub(typed, typed)
    nonfinite = ReduceSum<keepdims = 0>(zero_or_nan)
}}"""


def reduction(
    template: str, value: str, kind: str, prefix: str
) -> tuple[list[onnx.NodeProto], list[str]]:
    """The nodes that reduce `value`, whose element type is `kind`, and their results' names."""
    graph = _parsed(template, "double" if kind.endswith(("double", "32", "64")) else "float")
    nodes = list(onnx.GraphProto(node=graph.node).node)
    for node in nodes:
        node.input[:] = [value if name == "x" else prefix + name for name in node.input]
        node.output[0] = prefix + node.output[0]
    return nodes, [prefix + result.name for result in graph.output]


@cache
def _parsed(template: str, name: str) -> onnx.GraphProto:
    code = onnx.TensorProto.DataType.Value(name.upper())
    tiny = np.finfo(onnx.helper.tensor_dtype_to_np_dtype(code)).tiny * 2
    text = template.format(name=name, code=code, tiny=float(tiny))
    return onnx.parser.parse_graph(f"reduction (x) => {text}")
