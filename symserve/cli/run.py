"""symserve run"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from symserve.cli.image_options import image_options
from symserve.cli.source import PATH, Recipe, conversion_options, converted, onnx_file
from symserve.cli.terminal import printable, table
from symserve.errors import InputError

if TYPE_CHECKING:
    from symserve.arrays import Array


@click.command()
@click.argument("model", type=PATH)
@click.option("--inputs", type=PATH, required=True, help="A .npy, .npz or .json file, or an image.")
@click.option("-o", "--out", type=PATH, help="An .npz to write.  [default: print JSON]")
@conversion_options
@image_options
def run(
    model: Path,
    inputs: Path,
    out: Path | None,
    recipe: Recipe,
    preprocessing: dict[str, object],
    labels: Path | None,
) -> None:
    """Run an ONNX or MXNet model once."""
    import orjson

    from symserve.cli.files import write_arrays
    from symserve.pixels import is_image_file
    from symserve.serving.datatypes import to_json

    takes_image, answer = is_image_file(inputs), None
    if out and out.exists() and out.samefile(inputs):
        raise InputError(f"refusing to overwrite {out}, which holds the inputs")
    if takes_image:
        results, answer = _on_image(model, inputs, recipe, preprocessing, labels)
    elif preprocessing or labels:
        raise InputError(f"{inputs} is not an image, so the options for images do not apply")
    else:
        results = _on_arrays(model, inputs, recipe)
    if out is None:
        if answer is None:
            answer = {name: orjson.Fragment(to_json(array)) for name, array in results.items()}
        click.echo(orjson.dumps(answer))
        return
    write_arrays(out, results)
    click.echo(f"Wrote {printable(out)}")
    table([(name, f"{array.dtype} {list(array.shape)}") for name, array in results.items()])


def _on_image(
    model: Path, image: Path, recipe: Recipe, changes: dict[str, object], labels: Path | None
) -> tuple[dict[str, Array], object]:
    from msgspec.structs import replace

    from symserve.labels import check_labels, read_labels
    from symserve.pixels import MAX_PIXELS
    from symserve.preprocessing import amended
    from symserve.runtime.session import Session
    from symserve.serving.images import Vision

    session = Session(onnx_file(model, recipe) or converted(model, recipe))
    metadata = session.metadata
    metadata = replace(metadata, preprocessing=amended(metadata.preprocessing, changes))
    if labels:
        metadata = replace(metadata, labels=read_labels(labels))
        check_labels(metadata.labels, [spec.shape for spec in session.outputs.values()])
    vision = Vision(session, metadata)
    feed, view = vision.read(image.read_bytes(), MAX_PIXELS)
    results = session.run(feed)
    return results, vision.answer(results, view)


def _on_arrays(model: Path, inputs: Path, recipe: Recipe) -> dict[str, Array]:
    from symserve.arrays import UNNAMED, read_arrays
    from symserve.runtime.session import Session

    arrays = read_arrays(inputs)
    arrays = {name[3:]: array for name, array in arrays.items() if name.startswith("in:")} or arrays
    source = onnx_file(model, recipe)
    session = Session(source) if source else None
    if UNNAMED in arrays:
        names = list(session.inputs) if session else _input_names(model, recipe)
        if len(names) != 1:
            raise InputError(f"{inputs} does not name its arrays, and the model takes {names}")
        arrays = {names[0]: arrays.pop(UNNAMED), **arrays}
    session = session or Session(converted(model, recipe.suited_to(arrays, typed=False)))
    return session.run(arrays)


def _input_names(model: Path, recipe: Recipe) -> list[str]:
    from symserve.converter import errors_naming
    from symserve.converter.checkpoint import read_checkpoint
    from symserve.converter.plan import Plan

    with errors_naming(model):
        return [
            node.name
            for node in Plan(read_checkpoint(model, recipe.params), recipe.options()).inputs
        ]
