"""A formula over whole tensors, under NumPy's rules for shapes, in one pass."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from symserve.ops.cpu.formulas import Formula
from symserve.ops.jit.code import Int, loop, when
from symserve.ops.jit.kernel import Worker, kernel
from symserve.ops.jit.vectors import Floats, lanes
from symserve.ops.program import Address, Shape, Step

#: Less than this is done before another thread would have started.
_ELEMENTS_A_WORKER = 1 << 15


class Tensor(NamedTuple):
    address: Address
    #: As it lies in memory.
    shape: Shape

    def strides(self, shape: Shape) -> list[int]:
        """Along the axes of a shape to which it broadcasts."""
        own = (1,) * (len(shape) - len(self.shape)) + self.shape
        return [math.prod(own[axis + 1 :]) * (size > 1) for axis, size in enumerate(own)]


def workers_for(elements: int, threads: int) -> int:
    return max(1, min(threads, elements // _ELEMENTS_A_WORKER))


def apply(formula: Formula, shape: Shape, tensors: Sequence[Tensor], threads: int) -> Step:
    """tensors: the operands and then the results. A result may have longer rows than `shape`."""
    sizes: list[int] = []
    strides: list[tuple[int, ...]] = []
    for size, steps in zip(
        shape, zip(*(t.strides(shape) for t in tensors), strict=True), strict=True
    ):
        if size == 1:
            continue
        if strides and strides[-1] == tuple(step * size for step in steps):
            size *= sizes.pop()  # the two axes are one run of memory in every tensor
            strides.pop()
        sizes.append(size)
        strides.append(steps)
    if not strides or max(strides[-1]) > 1:
        sizes.append(1)
        strides.append((1,) * len(tensors))
    return _apply(
        workers_for(math.prod(shape), threads),
        [tensor.address for tensor in tensors],
        sizes,
        strides[:-1],
        formula=formula,
        advancing=strides[-1],
    )


@kernel
def _apply(
    worker: Worker,
    tensors: list[Floats],
    sizes: list[Int],
    strides: list[list[Int]],
    *,
    formula: Formula,
    advancing: tuple[int, ...],
) -> None:
    operands = len(tensors) - len(formula.results)

    def along(axis: int, rows: list[Floats], start: Int | int, stop: Int) -> None:
        if axis < len(strides):
            for index in loop(start, stop):
                moved = [row + index * step for row, step in zip(rows, strides[axis], strict=True)]
                along(axis + 1, moved, 0, sizes[axis + 1])
            return
        whole = stop - (stop - start) % lanes()
        for index in loop(start, whole, lanes()):
            at(rows, index, None)
        with when(whole < stop):
            at(rows, whole, stop - whole)

    def at(rows: list[Floats], index: Int, count: Int | None) -> None:
        values = [
            (row[index] if count is None else (row + index).load_first(count))
            if advances
            else row.spread()
            for row, advances in zip(rows[:operands], advancing, strict=False)
        ]
        for row, result in zip(rows[operands:], formula.evaluate(values), strict=True):
            if count is None:
                row[index] = result
            else:
                (row + index).store_first(count, result)

    along(0, tensors, *worker.share(sizes[0]))
