"""Cut a checkpoint down to what inference needs, and lower that to ONNX."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from symserve.converter.attributes import FLOAT32, DType
from symserve.converter.axes import Axes, NeedsShapeError, Origin
from symserve.converter.builder import Builder
from symserve.converter.checkpoint import Checkpoint
from symserve.converter.inputs import (
    FreeAxis,
    Input,
    candidate_inputs,
    missing_weights,
    shape_flags,
)
from symserve.converter.options import Options
from symserve.converter.outputs import edge_name, find_layers, inference_heads
from symserve.converter.params import DTYPES
from symserve.converter.registry import needed_inputs, output_names
from symserve.converter.sizes import Shape, Size, axes_of, substitute
from symserve.converter.symbol import Edge, Node, ancestors
from symserve.converter.translate import LayerError, lower_nodes, obstacles, result_of
from symserve.converter.value import Value
from symserve.converter.weights import MixedTypesError
from symserve.errors import ConversionError
from symserve.metadata import Place


@dataclass
class Lowered:
    graph: ir.Graph
    example_shapes: dict[str, tuple[int, ...]]
    #: The types and shapes of each node's outputs.
    layers: dict[Node, list[tuple[DType, Shape]]]
    places: dict[str, Place | None]


class Plan:
    """The outputs, nodes and inputs of the model to be written."""

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        self.checkpoint, self.options = checkpoint, options
        symbol = checkpoint.symbol
        variables = {node.name for node in symbol.nodes if node.is_variable}
        # Some training scripts saved their last batch among the weights.
        self.weights = checkpoint.weights.keys() - options.shapes.keys() - {"data"}
        for name in (options.shapes.keys() | options.dtypes.keys()) - variables:
            known = _listing(sorted(variables - self.weights))
            raise ConversionError(f"there is no input named {name!r}; the inputs are {known}")
        supplied = self.weights | options.shapes.keys()
        self._supplied = supplied | checkpoint.shapes.keys()
        asked = options.outputs
        self.aim_at(find_layers(symbol, asked) if asked else inference_heads(symbol, supplied))

    def aim_at(self, heads: Sequence[Edge]) -> None:
        self.heads = heads
        self.nodes = ancestors(heads, needed_inputs)
        self.missing = missing_weights(self.nodes, self._supplied)
        weights = self.weights | set(self.missing)
        inputs = {n.name: n for n in self.nodes if n.is_variable and n.name not in weights}
        self.inputs = list(inputs.values())

    def notes(self) -> list[str]:
        notes = [f"weights from {name}"] if (name := self.checkpoint.params_name) else []
        variables = {node.name for node in self.checkpoint.symbol.nodes}
        if strangers := self.checkpoint.shapes.keys() - variables:
            notes.append(f"its files give a shape for {_listing(strangers)}, which is no input")
        left_out = [edge_name(h) for h in self.checkpoint.symbol.heads if h not in self.heads]
        if left_out and not self.options.outputs:
            notes.append(f"training outputs left out: {', '.join(left_out)}")
        return notes

    def obstacles(self) -> list[str]:
        """All that can be seen to stand in the way without lowering the graph."""
        found = obstacles(self.nodes)
        if self.missing:
            source = self.checkpoint.params_name
            where = f"{source} lacks" if source else "no .params file (see --params) was found for"
            found.append(f"{where} the weights {_listing(self.missing)}")
        return found

    def lower(self) -> Lowered:
        if found := self.obstacles():
            raise ConversionError("; ".join(found))
        shapes = {**self.checkpoint.shapes, **self.options.shapes}
        failures: list[tuple[ConversionError, list[Input]]] = []
        for inputs in candidate_inputs(
            self.nodes,
            self.inputs,
            shapes,
            self.options.dtypes,
            static=self.options.static,
            from_files=self.checkpoint.shapes.keys() - self.options.shapes.keys(),
            stopped_at=lambda: _layer_of(failures[-1][0]),
        ):
            axes = Axes()
            try:
                return self._lower_with_suitable_types(inputs, axes)
            except ConversionError as error:
                failures.append((error, [_with_known_sizes(each, axes) for each in inputs]))
        if all(node.name in shapes for node in self.inputs):
            raise failures[-1][0]
        order = {node: index for index, node in enumerate([*self.nodes, None])}
        cause, likeliest = max(failures, key=lambda failure: order[_layer_of(failure[0])])
        flags = shape_flags([each for each in likeliest if each.name not in shapes])
        raise ConversionError(f"{cause}. Input shapes were inferred; give them as in {flags}")

    def _lower_with_suitable_types(self, inputs: Sequence[Input], axes: Axes) -> Lowered:
        try:
            return self._lower_until_settled(inputs, axes)
        except ConversionError as error:
            if not _is_caused_by(error, MixedTypesError):
                raise
        # MXNet would refuse these types. What the user wants is bytes in, and floats within.
        return self._lower_until_settled(
            [replace(i, cast=np.can_cast(i.dtype, FLOAT32)) for i in inputs], axes
        )

    def _lower_until_settled(self, inputs: Sequence[Input], axes: Axes) -> Lowered:
        while True:
            known = len(axes.solved)
            axes.assumed.clear()
            try:
                lowered = self._lower_once(inputs, axes)
                if len(axes.solved) == known:
                    return lowered
            except ConversionError:
                if len(axes.solved) == known:
                    raise

    def _lower_once(self, inputs: Sequence[Input], axes: Axes) -> Lowered:
        symbol = self.checkpoint.symbol
        g = Builder(axes, numpy_shapes=symbol.numpy_shapes, mxnet2=symbol.version >= 20000)
        for each in inputs:  # before any other value can take their names
            g.unique(each.name)
        values = {each.name: _declare(g, each) for each in inputs}
        shapes = {name: value.shape for name, value in values.items()}
        names = [g.unique(edge_name(head)) for head in self.heads]

        def variable(node: Node) -> Value:
            if node.name not in values:
                array = self.checkpoint.weights[node.name]
                values[node.name] = g.constant(
                    array, FLOAT32 if array.dtype == DTYPES[-1] else None
                )
                if values[node.name].onnx.name is None:
                    values[node.name].onnx.name = node.name
            return values[node.name]

        reserved = dict(zip(reversed(self.heads), reversed(names), strict=True))
        results = lower_nodes(g, self.nodes, variable, reserved)
        for head, name in zip(self.heads, names, strict=True):
            g.output(result_of(results, head), name)
        layers = {node: [(v.dtype, v.shape) for v in made] for node, made in results.items()}
        for node, made in layers.items():
            if any(axes.is_deferred(name) for _, shape in made for name in axes_of(shape)):
                raise NeedsShapeError(f"{node.op} {node.name!r}: nothing determines its size of 0")
        sizes = {d for made in layers.values() for _, s in made for d in s if isinstance(d, Size)}
        places: dict[str, Place | None] = {}
        for node in self.nodes:
            for name, value in zip(output_names(node), results[node], strict=False):
                if not node.is_variable:  # of repeated names, the first keeps its name
                    places.setdefault(
                        name, None if value.constant is not None else Place(value.onnx.name or "")
                    )
        return Lowered(g.graph, _example_shapes(inputs, shapes, axes, sizes), layers, places)


def _layer_of(error: ConversionError) -> Node | None:
    return error.node if isinstance(error, LayerError) else None


def _is_caused_by(error: BaseException | None, kind: type[Exception]) -> bool:
    return error is not None and (isinstance(error, kind) or _is_caused_by(error.__cause__, kind))


def _declare(g: Builder, each: Input) -> Value:
    shape = [d if isinstance(d, int) else g.axes.declare(d.name, d.origin) for d in each.shape]
    value = g.input(each.name, each.dtype, shape)
    return value.astype(FLOAT32) if each.cast else value


def _example_shapes(
    inputs: Sequence[Input], shapes: Mapping[str, Shape], axes: Axes, inner: Collection[Size]
) -> dict[str, tuple[int, ...]]:
    free = [dim for each in inputs for dim in each.shape if isinstance(dim, FreeAxis)]
    batch = axes_of(shape[0] for shape in shapes.values() if shape)
    sizes = axes.example(batch, {dim.name: dim.hint for dim in free if dim.hint}, inner)
    if sizes is None:
        if any(dim.origin is Origin.GUESSED for dim in free):
            raise NeedsShapeError("no usual size of the inputs suits the weights")
        return {}
    return {
        name: tuple(axes.fixed(substitute(dim, sizes)) for dim in shape)
        for name, shape in shapes.items()
    }


def _with_known_sizes(each: Input, axes: Axes) -> Input:
    def known(dim: int | FreeAxis) -> int | FreeAxis:
        size = dim if isinstance(dim, int) else axes.declare(dim.name, dim.origin)
        return size if isinstance(size, int) else dim

    return replace(each, shape=tuple(map(known, each.shape)))


def _listing(names: Collection[str], most: int = 6) -> str:
    shown = ", ".join(map(repr, list(names)[:most]))
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")
