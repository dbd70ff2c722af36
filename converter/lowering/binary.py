"""Elementwise operators of two operands. MXNet offers each operation in up to four forms."""

import operator
from collections.abc import Callable
from functools import reduce

from symserve.converter.attributes import BOOL, FLOAT32, INT64
from symserve.converter.builder import Builder
from symserve.converter.lowering import arithmetic
from symserve.converter.lowering.arithmetic import maximum, minimum, truth
from symserve.converter.lowering.casts import FLOAT64, alike, is_float, of_one_type, promoted
from symserve.converter.registry import lowering
from symserve.converter.symbol import Node
from symserve.converter.value import Value

Operation = Callable[[Value, Value], Value]


def _define(
    operation: Operation,
    *,
    same_shape: str = "",
    broadcast: str = "",
    scalar: str = "",
    scalar_first: str = "",
    logical: bool = False,
) -> None:
    """Register an operation under the space-separated names of each of its forms.

    logical: in NumPy mode it takes booleans as they are, where arithmetic makes numbers of them.
    """

    def apply(node: Node, lhs: Value, rhs: Value) -> Value:
        result = operation(lhs, rhs)
        # Classic comparisons answer with 0 and 1 in the type of their operands.
        return result if node.op.startswith("_npi_") else result.astype(lhs.dtype)

    @lowering(*same_shape.split())
    def on_equal_shapes(g: Builder, lhs: Value, rhs: Value, *, node: Node) -> Value:
        return apply(node, *alike(lhs, rhs))

    @lowering(*broadcast.split())
    def on_broadcast_shapes(g: Builder, lhs: Value, rhs: Value, *, node: Node) -> Value:
        unify = promoted if node.op.startswith("_npi_") else of_one_type
        return apply(node, *unify(lhs, rhs))

    reflected = scalar_first.split()

    @lowering(*scalar.split(), *reflected)
    def on_scalar(
        g: Builder,
        data: Value,
        *,
        node: Node,
        scalar: float = 1,
        is_int: bool = True,
        scalar_on_left: bool = False,  # how the first releases spelt the reflected forms
    ) -> Value:
        if operation is _true_divide:
            data = _as_real(data)
        elif data.dtype != BOOL:
            data = data if is_int or is_float(data) else data.astype(FLOAT64)
        elif not (logical and node.op.startswith("_npi_")):
            data = data.astype(INT64 if is_int else FLOAT64)
        number = g.tensor(scalar, data.dtype)
        if scalar_on_left or node.op in reflected:
            return apply(node, number, data)
        return apply(node, data, number)


def _define_predicate(operation: Operation, classic: str, numpy: str = "", *aliases: str) -> None:
    """Register a comparison or a logical connective, whose names follow one pattern."""
    old, numpy = classic.title(), numpy or classic
    _define(
        operation,
        same_shape=f"_{classic} _{old}",
        broadcast=" ".join([f"broadcast_{classic} _npi_{numpy}", *aliases]),
        scalar=f"_{classic}_scalar _{old.replace('_', '')}Scalar _npi_{numpy}_scalar",
        logical=True,
    )


def _define_numpy(operation: Operation, name: str, *, reflected: bool = False) -> None:
    """Register an operation that only NumPy mode has."""
    _define(
        operation,
        broadcast=f"_npi_{name}",
        scalar=f"_npi_{name}_scalar",
        scalar_first=f"_npi_r{name}_scalar" if reflected else "",
    )


def _as_real(value: Value) -> Value:
    return value if is_float(value) else value.astype(FLOAT32)


def _true_divide(a: Value, b: Value) -> Value:
    return _as_real(a) / _as_real(b)


def _ignoring_nan(choose: Operation) -> Operation:
    def operation(a: Value, b: Value) -> Value:
        g = a.g
        if not is_float(a):
            return choose(a, b)
        return g.Where(g.IsNaN(b), a, g.Where(g.IsNaN(a), b, choose(a, b)))

    return operation


def _bitwise(connective: str) -> Operation:
    return lambda a, b: a.g.multi(
        connective if a.dtype == BOOL else f"Bitwise{connective}", 1, a, b
    )[0]


