"""What a compiled group does for given input shapes: a list of native calls.

Python plans once for each set of shapes, and `dispatch.py` then runs the plan without the GIL.
"""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import Structure, c_int64
from functools import cache
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike

from symserve.arrays import Array
from symserve.errors import InputError, ModelError
from symserve.ops import abi
from symserve.ops.abi import Api
from symserve.ops.graph import Group

Shape = tuple[int, ...]
ArrayFunction = Callable[..., ArrayLike | Sequence[ArrayLike]]

#: A run's frame holds 0, then the addresses of its scratch memory, its inputs and its outputs.
SCRATCH_SLOT, FIRST_TENSOR_SLOT = 1, 2
SLOT_SHIFT = 48


class Address(int):
    """A slot of the frame in the high bits, and an offset in bytes from what that slot holds."""

    @classmethod
    def of(cls, array: Array) -> "Address":
        return cls(array.ctypes.data)

    @classmethod
    def scratch(cls, offset: int) -> "Address":
        return cls((SCRATCH_SLOT << SLOT_SHIFT) + offset)

    @classmethod
    def tensor(cls, index: int) -> "Address":
        """The group's inputs come first, and then its outputs."""
        return cls(FIRST_TENSOR_SLOT + index << SLOT_SHIFT)

    def in_frame(self, frame: int) -> int:
        return abi.word(frame, self >> SLOT_SHIFT) + (self & (1 << SLOT_SHIFT) - 1)

    def plus(self, floats: int) -> "Address":
        return Address(self + 4 * floats)


def words(names: str) -> list[tuple[str, Any]]:
    return [(name, c_int64) for name in names.split()]


class Call(Structure):
    """What a step's function receives, beside the number of its worker.

    A function that cannot finish sets `trouble` to any word but 0. That fails the run, unless the
    next step is a rescue; that one finds the word in `rescued`. `status` takes an OrtStatus.
    """

    _fields_ = words("arguments frame workers context trouble rescued status")


class Step(NamedTuple):
    #: Of a `void (Call *, size_t worker)`.
    function: int
    arguments: Sequence[int]
    #: How many times it is called, in parallel on onnxruntime's threads.
    workers: int = 1
    #: Whether it runs only if the step before it reported trouble.
    is_rescue: bool = False
    #: What its addresses point into, which must live as long as it does.
    holds: object = None


class Program(NamedTuple):
    output_shapes: Sequence[Shape]
    steps: Sequence[Step]
    scratch_bytes: int = 0


class Planner(ABC):
    """A compiled group."""

    @abstractmethod
    def plan(self, shapes: Sequence[Shape], threads: int) -> Program:
        """Raises `InputError` if the shapes of the inputs do not suit."""


class PythonFunction:
    def __init__(self, function: Callable[[Call], None]) -> None:
        self.function, self.label = function, "a kernel"


@contextmanager
def blaming(label: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ModelError(f"{label}: {abi.describe(error)}") from error


_python_steps: WeakValueDictionary[int, PythonFunction] = WeakValueDictionary()
_keys = count()


def python_step(function: Callable[[Call], None], *, is_rescue: bool = False) -> Step:
    """A step that takes the GIL. An exception fails the run with its message."""
    held = _python_steps[key := next(_keys)] = PythonFunction(function)
    return Step(_python_entry(), [key], is_rescue=is_rescue, holds=held)


@cache
def _python_entry() -> int:
    def enter(address: int, worker: int) -> None:
        call = Call.from_address(address)
        try:
            call.status = 0
            with blaming((held := _python_steps[abi.word(call.arguments)]).label):
                held.function(call)
        except BaseException as error:
            call.status = abi.status_of(error)

    return abi.callback(enter)


class OnArrays(Planner):
    """A group that a function of NumPy arrays computes. It decides the shapes of its results."""

    def __init__(self, function: ArrayFunction, group: Group) -> None:
        self._function, self._inputs = function, len(group.inputs)
        self._outputs = len(group.outputs)

    def plan(self, shapes: Sequence[Shape], threads: int) -> Program:
        return Program([], [python_step(self._run)])

    def _run(self, call: Call) -> None:
        # Copies, since the function may keep or change what it is given.
        values = (Api.KernelContext_GetInput.get(call.context, i) for i in range(self._inputs))
        results = listed(self._function(*(abi.tensor_view(value).copy() for value in values)))
        if len(results) != self._outputs:
            raise ModelError(f"it returned {len(results)} arrays, not {self._outputs}")
        for index, result in enumerate(map(np.asarray, results)):
            dims = (ctypes.c_int64 * result.ndim)(*result.shape)
            output = Api.KernelContext_GetOutput.get(call.context, index, dims, result.ndim)
            np.copyto(abi.tensor_view(output), result, casting="same_kind")


def listed(returned: object) -> list[Any]:
    """A function with one result need not wrap it."""
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise InputError(f"the shapes {list(map(list, shapes))} do not broadcast") from None
