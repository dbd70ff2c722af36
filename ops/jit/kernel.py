"""Turn a function in the language of `code.py` into steps of a program."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from symserve.ops.jit.code import Int, Record, Words, finish, when, write_function
from symserve.ops.jit.compiler import native
from symserve.ops.jit.vectors import Floats, lanes
from symserve.ops.program import SLOT_SHIFT, Address, Call, Step


class Worker:
    """One of the threads that share a step."""

    def __init__(self, call: Record, number: Int) -> None:
        self._call, self.number = call, number

    def share(self, items: Int) -> tuple[Int, Int]:
        """Where its part of that many items starts and stops."""
        workers = self._call.workers
        return items * self.number // workers, items * (self.number + 1) // workers

    def report_trouble(self) -> None:
        self._call.trouble = 1

    @property
    def context(self) -> Int:
        """onnxruntime's OrtKernelContext."""
        return self._call.context  # type: ignore[no-any-return]

    def check(self, status: Int) -> None:
        """Fail the run if onnxruntime returned an error."""
        with when(status.differs(0)):
            self._call.status = status
            finish()


def kernel(function: Callable[..., None]) -> Callable[..., Step]:
    """The result is called with the number of workers in place of the `Worker`.

    Positional arguments are given to each run: an `Address` arrives as `Floats` and another integer
    as an `Int`, also within tuples. Keyword arguments are compiled in.
    """

    def step(workers: int, *arguments: Any, **constants: Any) -> Step:
        def body(call_address: Int, number: Int) -> None:
            call = Record(Call, Words.at(call_address))
            words, frame, places = Words.at(call.arguments), Words.at(call.frame), count()

            def receive(example: int) -> Int | Floats:
                word = words[next(places)]
                if not isinstance(example, Address):
                    return word
                return Floats.at(frame[word >> SLOT_SHIFT] + (word & (1 << SLOT_SHIFT) - 1))

            function(Worker(call, number), *_mapped(receive, arguments), **constants)

        kinds = _mapped(lambda example: isinstance(example, Address), arguments)
        identity = f"{function.__qualname__} {lanes()} {kinds} {constants}"
        address = native(identity, lambda: write_function(body, 2))
        return Step(address, list(_leaves(arguments)), workers)

    return step


def _mapped(function: Callable[[int], object], tree: Any) -> Any:
    if not isinstance(tree, tuple | list):
        return function(tree)
    branches = [_mapped(function, branch) for branch in tree]
    return type(tree)(*branches) if hasattr(tree, "_fields") else branches


def _leaves(tree: Any) -> Iterator[int]:
    for branch in tree:
        if isinstance(branch, tuple | list):
            yield from _leaves(branch)
        else:
            yield branch
