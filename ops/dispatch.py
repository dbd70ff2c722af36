"""Run a compiled group: find the program for the inputs' shapes, and call its steps.

This is what onnxruntime calls for each of our nodes. It is native, and enters Python only for
shapes that it does not know.
"""

import ctypes
import threading
import weakref
from collections.abc import Iterator, Sequence
from ctypes import Structure, c_int64
from functools import cache, lru_cache
from itertools import chain, count
from typing import Any

from symserve.errors import InputError
from symserve.ops import abi
from symserve.ops.abi import Api, address_of
from symserve.ops.engine import INTERRUPTED
from symserve.ops.jit import code
from symserve.ops.jit.code import Int, Record, Variable, Words, finish, loop, when
from symserve.ops.jit.compiler import native
from symserve.ops.program import (
    FIRST_TENSOR_SLOT,
    SCRATCH_SLOT,
    Call,
    Planner,
    Program,
    PythonFunction,
    Shape,
    words,
)

#: A native table of programs, by a hash of the shapes. An entry, once filled, never changes, so
#: it needs no lock. Shapes that find theirs taken are looked up in Python.
_TABLE_SIZE = 128
_RECENT_PROGRAMS = 64
_HUGE_PAGE, _ADVISE_HUGE = 2 << 20, 14
_SCRATCH_HEADER = 64  # its size, and then the memory on a cache line of its own
_libc = ctypes.CDLL(None)


class _State(Structure):
    _fields_ = (
        *words("key inputs functions spare plan aligned_alloc free madvise"),
        *words("no_memory gave_up interrupted"),
        ("table", c_int64 * _TABLE_SIZE),
    )


class _Program(Structure):
    """Shapes are listed as a rank and then that many sizes."""

    _fields_ = words("input_shapes outputs output_shapes step_count steps scratch_bytes")


class _Step(Structure):
    _fields_ = words("function arguments workers is_rescue first_status")


class Scratch:
    """A session's working memory between runs. Fresh pages would cost more than small layers do."""

    def __init__(self) -> None:
        self.spare = spare = (ctypes.c_void_p * 1)()
        weakref.finalize(self, lambda: _libc.free(ctypes.c_void_p(spare[0]))).atexit = False


class Runner:
    """One of our nodes in a session. It must outlive that session's runs."""

    def __init__(self, planner: Planner, inputs: int, threads: int, scratch: Scratch) -> None:
        @lru_cache(_RECENT_PROGRAMS)
        def pack(shapes: tuple[Shape, ...]) -> _Packed:
            return _Packed(shapes, planner.plan(shapes, threads))

        self._pack, self._scratch = pack, scratch
        self._in_table: list[_Packed] = []
        self._running = threading.local()
        _runners[key := next(_keys)] = self
        self.state = _State(key, inputs, Api.table(), address_of(scratch.spare), *_helpers())

    def program(self, context: int, entry: int) -> int:
        values = (Api.KernelContext_GetInput.get(context, i) for i in range(self.state.inputs))
        packed = self._running.packed = self._pack(tuple(abi.tensor_type(v)[1] for v in values))
        if not abi.word(entry):
            self._in_table.append(packed)
            abi.put(entry, address_of(packed.record))
        return address_of(packed.record)


class _Packed:
    def __init__(self, shapes: Sequence[Shape], program: Program) -> None:
        if program.scratch_bytes >> 40:
            raise InputError("the inputs would need more than a terabyte of working memory")
        self._held: list[object] = [step.holds for step in program.steps if step.holds]
        steps = [
            (
                step.function,
                self._store(step.arguments),
                step.workers,
                step.is_rescue,
                abi.UNREACHED if isinstance(step.holds, PythonFunction) else 0,
            )
            for step in program.steps
        ]
        self.record = _Program(
            self._store([n for shape in shapes for n in (len(shape), *shape)]),
            len(program.output_shapes),
            self._store([n for shape in program.output_shapes for n in (len(shape), *shape)]),
            len(steps),
            self._store(list(chain(*steps))),
            program.scratch_bytes,
        )

    def _store(self, numbers: Sequence[int]) -> int:
        self._held.append(array := (c_int64 * len(numbers))(*numbers))
        return address_of(array)


_runners: weakref.WeakValueDictionary[int, Runner] = weakref.WeakValueDictionary()
_keys = count()


@cache
def _helpers() -> tuple[int, ...]:
    def plan(key: int, context: int, entry: int, result: int) -> None:
        try:
            abi.put(result, _runners[key].program(context, entry))
        except BaseException as error:
            abi.put(result, abi.status_of(error), 1)

    messages = "there is not enough memory for this input", "a kernel could not finish", INTERRUPTED
    return (
        abi.callback(plan),
        *map(address_of, (_libc.aligned_alloc, _libc.free, _libc.madvise)),
        *(address_of(abi.forever(message.encode())) for message in messages),
    )


def compute_function() -> int:
    """OrtNodeComputeInfo.Compute"""
    return native("dispatch", lambda: code.write_function(_compute, 3))


