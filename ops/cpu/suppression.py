"""ONNX's NonMaxSuppression, with a vector of boxes at a time and no sorting.

Each pass over the candidates strikes out those that the last survivor overlaps, and finds the best
of the rest, which is the next survivor.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from symserve.errors import InputError
from symserve.ops import abi
from symserve.ops.cpu.operands import Operands
from symserve.ops.cpu.windows import Number, padded
from symserve.ops.graph import Group
from symserve.ops.jit.code import Int, Variable, Words, call, loop, loop_while, when
from symserve.ops.jit.kernel import Worker, kernel
from symserve.ops.jit.vectors import Floats, Vector, lanes
from symserve.ops.program import Address, Planner, Program, Shape

_STRUCK_OUT = -math.inf


class _Candidates(NamedTuple):
    """An array for each field."""

    top: Number
    left: Number
    bottom: Number
    right: Number
    score: Number


class Suppression(Planner):
    def __init__(self, group: Group) -> None:
        self._operands = Operands(group)

    def plan(self, shapes: Sequence[Shape], threads: int) -> Program:
        boxes, scores, *limits = operands = self._operands.given(shapes)
        if len(scores.shape) != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
            raise InputError(f"boxes {list(boxes.shape)} do not match scores {list(scores.shape)}")
        if any(math.prod(limit.shape) != 1 for limit in limits):
            raise InputError("each limit of NonMaxSuppression must be one number")
        room = padded(scores.shape[2] + lanes())
        *fields, places, survivors = (Address.scratch(0).plus(i * room) for i in (*range(6), 7))
        getters = abi.Api.KernelContext_GetOutput, abi.Api.GetTensorMutableData
        step = _suppress(
            1,
            *(operand.address for operand in operands),
            scores.shape,
            _Candidates(*fields),
            (places, survivors),
            [abi.word(abi.Api.table(), getter) for getter in getters],
        )
        return Program([], [step], 4 * 7 * room + 8 * math.prod(scores.shape))


@kernel
def _suppress(
    worker: Worker,
    boxes: Floats,
    scores: Floats,
    most: Floats,
    overlap_limit: Floats,
    score_limit: Floats,
    sizes: list[Int],
    candidates: _Candidates,
    lists: list[Floats],
    getters: list[Int],
) -> None:
    images, classes, count = sizes
    places, survivors = (Words(pointer.value) for pointer in lists)
    total = Variable(Int.of(0))
    for row in loop(0, images * classes):
        entered = Variable(Int.of(0))
        for place in loop(0, count):
            score = scores.spread(row * count + place)
            with when((score > score_limit.spread()).anywhere()):
                box = boxes + (row // classes * count + place) * 4
                y1, x1, y2, x2 = map(box.spread, range(4))
                fields = y1.at_most(y2), x1.at_most(x2), y1.at_least(y2), x1.at_least(x2), score
                for array, value in zip(candidates, fields, strict=True):
                    array[entered.get()] = value  # the next one writes over the other lanes
                places[entered.get()] = row * count + place
                entered.set(entered.get() + 1)
        candidates.score[entered.get()] = Vector.of(_STRUCK_OUT)

        end = total.get() + Words(most.value)[0].at_most(count)
        best = Variable(_best_left(candidates, entered.get(), None, overlap_limit))
        for _ in loop_while(lambda: (best.get() >= 0) & (total.get() < end)):
            survivors[total.get()] = places[best.get()]
            total.set(total.get() + 1)
            (candidates.score + best.get()).store_first(Int.of(1), Vector.of(_STRUCK_OUT))
            best.set(_best_left(candidates, entered.get(), best.get(), overlap_limit))

    shape, result = Words.on_stack(2), Words.on_stack(1)
    shape[0], shape[1] = total.get(), 3
    worker.check(call(getters[0], worker.context, 0, shape, 2, result))
    worker.check(call(getters[1], result[0], result))
    for index in loop(0, total.get()):
        row, place = divmod(survivors[index], count)
        for column, number in enumerate([*divmod(row, classes), place]):
            Words.at(result[0])[3 * index + column] = number


def _best_left(candidates: _Candidates, count: Int, survivor: Int | None, limit: Floats) -> Int:
    """The first of the highest, or -1."""
    highest, found_at = Variable(Vector.of(_STRUCK_OUT)), Variable(Vector.of(0))
    if survivor is not None:
        kept = _Candidates(*(array.spread(survivor) for array in candidates))
    for start in loop(0, count, lanes()):
        score = candidates.score[start]
        if survivor is not None:
            overlap = _overlap(kept, _Candidates(*(array[start] for array in candidates)))
            score = (overlap > limit.spread()).choose(Vector.of(_STRUCK_OUT), score)
            candidates.score[start] = score
        is_higher = score > highest.get()
        highest.set(is_higher.choose(score, highest.get()))
        found_at.set(is_higher.choose(Vector.of(start // lanes()), found_at.get()))
    by_lane = Floats.on_stack(2 * lanes())
    by_lane[0], by_lane[lanes()] = highest.get(), found_at.get()
    best, best_score = Variable(Int.of(-1)), Variable(Vector.of(_STRUCK_OUT))
    for lane in loop(0, lanes()):
        score, place = by_lane.spread(lane), by_lane.spread(lanes() + lane).whole() * lanes() + lane
        is_tied = ~(score < best_score.get()).anywhere() & (place < best.get())
        with when((score > best_score.get()).anywhere() | is_tied):
            best.set(place)
            best_score.set(score)
    return best.get()


def _overlap(a: _Candidates, b: _Candidates) -> Vector:
    """Intersection over union. Where a box has no area it is 0 or NaN, and so above no limit."""
    height = (a.bottom.at_most(b.bottom) - a.top.at_least(b.top)).at_least(0)
    shared = height * (a.right.at_most(b.right) - a.left.at_least(b.left)).at_least(0)
    first, second = ((box.bottom - box.top) * (box.right - box.left) for box in (a, b))
    return shared / (first + second - shared)  # type: ignore[no-any-return]
