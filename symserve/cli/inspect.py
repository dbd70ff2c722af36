"""symserve inspect"""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import click

from symserve.cli.source import PATH, Recipe, conversion_options, onnx_file, stored
from symserve.cli.terminal import table
from symserve.device import Device
from symserve.errors import ConversionError, ModelError

if TYPE_CHECKING:
    from symserve.converter.inspection import Tensor
    from symserve.converter.placement import Placement


@click.command()
@click.argument("model", type=PATH)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of tables.")
@click.option(
    "--device", default="cpu", help="On which to show the providers: cpu, cuda:N or auto."
)
@click.option("--accelerate/--no-accelerate", default=True, help="As for `serve`.")
@conversion_options
def inspect(model: Path, as_json: bool, device: str, accelerate: bool, recipe: Recipe) -> None:
    """Show a model's layers, providers, and obstacles to conversion."""
    import orjson

    from symserve.converter import finish
    from symserve.converter.inspection import inspect_checkpoint, inspect_onnx
    from symserve.converter.placement import placements

    where, options = Device.parse(device), recipe.options()
    file = onnx_file(model, recipe)
    report, conversion = (inspect_onnx(file), None) if file else inspect_checkpoint(model, options)
    try:
        if loadable := stored(finish(conversion, options).model, model) if conversion else file:
            report.providers = placements(loadable, where, accelerate)
    except ModelError as error:
        report.notes.append(f"it does not load here: {error}")
    except ConversionError as error:
        report.obstacles.append(str(error))
    if as_json:
        click.echo(orjson.dumps(report, option=orjson.OPT_INDENT_2))
        return
    click.echo("Layers")
    table(
        [
            (
                layer.name,
                layer.op,
                ", ".join(map(_kind, layer.outputs)),
                f"{layer.parameters:,}" if layer.parameters else "",
            )
            for layer in report.layers
        ]
    )
    for title, tensors in (("Inputs", report.inputs), ("Outputs", report.outputs)):
        click.echo(title)
        table([(tensor.name, _kind(tensor)) for tensor in tensors])
    if report.providers:
        click.echo("Providers")
        table(list(map(_share, report.providers)))
    click.echo(f"{len(report.layers):,} layers, {report.parameters:,} parameters")
    table([[note] for note in report.notes])
    if report.format == "mxnet":
        click.echo(
            "In the way of conversion"
            if report.obstacles
            else "Nothing is in the way of conversion"
        )
        table([[obstacle] for obstacle in report.obstacles])


def _share(placement: Placement) -> tuple[str, ...]:
    nodes = placement.nodes
    ends = " to ".join(dict.fromkeys([nodes[0].name, nodes[-1].name]))
    counts = Counter(node.op for node in nodes).most_common()
    summary = ", ".join(f"{count:,} {op}" for op, count in counts)
    return placement.provider, placement.selector or "", ends if placement.selector else "", summary


def _kind(tensor: Tensor) -> str:
    from symserve.runtime.tensors import spell_dims

    return (
        f"{tensor.dtype or '?'} {'' if tensor.shape is None else spell_dims(tensor.shape)}".rstrip()
    )