def _compute(_info: Int, state_address: Int, context: Int) -> None:
    state = Record(_State, Words.at(state_address))
    result, shapes = Words.on_stack(2), Words.on_stack(2 * state.inputs)
    data = Words.on_stack(state.inputs)
    for index in loop(0, state.inputs):
        _check(_api(state, Api.KernelContext_GetInput, context, index, result))
        dims, rank = shapes + 2 * index, shapes + (2 * index + 1)
        ask = Api.GetTensorElementTypeAndShapeDataReference
        _check(_api(state, ask, result[0], result + 1, dims, rank))
        _check(_api(state, Api.GetTensorMutableData, result[0], data + index))
    program = _find_program(state, context, shapes)

    frame = Words.on_stack(FIRST_TENSOR_SLOT + state.inputs + program.outputs)
    frame[0] = 0
    for index in loop(0, state.inputs):
        frame[FIRST_TENSOR_SLOT + index] = data[index]
    listed = Variable(Words.at(program.output_shapes))
    for index in loop(0, program.outputs):
        shape = listed.get()
        _check(
            _api(state, Api.KernelContext_GetOutput, context, index, shape + 1, shape[0], result)
        )
        slot = frame + (FIRST_TENSOR_SLOT + state.inputs + index)
        _check(_api(state, Api.GetTensorMutableData, result[0], slot))
        listed.set(shape + (1 + shape[0]))

    block = _take_scratch(state, program.scratch_bytes)
    frame[SCRATCH_SLOT] = block + _SCRATCH_HEADER
    status = _run_steps(state, program, frame, context)
    with when(block.differs(0)):
        code.call(state.free, Words.at(state.spare).exchange(block))
    with when(status.differs(0)):
        _fail(state, status)


def _find_program(state: Record, context: Int, shapes: Words) -> Record:
    def listing() -> Iterator[Int]:
        for index in loop(0, state.inputs):
            dims, rank = Words.at(shapes[2 * index]), shapes[2 * index + 1]
            yield rank
            for axis in loop(0, rank):
                yield dims[axis]

    digest = Variable(Int.of(0))
    for number in listing():
        digest.set(digest.get() * 31 + number)
    table = state.words + _State.table.offset // 8
    entry, found = table + digest.get() % (_TABLE_SIZE - 1), Words.on_stack(2)
    found[0], found[1] = entry[0], abi.UNREACHED  # a program, or else a status
    with when(found[0].differs(0)):
        expected = Variable(Words.at(Record(_Program, Words.at(found[0])).input_shapes))
        for number in listing():
            with when(found[0].differs(0)):
                found[0] = expected.get()[0].equals(number).choose(found[0], Int.of(0))
                expected.set(expected.get() + 1)
    with when(found[0].equals(0)):
        code.call(state.plan, state.key, context, entry, found)
    with when(found[0].equals(0)):
        _fail(state, found[1])
    return Record(_Program, Words.at(found[0]))


def _take_scratch(state: Record, needed: Int) -> Int:
    """The session's spare block, or a new one if that is too small or another run has it."""
    block = Variable(Int.of(0))
    with when(needed > 0):
        block.set(Words.at(state.spare).exchange(0))
        with when(block.get().differs(0)), when(Words.at(block.get())[0] < needed):
            code.call(state.free, block.get())
            block.set(Int.of(0))
        with when(block.get().equals(0)):
            size = (needed + (_SCRATCH_HEADER + _HUGE_PAGE - 1)) // _HUGE_PAGE * _HUGE_PAGE
            block.set(code.call(state.aligned_alloc, _HUGE_PAGE, size))
            with when(block.get().equals(0)):
                finish(_api(state, Api.CreateStatus, abi.FAIL, state.no_memory))
            code.call(state.madvise, block.get(), size, _ADVISE_HUGE)
            Words.at(block.get())[0] = size - _SCRATCH_HEADER
    return block.get()


def _run_steps(state: Record, program: Record, frame: Words, context: Int) -> Int:
    call: Any = Record(Call, Words.on_stack(ctypes.sizeof(Call) // 8))
    call.frame, call.context, call.trouble, call.status = frame.address, context, 0, 0
    for index in loop(0, program.step_count):
        step = Record(_Step, Words.at(program.steps + index * ctypes.sizeof(_Step)))
        is_due = call.trouble.differs(0).choose(step.is_rescue, 1 - step.is_rescue)
        with when(is_due.differs(0) & call.status.equals(0)):
            call.arguments, call.workers = step.arguments, step.workers
            call.rescued, call.trouble = call.trouble, 0
            call.status = step.first_status
            with when(step.workers.equals(1)):
                code.call(step.function, call.words, 0)
            with when(step.workers > 1):
                spread = Api.KernelContext_ParallelFor
                refusal = _api(state, spread, context, step.function, step.workers, 0, call.words)
                with when(refusal.differs(0)):
                    call.status = refusal
        with when(call.trouble.differs(0) & is_due.equals(0) & call.status.equals(0)):
            call.status = _api(state, Api.CreateStatus, abi.FAIL, state.gave_up)
    with when(call.trouble.differs(0) & call.status.equals(0)):
        call.status = _api(state, Api.CreateStatus, abi.FAIL, state.gave_up)
    return call.status  # type: ignore[no-any-return]


def _api(state: Record, function: Api, *arguments: Int | Words | int) -> Int:
    return code.call(Words.at(state.functions)[function], *arguments)


def _fail(state: Record, status: Int) -> None:
    with when(status.equals(abi.UNREACHED)):
        finish(_api(state, Api.CreateStatus, abi.FAIL, state.interrupted))
    finish(status)


def _check(status: Int) -> None:
    with when(status.differs(0)):
        finish(status)