_define(
    operator.add,
    same_shape="elemwise_add _Plus _plus _add _grad_add _sparse_elemwise_add",
    broadcast="broadcast_add broadcast_plus _sparse_broadcast_add _sparse_broadcast_plus _npi_add",
    scalar="_plus_scalar _PlusScalar _scatter_plus_scalar _npi_add_scalar",
)
_define(
    operator.sub,
    same_shape="elemwise_sub _Minus _minus _sub _sparse_elemwise_sub",
    broadcast="broadcast_sub broadcast_minus _sparse_broadcast_sub _sparse_broadcast_minus "
    "_npi_subtract",
    scalar="_minus_scalar _MinusScalar _scatter_minus_scalar _npi_subtract_scalar",
    scalar_first="_rminus_scalar _RMinusScalar _npi_rsubtract_scalar",
)
_define(
    operator.mul,
    same_shape="elemwise_mul _Mul _mul _sparse_elemwise_mul",
    broadcast="broadcast_mul _sparse_broadcast_mul _npi_multiply",
    scalar="_mul_scalar _MulScalar _npi_multiply_scalar",
)
_define(
    operator.truediv,
    same_shape="elemwise_div _Div _div _sparse_elemwise_div _scatter_elemwise_div",
    broadcast="broadcast_div _sparse_broadcast_div",
    scalar="_div_scalar _DivScalar",
    scalar_first="_rdiv_scalar _RDivScalar",
)
_define(
    arithmetic.mod,
    same_shape="_mod _Mod",
    broadcast="broadcast_mod _npi_mod",
    scalar="_mod_scalar _ModScalar _npi_mod_scalar",
    scalar_first="_rmod_scalar _RModScalar _npi_rmod_scalar",
)
_define(
    arithmetic.power,
    same_shape="_power _Power",
    broadcast="broadcast_power _npi_power",
    scalar="_power_scalar _PowerScalar _npi_power_scalar",
    scalar_first="_rpower_scalar _RPowerScalar _npi_rpower_scalar",
)
for _name, _operation in {
    "maximum": maximum,
    "minimum": minimum,
    "hypot": arithmetic.hypot,
}.items():
    _define(
        _operation,
        same_shape=f"_{_name} _{_name.title()}",
        broadcast=f"broadcast_{_name} _npi_{_name}",
        scalar=f"_{_name}_scalar _{_name.title()}Scalar _npi_{_name}_scalar",
    )

_define_predicate(lambda a, b: a.g.Equal(a, b), "equal")
_define_predicate(lambda a, b: ~a.g.Equal(a, b), "not_equal")
_define_predicate(operator.gt, "greater", "greater", "_npx_broadcast_greater")
_define_predicate(operator.ge, "greater_equal")
_define_predicate(operator.lt, "lesser", "less")
_define_predicate(operator.le, "lesser_equal", "less_equal")
_define_predicate(lambda a, b: truth(a) & truth(b), "logical_and")
_define_predicate(lambda a, b: truth(a) | truth(b), "logical_or")
_define_predicate(lambda a, b: a.g.Xor(truth(a), truth(b)), "logical_xor")

_define_numpy(_true_divide, "true_divide", reflected=True)
_define_numpy(arithmetic.floor_divide, "floor_divide", reflected=True)
_define_numpy(arithmetic.fmod, "fmod", reflected=True)
_define_numpy(arithmetic.arctan2, "arctan2", reflected=True)
_define_numpy(arithmetic.copysign, "copysign", reflected=True)
_define_numpy(arithmetic.ldexp, "ldexp", reflected=True)
_define_numpy(arithmetic.shift_left, "bitwise_left_shift", reflected=True)
_define_numpy(arithmetic.shift_right, "bitwise_right_shift", reflected=True)
_define_numpy(arithmetic.logaddexp, "logaddexp")
_define_numpy(arithmetic.gcd, "gcd")
_define_numpy(arithmetic.lcm, "lcm")
_define_numpy(_ignoring_nan(maximum), "fmax")
_define_numpy(_ignoring_nan(minimum), "fmin")
for _name in ("and", "or", "xor"):
    _define(
        _bitwise(_name.title()),
        broadcast=f"_npi_bitwise_{_name}",
        scalar=f"_npi_bitwise_{_name}_scalar",
        logical=True,
    )


@lowering("add_n", "ElementWiseSum", "_sparse_add_n", "_sparse_ElementWiseSum", "_npx_add_n")
def add_n(g: Builder, first: Value, *rest: Value, num_args: int = 0) -> Value:
    return reduce(operator.add, alike(first, *rest))
