"""Vectors of float32, as wide as this processor's registers, and the memory that they come from."""

from collections.abc import Callable, Sequence

from llvmlite import ir

from symserve import features
from symserve.ops.jit.code import FLOAT, INT32, WORD, Int, Pointer, Term, Truth, builder, intrinsic


def lanes() -> int:
    return 16 if features.is_enabled("CPU_AVX512") else 8


def registers() -> int:
    return 32 if features.is_enabled("CPU_AVX512") else 16


def _arithmetic(name: str, flip: bool = False) -> Callable[["Vector", "Vector | float"], "Vector"]:
    def apply(self: "Vector", other: "Vector | float") -> "Vector":
        operands = (self.value, Vector.of(other).value)[:: -1 if flip else 1]
        return Vector(getattr(builder(), name)(*operands))

    return apply


def _comparison(symbol: str) -> Callable[["Vector", "Vector | float"], Truth]:
    return lambda self, other: Truth(
        builder().fcmp_ordered(symbol, self.value, Vector.of(other).value)
    )


class Vector(Term):
    """Its arithmetic is IEEE's, in the order written. A comparison with NaN is false."""

    __add__ = __radd__ = _arithmetic("fadd")
    __mul__ = __rmul__ = _arithmetic("fmul")
    __sub__, __rsub__ = _arithmetic("fsub"), _arithmetic("fsub", flip=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv"), _arithmetic("fdiv", flip=True)
    __lt__, __gt__ = _comparison("<"), _comparison(">")

    @staticmethod
    def of(number: "Vector | Int | float") -> "Vector":
        """The same in every lane."""
        if isinstance(number, Int):
            return Vector(_spread(builder().sitofp(number.value, FLOAT)))
        return number if isinstance(number, Vector) else Vector(_constant(FLOAT, number))

    def __neg__(self) -> "Vector":
        return Vector(builder().fneg(self.value))

    def call(self, function: str, *others: "Vector | float") -> "Vector":
        """One of LLVM's, such as sqrt."""
        arguments = [Vector.of(argument).value for argument in (self, *others)]
        return Vector(intrinsic(f"llvm.{function}.v{lanes()}f32", self.value.type, arguments))

    def times_plus(self, factor: "Vector | float", addend: "Vector | float") -> "Vector":
        """In one instruction, with one rounding."""
        return self.call("fma", factor, addend)

    def at_least(self, limit: "Vector | float") -> "Vector":
        """A NaN stays."""
        return (self < limit).choose(Vector.of(limit), self)

    def at_most(self, limit: "Vector | float") -> "Vector":
        return (self > limit).choose(Vector.of(limit), self)

    def is_nan(self) -> Truth:
        return Truth(builder().fcmp_unordered("uno", self.value, self.value))

    def whole(self) -> Int:
        """The first lane, cut towards 0 and to the range of an integer. A NaN is 0."""
        first = builder().extract_element(self.value, INT32(0))
        return Int(intrinsic("llvm.fptosi.sat.i64.f32", WORD, [first]))

    def power_of_two(self) -> "Vector":
        """For whole numbers from -126 to 127."""
        code, exponent = builder(), builder().fptosi(self.value, ir.VectorType(INT32, lanes()))
        bits = code.shl(code.add(exponent, _constant(INT32, 127)), _constant(INT32, 23))
        return Vector(code.bitcast(bits, self.value.type))


class Floats(Pointer):
    """Indexing reads and writes the vector that starts at that float."""

    element = FLOAT

    def __getitem__(self, index: Int | int) -> Vector:
        kind = ir.VectorType(FLOAT, lanes())
        return Vector(builder().load((self + index).value, typ=kind, align=4))

    def __setitem__(self, index: Int | int, vector: Vector) -> None:
        builder().store(vector.value, (self + index).value, align=4)

    def spread(self, index: Int | int = 0) -> Vector:
        """One float, in every lane."""
        return Vector(_spread(builder().load((self + index).value, typ=FLOAT, align=4)))

    def load_first(self, count: Int) -> Vector:
        """The other lanes are 0, and their memory is not touched."""
        zeros = Vector.of(0).value
        arguments = [self.value, INT32(4), _first(count), zeros]
        return Vector(intrinsic(f"llvm.masked.load.v{lanes()}f32.p0", zeros.type, arguments))

    def store_first(self, count: Int, vector: Vector) -> None:
        arguments = [vector.value, self.value, INT32(4), _first(count)]
        intrinsic(f"llvm.masked.store.v{lanes()}f32.p0", ir.VoidType(), arguments)

    def prefetch(self) -> None:
        """Start to bring it into the second-level cache. Any address is harmless."""
        intrinsic("llvm.prefetch.p0", ir.VoidType(), [self.value, INT32(0), INT32(2), INT32(1)])


def transposed(square: Sequence[Vector]) -> list[Vector]:
    """Each round interleaves the first half of the vectors with the second."""
    size, half = lanes(), lanes() // 2
    orders = [
        ir.VectorType(INT32, size)([start + lane // 2 + size * (lane % 2) for lane in range(size)])
        for start in (0, half)
    ]
    rows = list(square)
    for _ in range(half.bit_length()):
        rows = [
            Vector(builder().shuffle_vector(upper.value, lower.value, order))
            for upper, lower in zip(rows[:half], rows[half:], strict=True)
            for order in orders
        ]
    return rows


def _constant(element: ir.Type, number: float) -> ir.Value:
    return ir.VectorType(element, lanes())([element(number)] * lanes())


def _spread(scalar: ir.Value) -> ir.Value:
    empty = ir.VectorType(scalar.type, lanes())(ir.Undefined)
    first = builder().insert_element(empty, scalar, INT32(0))
    return builder().shuffle_vector(first, empty, _constant(INT32, 0))


def _first(count: Int) -> ir.Value:
    limit = builder().trunc(count.at_least(0).at_most(lanes()).value, INT32)
    places = ir.VectorType(INT32, lanes())(list(range(lanes())))
    return builder().icmp_signed("<", places, _spread(limit))
