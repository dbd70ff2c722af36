"""symserve inspect"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from symserve.cli.source import PATH, Recipe, conversion_options, onnx_file
from symserve.cli.terminal import table

if TYPE_CHECKING:
    from symserve.converter.inspection import Tensor


@click.command()
@click.argument("model", type=PATH)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of tables.")
@conversion_options
def inspect(model: Path, as_json: bool, recipe: Recipe) -> None:
    """Show a model's inputs, outputs and layers, and what stands in the way of converting it."""
    import orjson

    from symserve.converter.inspection import inspect_checkpoint, inspect_onnx

    file = onnx_file(model, recipe)
    report = inspect_onnx(file) if file else inspect_checkpoint(model, recipe.options())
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
    click.echo(f"{len(report.layers):,} layers, {report.parameters:,} parameters")
    table([[note] for note in report.notes])
    if not file:
        click.echo(
            "In the way of conversion"
            if report.obstacles
            else "Nothing is in the way of conversion"
        )
        table([[obstacle] for obstacle in report.obstacles])


def _kind(tensor: Tensor) -> str:
    from symserve.runtime.tensors import spell_dims

    return (
        f"{tensor.dtype or '?'} {'' if tensor.shape is None else spell_dims(tensor.shape)}".rstrip()
    )
