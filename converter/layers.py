"""Keep a model's metadata true while its graph is edited."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir
from msgspec.structs import replace

from symserve.converter.passes.permutation import apply, identity, is_identity, reverse
from symserve.metadata import KEY, Metadata, Place


@contextmanager
def following_layers(model: ir.Model) -> Iterator[None]:
    """Note on each value the layers that it holds, and afterwards where those notes have gone."""
    metadata = Metadata.read(model.metadata_props)
    by_name = {value.name: value for value in _values(model.graph)}
    for layer, place in metadata.layers.items():
        if place is not None and place.value in by_name:
            by_name[place.value].meta.setdefault("layers", {})[layer] = place.axes
    del by_name
    yield
    found = {
        layer: Place(value.name or "", None if not axes or is_identity(axes) else axes)
        for value in _values(model.graph)
        for layer, axes in value.meta.pop("layers", {}).items()
    }
    orders = {value.name: value.meta.get("transposed") for value in model.graph.inputs}
    examples = {
        name: apply(orders.get(name) or identity(len(shape)), shape)
        for name, shape in metadata.example_shapes.items()
    }
    if KEY in model.metadata_props:
        layers = {layer: found.get(layer) for layer in metadata.layers}
        axes = metadata.input_axes | {
            n: reverse(order) for n, order in orders.items() if n and order
        }
        model.metadata_props.update(
            replace(metadata, layers=layers, example_shapes=examples, input_axes=axes).properties()
        )


def _values(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *(output for node in graph for output in node.outputs)]
