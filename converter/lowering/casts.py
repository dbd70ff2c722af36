"""Element types: explicit casts, and the type in which operands of different types meet."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Literal

import numpy as np

from symserve.converter.attributes import FLOAT32, DType
from symserve.converter.builder import Builder
from symserve.converter.registry import lowering, numbered
from symserve.converter.value import Value
from symserve.converter.weights import MixedTypesError
from symserve.errors import ConversionError

FLOAT16 = np.dtype("float16")
FLOAT64 = np.dtype("float64")


@lowering("Cast", "cast", "_npi_cast", "_npx_cast")
def cast(g: Builder, data: Value, *, dtype: DType) -> Value:
    # onnxruntime does not compute in bfloat16, so float32 stands for it, as it does in weights.
    return data.astype(FLOAT32 if dtype.name == "bfloat16" else dtype)


@lowering("amp_cast", "_npi_amp_cast")
def amp_cast(g: Builder, data: Value, *, dtype: DType) -> Value:
    return cast(g, data, dtype=dtype) if data.dtype in (FLOAT16, FLOAT32) else data


@lowering("amp_multicast", "_npi_amp_multicast", outputs=lambda node: numbered(len(node.inputs)))
def amp_multicast(
    g: Builder, *data: Value, num_outputs: int, cast_narrow: bool = False
) -> list[Value]:
    preferred, other = (FLOAT16, FLOAT32) if cast_narrow else (FLOAT32, data[0].dtype)
    dtype = preferred if any(value.dtype == preferred for value in data) else other
    return [amp_cast(g, value, dtype=dtype) for value in data]


@lowering("cast_storage", "_sparse_cast_storage")
def cast_storage(
    g: Builder, data: Value, *, stype: Literal["default", "csr", "row_sparse"]
) -> Value:
    return data


def is_float(value: Value) -> bool:
    return value.dtype.kind == "f"


def promoted(*values: Value) -> list[Value]:
    """The operands of a NumPy-mode operator. Unlike in NumPy, an integer never widens a float."""
    dtypes = [value.dtype for value in values if is_float(value)] or [v.dtype for v in values]
    dtype = np.result_type(*dtypes)
    if dtype.kind == "f" and not any(map(is_float, values)):
        raise ConversionError(f"{_spell(values)} have no common type")
    if dtype == np.int16 and not values[0].g.mxnet2:
        dtype = np.dtype("int32")
    return [value.astype(dtype) for value in values]


def of_one_type(*values: Value) -> list[Value]:
    """The operands of a classic operator. Weights take the data's type, as when MXNet binds."""
    data = [value for value in values if value.constant is None] or values
    dtype = np.result_type(*(value.dtype for value in data))
    for value in values:
        if value.dtype != dtype and not (is_float(value) and dtype.kind == "f"):
            with np.errstate(all="ignore"):
                if value.constant is None or (value.constant.astype(dtype) != value.constant).any():
                    raise MixedTypesError(f"it takes one type, not {_spell(values)} (see --dtype)")
    return [value.astype(dtype) for value in values]


def alike(*values: Value) -> list[Value]:
    """Operands that must agree in type and in shape, since the operator does not broadcast."""
    shape = values[0].shape
    for value in values[1:]:
        shape = value.expect(shape, "an input").shape
    return [value.expect(shape, "an input") for value in of_one_type(*values)]


def widened(value: Value) -> Value:
    """In float32 or float64, fit for a formula of several steps."""
    return value if value.dtype == FLOAT64 else value.astype(FLOAT32)


def in_floats(formula: Callable[..., Value]) -> Callable[..., Value]:
    """Evaluate a formula on `widened` operands, and give the result their own type."""

    @wraps(formula)
    def evaluate(*operands: Value) -> Value:
        return formula(*map(widened, operands)).astype(operands[0].dtype)

    return evaluate


def _spell(values: Sequence[Value]) -> str:
    return " and ".join(dict.fromkeys(value.dtype.name for value in values))
