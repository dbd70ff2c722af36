"""The minimum cut of a small graph, by shortest augmenting paths."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable


def source_side(
    edges: Iterable[tuple[Hashable, Hashable, float]], source: Hashable, sink: Hashable
) -> set[Hashable]:
    """The smallest set around `source` whose outgoing edges have the least capacity."""
    spare: dict[Hashable, dict[Hashable, float]] = defaultdict(lambda: defaultdict(float))
    for start, end, capacity in edges:
        spare[start][end] += capacity
    while True:
        reached_from = {source: source}
        queue = deque([source])
        while queue and sink not in reached_from:
            start = queue.popleft()
            for end, capacity in spare[start].items():
                if capacity > 0 and end not in reached_from:
                    reached_from[end] = start
                    queue.append(end)
        if sink not in reached_from:
            return set(reached_from)
        path, end = [], sink
        while end != source:
            path.append((reached_from[end], end))
            end = reached_from[end]
        flow = min(spare[start][end] for start, end in path)
        for start, end in path:
            spare[start][end] -= flow
            spare[end][start] += flow
