"""The minimum cut of a small graph, by Dinic's method."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from itertools import pairwise

_Capacities = dict[Hashable, dict[Hashable, float]]


def source_side(
    edges: Iterable[tuple[Hashable, Hashable, float]], source: Hashable, sink: Hashable
) -> set[Hashable]:
    """The smallest set around `source` whose outgoing edges have the least capacity."""
    spare: _Capacities = defaultdict(lambda: defaultdict(float))
    for start, end, capacity in edges:
        spare[start][end] += capacity
    while sink in (depths := _depths(spare, source)):
        _saturate(spare, depths, source, sink)
    return set(depths)


def _depths(spare: _Capacities, source: Hashable) -> dict[Hashable, int]:
    depths, queue = {source: 0}, [source]
    for start in queue:
        for end, capacity in spare[start].items():
            if capacity > 0 and end not in depths:
                depths[end] = depths[start] + 1
                queue.append(end)
    return depths


def _saturate(
    spare: _Capacities, depths: Mapping[Hashable, int], source: Hashable, sink: Hashable
) -> None:
    """Push flow along every path that leads only deeper, and then into the sink."""
    onward = {
        start: [end for end in spare[start] if end == sink or depths.get(end) == depth + 1]
        for start, depth in depths.items()
    }
    path = [source]
    while path:
        if (start := path[-1]) == sink:
            flow = min(spare[a][b] for a, b in pairwise(path))
            for a, b in pairwise(path):
                spare[a][b] -= flow
                spare[b][a] += flow
            del path[1:]
        elif not (ends := onward[start]):
            path.pop()
        elif spare[start][ends[-1]] > 0 and (ends[-1] == sink or onward[ends[-1]]):
            path.append(ends[-1])
        else:
            ends.pop()
