"""Decide which variables are the model's inputs, and what their types and shapes may be."""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from numbers import Integral

import numpy as np
from numpy.typing import DTypeLike

from symserve.converter.attributes import FLOAT32, DType, Ints, parse_attribute, parse_dtype
from symserve.converter.axes import Origin
from symserve.converter.guessing import best_first
from symserve.converter.params import DTYPES, MAX_RANK
from symserve.converter.registry import lowering_of, needed_inputs
from symserve.converter.symbol import Node
from symserve.errors import ConversionError

#: A shape as users give it. A number is a fixed axis; a name, or None, is a free one.
ShapeSpec = Sequence[int | str | None]

MAX_AXIS_SIZE = 2**31 - 1
_WEIGHT_ROLES = "weight|bias|gamma|beta|parameters|(moving|running)_(mean|var)"
_AXIS_LETTERS = {1: "N", 2: "NT", 3: "NTC", 4: "NCHW", 5: "NCDHW"}


@dataclass(frozen=True)
class FreeAxis:
    name: str
    origin: Origin
    #: A size that is known to suit it.
    hint: int | None = None


@dataclass(frozen=True)
class Input:
    name: str
    dtype: DType
    shape: tuple[int | FreeAxis, ...]
    #: Whether the graph sees it as float32, whatever type it arrives in.
    cast: bool = False


def missing_weights(nodes: Sequence[Node], supplied: Collection[str]) -> list[str]:
    """Variables that have no value, though the graph shows that they are weights."""
    roles: dict[Node, str] = {}
    for node in nodes:
        if entry := lowering_of(node):
            roles.update((e.node, p.name) for e, p in zip(node.inputs, entry.inputs, strict=False))

    def is_weight(variable: Node) -> bool:
        from_gluon = {"__lr_mult__", "__shape__"} <= variable.attrs.keys()
        names = (variable.name, roles.get(variable, ""))
        return from_gluon or any(re.search(rf"(^|[_.])({_WEIGHT_ROLES})$", n) for n in names)

    return [n.name for n in nodes if n.is_variable and n.name not in supplied and is_weight(n)]


def candidate_inputs(
    nodes: Sequence[Node],
    variables: Sequence[Node],
    shapes: Mapping[str, ShapeSpec],
    dtypes: Mapping[str, DTypeLike],
    *,
    static: bool,
    from_files: Collection[str],
    stopped_at: Callable[[], Node | None],
) -> Iterator[list[Input]]:
    """Descriptions of the inputs to try, best first, given where the last one `stopped_at`."""
    given = {v.name: _checked(v.name, shapes[v.name]) for v in variables if v.name in shapes}
    readers: dict[Node, list[tuple[Node, int]]] = {}
    for node in nodes if len(given) < len(variables) else ():
        for position, edge in enumerate(needed_inputs(node)):
            readers.setdefault(edge.node, []).append((node, position))
    types = [_dtype(variable, dtypes) for variable in variables]

    def choices(variable: Node) -> list[ShapeSpec]:
        if (shape := given.get(variable.name)) is None:
            return _guesses(variable, readers)
        # SageMaker's files state the batch size of training.
        loose = variable.name in from_files and not static and shape[:1] not in ((), (1,), (None,))
        return [(None, *shape[1:]), shape] if loose else [shape]

    options = {variable: choices(variable) for variable in variables}
    channels_last = [v for v in variables if _rank_clue(v, readers) == ("axes", [0, 3, 1, 2])]
    for choice in best_first(nodes, options, stopped_at):
        can_free = not static and any(shape[:1] == (1,) for shape in choice)
        for free_ones in (True, False) if can_free else (False,):
            described = _name_axes(variables, choice, given.keys(), channels_last, free_ones)
            yield [Input(v.name, t, s) for v, t, s in zip(variables, types, described, strict=True)]


def shape_flags(inputs: Sequence[Input]) -> str:
    """The command-line flags for these shapes, with the sizes that the user must fill in."""

    def spell(axis: int, dim: int | FreeAxis) -> str:
        if isinstance(dim, int):
            return str(dim)
        return "1" if axis == 0 else f"<{dim.name.rstrip('0123456789')}>"

    return " ".join(
        f"--shape {each.name}={','.join(spell(*pair) for pair in enumerate(each.shape))}"
        for each in sorted(inputs, key=lambda each: each.name)
    )


def _checked(name: str, shape: ShapeSpec) -> ShapeSpec:
    def valid(dim: object) -> bool:
        if isinstance(dim, Integral):
            return int(dim) == -1 or 0 < int(dim) <= MAX_AXIS_SIZE
        return dim is None or (isinstance(dim, str) and dim.isidentifier())

    if not isinstance(shape, tuple | list) or len(shape) > MAX_RANK or not all(map(valid, shape)):
        raise ConversionError(
            f"{shape!r} is no shape for {name!r}: each axis is a positive number or a name, "
            "as in N,3,224,224"
        )
    return tuple(
        None if d in (-1, None) else d if isinstance(d, str) else int(d or 0) for d in shape
    )


