"""symserve verify"""

import sys
from pathlib import Path

import click

from symserve.cli.source import PATH, Recipe, conversion_options, converted, onnx_file
from symserve.cli.terminal import printable, table


@click.command()
@click.argument("model", type=PATH)
@click.option(
    "--expected", type=PATH, required=True, help="An .npz from `symserve recorder`'s script."
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="The largest error allowed, as a share of an output's largest value.  "
    "[default: 1e-4; 1e-2 for a model that uses float16 or int8]",
)
@conversion_options
def verify(model: Path, expected: Path, tolerance: float | None, recipe: Recipe) -> None:
    """Hold an ONNX or MXNet model against outputs recorded from MXNet. Exits 1 if they differ."""
    from symserve.cli.comparison import (
        Recording,
        compare_layers,
        compare_outputs,
        default_tolerance,
    )
    from symserve.runtime.session import Session

    recording = Recording.read(expected)
    file = onnx_file(model, recipe) or converted(
        model, recipe.suited_to(recording.inputs, typed=True)
    )
    session = Session(file)
    graph = session.outline().graph
    tolerance = default_tolerance(graph) if tolerance is None else tolerance
    outputs = compare_outputs(session, graph, recording, tolerance)
    table(
        [("output", "largest error", "allowed", ""), *(each.row() for each in outputs)], indent=""
    )
    layers = compare_layers(session, recording, tolerance)
    if first := next((layer for layer in layers if not layer.matches), None):
        click.echo(printable(f"The first layer that diverges is {first.name}: {first.summary()}"))
    elif layers:
        click.echo(f"All {len(layers)} inner layers that the model keeps match")
    if not all(output.matches for output in outputs):
        if not recording.layers:
            click.echo("Record with --layers to find the first layer that diverges")
        sys.exit(1)
    click.echo("The outputs match MXNet's")
