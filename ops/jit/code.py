"""A small language for kernels. Running a kernel's Python function writes its LLVM code.

Python's own loops and conditions therefore happen once, at compile time, and unroll; `loop` and
`when` are those of the compiled code. That keeps a tile of accumulators in registers, which is a
plain list here, and which no compiler of Python source can be relied on to do.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Generic, Self, TypeVar

from llvmlite import ir

WORD, FLOAT, POINTER, INT32 = ir.IntType(64), ir.FloatType(), ir.PointerType(), ir.IntType(32)
_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")
builder = _builder.get


class Term:
    """A value of the compiled code."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    def __bool__(self) -> bool:
        raise TypeError("its value is not known until the kernel runs; use `when`")


T = TypeVar("T", bound=Term)


class Truth(Term):
    """One, or one for each lane of a vector."""

    def __and__(self, other: "Truth") -> "Truth":
        return Truth(builder().and_(self.value, other.value))

    def __or__(self, other: "Truth") -> "Truth":
        return Truth(builder().or_(self.value, other.value))

    def __invert__(self) -> "Truth":
        return Truth(builder().not_(self.value))

    def anywhere(self) -> "Truth":
        """Whether it holds in any lane."""
        bits = builder().bitcast(self.value, ir.IntType(self.value.type.count))
        return Truth(builder().icmp_unsigned("!=", bits, bits.type(0)))

    def choose(self, yes: T, no: T) -> T:
        return type(yes)(builder().select(self.value, yes.value, no.value))


def _arithmetic(name: str, flip: bool = False) -> Callable[["Int", "Int | int"], "Int"]:
    def apply(self: "Int", other: "Int | int") -> "Int":
        return Int(getattr(builder(), name)(*(self.value, word(other))[:: -1 if flip else 1]))

    return apply


def _comparison(symbol: str) -> Callable[["Int", "Int | int"], Truth]:
    return lambda self, other: Truth(builder().icmp_signed(symbol, self.value, word(other)))


class Int(Term):
    """64 bits. Division is for numbers that are not negative."""

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", flip=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __xor__, __rshift__ = map(_arithmetic, ("and_", "xor", "lshr"))
    __lt__, __le__, __gt__, __ge__, equals, differs = map(
        _comparison, ("<", "<=", ">", ">=", "==", "!=")
    )

    @classmethod
    def of(cls, number: "Int | int") -> "Int":
        return cls(word(number))

    def __divmod__(self, other: "Int | int") -> tuple["Int", "Int"]:
        return self // other, self % other

    def at_most(self, limit: "Int | int") -> "Int":
        return (self < limit).choose(self, Int.of(limit))

    def at_least(self, limit: "Int | int") -> "Int":
        return (self > limit).choose(self, Int.of(limit))

    def within(self, end: "Int | int") -> Truth:
        """Whether 0 <= self < end."""
        return Truth(builder().icmp_unsigned("<", self.value, word(end)))


class Pointer(Term):
    element: Any

    @classmethod
    def at(cls, address: Int) -> Self:
        return cls(builder().inttoptr(address.value, POINTER))

    @classmethod
    def on_stack(cls, count: Int | int) -> Self:
        if isinstance(count, Int):
            return cls(_untyped(builder().alloca(cls.element, count.value)))
        with builder().goto_entry_block():
            return cls(_untyped(builder().alloca(cls.element, count)))

    @property
    def address(self) -> Int:
        return Int(builder().ptrtoint(self.value, WORD))

    def __add__(self, offset: Int | int) -> Self:
        return type(self)(builder().gep(self.value, [word(offset)], source_etype=self.element))


class Words(Pointer):
    element = WORD

    def __getitem__(self, index: Int | int) -> Int:
        return Int(builder().load((self + index).value, typ=WORD))

    def __setitem__(self, index: Int | int, number: Int | int) -> None:
        builder().store(word(number), (self + index).value)

    def exchange(self, number: Int | int) -> Int:
        """Atomically, the first word for this one."""
        return Int(builder().atomic_rmw("xchg", self.value, word(number), "seq_cst"))


class Record:
    """A ctypes structure of words, whose fields are read and written by name."""

    def __init__(self, layout: type, words: Words) -> None:
        vars(self).update(_layout=layout, words=words)

    def __getattr__(self, field: str) -> Any:
        return self.words[getattr(self._layout, field).offset // 8]

    def __setattr__(self, field: str, number: Int | int) -> None:
        self.words[getattr(self._layout, field).offset // 8] = number


class Variable(Generic[T]):
    """What changes from one turn of a loop to the next. LLVM keeps it in a register."""

    def __init__(self, initial: T) -> None:
        self._kind = type(initial)
        with builder().goto_entry_block():
            self._slot = builder().alloca(initial.value.type)
        self.set(initial)

    def get(self) -> T:
        return self._kind(builder().load(self._slot))

    def set(self, term: T) -> None:
        builder().store(term.value, self._slot)


def loop_while(condition: Callable[[], Truth]) -> Iterator[None]:
    code = builder()
    test, body, after = (code.append_basic_block() for _ in range(3))
    code.branch(test)
    code.position_at_end(test)
    code.cbranch(condition().value, body, after)
    code.position_at_end(body)
    yield
    code.branch(test)
    code.position_at_end(after)


def loop(start: Int | int, stop: Int | int, step: Int | int = 1) -> Iterator[Int]:
    """`for i in loop(...)` is `range` in the compiled code. The step is positive."""
    counter = Variable(Int.of(start))
    for _ in loop_while(lambda: counter.get() < stop):
        yield counter.get()
        counter.set(counter.get() + step)


def when(condition: Truth) -> AbstractContextManager[None]:
    return builder().if_then(condition.value)  # type: ignore[no-any-return]


def finish(result: Int | int = 0) -> None:
    """Return from the function."""
    builder().ret(word(result))


def call(function: Int, *arguments: Int | Pointer | int) -> Int:
    """A C function of words, by its address."""
    values = [word(a.address if isinstance(a, Pointer) else a) for a in arguments]
    kind = ir.FunctionType(WORD, [WORD] * len(values))
    return Int(builder().call(builder().inttoptr(function.value, kind.as_pointer()), values))


def intrinsic(name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(builder().module.declare_intrinsic(name, fnty=kind), arguments)


def word(number: Int | int) -> ir.Value:
    return number.value if isinstance(number, Int) else WORD(int(number))


def write_function(body: Callable[..., None], parameters: int) -> str:
    """A module whose `entry` takes and returns words."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(WORD, [WORD] * parameters), "entry")
    code = ir.IRBuilder(function.append_basic_block())  # kept for the variables
    code.branch(start := function.append_basic_block())
    code.position_at_end(start)
    token = _builder.set(code)
    try:
        body(*map(Int, function.args))
        finish()
    finally:
        _builder.reset(token)
    return str(module)


def _untyped(pointer: ir.Value) -> ir.Value:
    pointer.type = POINTER  # llvmlite still types what `alloca` returns
    return pointer
