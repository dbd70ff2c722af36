"""Search for input shapes that suit a graph, guided by how far each guess gets."""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import TypeVar

from symserve.converter.registry import needed_inputs
from symserve.converter.symbol import Edge, Node, ancestors

S = TypeVar("S", bound=Sized)
#: For each input, the index of one of its options.
Pick = tuple[int, ...]

_MAX_GUESSES = 500
#: All guesses together may lower the graph this many times over.
_MAX_PASSES = 12


def best_first(
    nodes: Sequence[Node],
    options: Mapping[Node, Sequence[S]],
    stopped_at: Callable[[], Node | None],
) -> Iterator[list[S]]:
    """Combinations of one shape for each input, starting with the first option of each.

    After each, `stopped_at` tells which node refused it, or None if no single one did. The next
    guess starts from the one that got furthest, and changes only inputs which that node depends on.
    """
    first = (0,) * len(options)
    queue, seen = [(0, 0, 0, first)], {first}
    budget = _MAX_PASSES * max(len(nodes), 1)  # even an empty graph gets its guess
    for _ in range(_MAX_GUESSES):
        if not queue or budget <= 0:
            return
        pick = heapq.heappop(queue)[-1]
        yield [shapes[index] for shapes, index in zip(options.values(), pick, strict=True)]
        node = stopped_at()
        reached = nodes.index(node) if node else len(nodes)
        budget -= reached
        upstream = set(ancestors([Edge(node)], needed_inputs) if node else options)
        suspects = {i: shapes for i, (v, shapes) in enumerate(options.items()) if v in upstream}
        for other in set(_neighbours(pick, suspects)) - seen:
            seen.add(other)
            heapq.heappush(queue, (-reached, sum(map(bool, other)), sum(other), other))


def _neighbours(pick: Pick, suspects: Mapping[int, Sequence[Sized]]) -> Iterator[Pick]:
    """With another shape for one suspect, or the same rank for all of them."""
    by_rank: dict[int, list[int]] = {}
    for place, shapes in suspects.items():
        for index, shape in enumerate(shapes):
            yield (*pick[:place], index, *pick[place + 1 :])
            by_rank.setdefault(len(shape), list(pick))[place] = index
    yield from map(tuple, by_rank.values())