def _dtype(variable: Node, dtypes: Mapping[str, DTypeLike]) -> DType:
    stored = variable.attrs.get("__dtype__", "-1")
    wanted = dtypes.get(variable.name, FLOAT32 if stored == "-1" else stored)
    try:
        dtype = parse_dtype(wanted if isinstance(wanted, str) else np.dtype(wanted).name)
    except (TypeError, ValueError) as error:
        raise ConversionError(f"{wanted!r} is no type for {variable.name!r}: {error}") from None
    return FLOAT32 if dtype == DTYPES[-1] else dtype  # NumPy, and so a caller, has no bfloat16


def _stored_shape(variable: Node) -> Ints:
    try:
        shape: Ints = parse_attribute(variable.attrs.get("__shape__", "()"), Ints)
    except ValueError:
        return ()
    return shape if len(shape) <= MAX_RANK and max(shape, default=0) <= MAX_AXIS_SIZE else ()


def _guesses(variable: Node, readers: Mapping[Node, list[tuple[Node, int]]]) -> list[ShapeSpec]:
    """A wrong rank can only be inconvenient: the model still does what MXNet would do with it."""
    # The stored shape is often that of training, so its sizes are only the second choice.
    if stored := _stored_shape(variable):
        sizes = tuple(size if size > 0 else None for size in stored)
        return [(None,) * len(stored), (None, *sizes[1:]), sizes]
    ranks = dict.fromkeys([_likely_rank(variable, readers), 2, 1, 3, 4, 5])
    return [(None,) * rank for rank in ranks]


def _likely_rank(variable: Node, readers: Mapping[Node, list[tuple[Node, int]]]) -> int:
    key, numbers = _rank_clue(variable, readers)
    ranks = {"kernel": len(numbers) + 2, "axes": len(numbers), "pad_width": len(numbers) // 2}
    return min(ranks.get(key, {"lengths": 1, "RNN": 3, "steps": 3}.get(key, 2)), MAX_RANK)


def _rank_clue(
    variable: Node, readers: Mapping[Node, list[tuple[Node, int]]]
) -> tuple[str, list[int]]:
    """What the nearest reader that cares about rank says: an attribute, or just what it is."""
    queue = deque(readers.get(variable, ()))
    for _ in range(100):
        if not queue:
            break
        node, position = queue.popleft()
        fused = node.subgraphs[0].nodes if node.op.startswith("_sg_") and node.subgraphs else ()
        layer = next((each for each in fused if not each.is_variable), node)
        for key in ("kernel", "axes", "pad_width"):
            if numbers := re.findall(r"[0-9]{1,9}", layer.attrs.get(key, "")):
                return key, list(map(int, numbers))
        if node.op.startswith("Sequence") and position == 1:
            return "lengths", []
        if layer.attrs.get("flatten") in ("False", "false", "0"):
            return "steps", []
        if layer.op in ("RNN", "FullyConnected", "Embedding", "Flatten", "Reshape"):
            return layer.op, []
        queue += readers.get(node, ())
    return "", []


def _name_axes(
    variables: Sequence[Node],
    shapes: Sequence[ShapeSpec],
    given: Collection[str],
    channels_last: Collection[Node],
    free_ones: bool,
) -> Iterator[tuple[int | FreeAxis, ...]]:
    taken = {dim for shape in shapes for dim in shape if isinstance(dim, str)}

    def fresh(letter: str) -> str:
        name = next(n for i in count() if (n := f"{letter}{i or ''}") not in taken)
        taken.add(name)
        return name

    batch = FreeAxis(fresh("N"), Origin.FREED) if free_ones else 1
    for variable, shape in zip(variables, shapes, strict=True):
        letters = _AXIS_LETTERS.get(len(shape), "D" * len(shape))
        if len(shape) == 4 and variable in channels_last:
            letters = "NHWC"
        hints = () if variable.name in given else _stored_shape(variable)
        origin = Origin.OPEN if variable.name in given else Origin.GUESSED
        dims: list[int | FreeAxis] = []
        for axis, dim in enumerate(shape):
            if dim is None:
                hint = max(hints[axis], 0) if hints else None
                dims.append(FreeAxis(fresh(letters[axis]), origin, hint or None))
            elif isinstance(dim, str):
                dims.append(FreeAxis(dim, Origin.NAMED))
            else:
                dims.append(batch if (axis, dim) == (0, 1) else dim)
        yield tuple(dims)
