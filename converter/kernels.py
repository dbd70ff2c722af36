"""Ask ONNX and onnxruntime about a single node: its result's type, its kernel and its value."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from symserve.arrays import Array
from symserve.converter.attributes import DType
from symserve.converter.sizes import Dim, Shape, Size
from symserve.errors import ConversionError
from symserve.ops.engine import ENGINE_ERRORS, engine_message, session_options
from symserve.ops.standard import RANDOM

OPSET = 21
IR_VERSION = 10
#: Folding may make the file larger by this many elements a node, and no more.
_FOLDING_GROWTH = 1 << 16
_OPSETS = [helper.make_opsetid("", OPSET)]


class Call(NamedTuple):
    """A node without its wiring. Hashable, because deep networks repeat a few of them."""

    op: str
    attributes: tuple[tuple[str, Any], ...]
    dtypes: tuple[DType | None, ...]  # None for an omitted input
    outputs: int

    def node(self) -> onnx.NodeProto:
        inputs = ["" if dtype is None else f"in{i}" for i, dtype in enumerate(self.dtypes)]
        outputs = [f"out{i}" for i in range(self.outputs)]
        return helper.make_node(self.op, inputs, outputs, **dict(self.attributes))

    def input_types(self, shapes: Sequence[Shape | None]) -> dict[str, onnx.TypeProto]:
        return {
            f"in{i}": helper.make_tensor_type_proto(
                helper.np_dtype_to_tensor_dtype(dtype),
                None if shape is None else [d if isinstance(d, int) else d.text for d in shape],
            )
            for i, (dtype, shape) in enumerate(zip(self.dtypes, shapes, strict=True))
            if dtype is not None
        }


class Inferred(NamedTuple):
    dtype: DType
    shape: tuple[Dim | None, ...] | None


@cache
def type_variables(op: str) -> tuple[list[str], list[str]]:
    """How the specification calls the type of each input and output, such as T or tensor(int64)."""
    schema = onnx.defs.get_schema(op, OPSET)
    return [p.type_str for p in schema.inputs], [p.type_str for p in schema.outputs]


@lru_cache(maxsize=4096)
def infer(
    call: Call, shapes: tuple[Shape | None, ...], contents: tuple[bytes | None, ...]
) -> list[Inferred]:
    """ONNX's type and shape inference. `contents` holds the inputs that are small constants."""
    sizes = {d.text: d for shape in shapes for d in shape or () if isinstance(d, Size)}
    data = {
        f"in{i}": numpy_helper.from_array(np.frombuffer(raw, dtype).reshape(shape))  # type: ignore[arg-type]
        for i, (raw, dtype, shape) in enumerate(zip(contents, call.dtypes, shapes, strict=True))
        if raw is not None
    }
    node, schema = call.node(), onnx.defs.get_schema(call.op, OPSET)
    try:
        types = onnx.shape_inference.infer_node_outputs(
            schema, node, call.input_types(shapes), data, opset_imports=_OPSETS
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ConversionError(f"its inputs do not suit ONNX's {call.op}: {error}") from None
    return [
        Inferred(
            helper.tensor_dtype_to_np_dtype(tensor.elem_type),
            tuple(
                dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param)
                for dim in tensor.shape.dim
            )
            if tensor.HasField("shape")
            else None,
        )
        for tensor in (types[name].tensor_type for name in node.output)
    ]


@lru_cache(maxsize=256)
def kernel(call: Call) -> onnxruntime.InferenceSession | None:
    """A session that runs the one node, or None if onnxruntime has no CPU kernel for its types."""
    node = call.node()
    types = call.input_types([None] * len(call.dtypes))
    graph = helper.make_graph(
        [node],
        call.op,
        [helper.make_value_info(name, kind) for name, kind in types.items()],
        [helper.make_empty_tensor_value_info(name) for name in node.output],
    )
    model = helper.make_model(graph, opset_imports=_OPSETS, ir_version=IR_VERSION)
    options = session_options(threads=1, optimize=False)
    options.enable_cpu_mem_arena = False  # a cached session must not hold on to a weight's memory
    try:
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except ENGINE_ERRORS:
        return None


def fold(
    call: Call, arrays: Sequence[Array | None], shapes: Sequence[Sequence[object] | None]
) -> list[Array] | None:
    """The results of a node with constant inputs, if they are worth storing in its place."""
    if call.op in RANDOM or any(isinstance(dim, Size | str) for s in shapes for dim in s or ()):
        return None
    made = sum(math.prod(dim for dim in shape or () if isinstance(dim, int)) for shape in shapes)
    if made > _FOLDING_GROWTH + sum(array.size for array in arrays if array is not None):
        return None
    if call.op == "Transpose" and arrays[0] is not None:  # a view: the weights are not copied
        return [arrays[0].transpose(dict(call.attributes).get("perm"))]
    return evaluate(call, arrays)


def evaluate(call: Call, arrays: Sequence[Array | None]) -> list[Array] | None:
    """Run a node with the kernel that would run it, so that folding cannot change a result."""
    if (session := kernel(call)) is None:
        return None
    try:
        feed = {f"in{i}": array for i, array in enumerate(arrays) if array is not None}
        return list(session.run(None, feed))
    except ENGINE_ERRORS as error:
        raise ConversionError(engine_message(error)) from None
