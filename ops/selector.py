"""Choose the groups of nodes that a provider runs, as MXNet's CustomOpSelector does."""

import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, TypeVar

from symserve.errors import ModelError
from symserve.ops.graph import Group, Node
from symserve.ops.program import ArrayFunction, Planner


class Selector:
    """Each unclaimed node, in topological order, meets a fresh selector."""

    def select(self, node: Node) -> bool:
        """Whether a group starts at this node."""
        raise NotImplementedError

    def select_input(self, node: Node, producer: Node) -> bool:
        """Whether a node that feeds a member joins the group."""
        return False

    def select_output(self, node: Node, consumer: Node) -> bool:
        """Whether a node that a member feeds joins the group."""
        return False

    def filter(self, candidates: list[Node]) -> Iterable[Node]:
        """The members to keep once the group has grown; none, to give it up."""
        return candidates

    def reset(self) -> None:
        """The group would have made a cycle, and grows again from its first node."""


Compiler = Callable[[Group], Planner | ArrayFunction]
C = TypeVar("C", bound=Compiler)


class Claimant(NamedTuple):
    """A selector, and the function that compiles its groups."""

    name: str
    selector: Callable[[], Selector]
    compile: Compiler
    #: Whether its groups are single custom operators, which take even constants at each run.
    is_operator: bool = False
    #: In nodes. onnxruntime walks the whole graph for each group, so many small ones load slowly.
    largest_graph: int = sys.maxsize


#: Users' own, in the order in which they choose. They go before the built-in ones.
CLAIMANTS: dict[str, Claimant] = {}


def compiles(selector: type[Selector]) -> Callable[[C], C]:
    """Register a selector, with the decorated function as the compiler of its groups.

    That function takes a `Group`. It returns a function from the arrays of the group's inputs to
    those of its outputs, or a `Planner` of native kernels.
    """

    def register(compiler: C) -> C:
        claimant = Claimant(selector.__name__, selector, compiler)
        if CLAIMANTS.setdefault(claimant.name, claimant) is not claimant:
            raise ModelError(f"there is already a selector called {claimant.name}")
        return compiler

    return register


class Partition:
    """The groups of one graph. With each group drawn as one node, the graph has no cycle."""

    def __init__(self, nodes: Sequence[Node], unavailable: Iterable[Node] = ()) -> None:
        self._place = {node: place for place, node in enumerate(nodes)}
        self._taken = set(unavailable)
        self._group_of: dict[Node, list[Node]] = {}
        #: By place, the last place of the groups that span it.
        self._reach = list(range(len(nodes)))

    def claim(self, new_selector: Callable[[], Selector]) -> list[list[Node]]:
        groups = []
        for first in self._place:
            if first not in self._taken and (selector := new_selector()).select(first):
                candidates = self._grow_without_cycle(selector, first)
                kept = set(selector.filter(list(candidates)))
                if not kept <= set(candidates):
                    raise ModelError("its filter returned a node that was not a candidate")
                kept -= self._closing_cycles(kept)
                if group := [node for node in candidates if node in kept]:
                    self._take(group)
                    groups.append(group)
        return groups

    def _grow_without_cycle(self, selector: Selector, first: Node) -> list[Node]:
        excluded: set[Node] = set()
        while True:
            group = sorted(self._grow(selector, first, excluded), key=self._place.__getitem__)
            if not (offenders := self._closing_cycles(set(group))):
                return group
            # If the cycle closes at the first node, it is the start of the cycle that has to go.
            excluded |= offenders - {first} or {next(n for n in group if n is not first)}
            selector.reset()

    def _grow(self, selector: Selector, first: Node, excluded: Collection[Node]) -> set[Node]:
        members, queue = {first}, [first]
        for node in queue:
            for accepts, neighbours in (
                (selector.select_input, node.producers),
                (selector.select_output, node.consumers),
            ):
                for other in neighbours:
                    is_free = not (other in members or other in self._taken or other in excluded)
                    if is_free and accepts(node, other):
                        members.add(other)
                        queue.append(other)
        return members

    def _closing_cycles(self, members: set[Node]) -> set[Node]:
        """The members that depend on others by a way that leaves the group."""
        # No way leads back from past this place, not even through another group.
        horizon = max(map(self._place.__getitem__, members), default=0)
        while self._reach[horizon] > horizon:
            horizon = self._reach[horizon]
        pending = [other for node in members for other in node.consumers if other not in members]
        seen = set()
        while pending:
            if (node := pending.pop()) not in seen and self._place[node] <= horizon:
                for part in self._group_of.get(node, [node]):
                    seen.add(part)
                    pending += part.consumers
        return seen & members

    def _take(self, group: list[Node]) -> None:
        self._taken.update(group)
        self._group_of.update(dict.fromkeys(group, group))
        start, end = self._place[group[0]], self._place[group[-1]]
        self._reach[start:end] = [max(end, reach) for reach in self._reach[start:end]]
