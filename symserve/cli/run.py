"""symserve run"""

from pathlib import Path

import click

from symserve.cli.source import PATH, Recipe, conversion_options, converted, onnx_file
from symserve.cli.terminal import printable, table
from symserve.errors import InputError


@click.command()
@click.argument("model", type=PATH)
@click.option("--inputs", type=PATH, required=True, help="A .npy, .npz or .json file.")
@click.option("-o", "--out", type=PATH, help="An .npz to write.  [default: print JSON]")
@conversion_options
def run(model: Path, inputs: Path, out: Path | None, recipe: Recipe) -> None:
    """Run an ONNX or MXNet model once."""
    import orjson

    from symserve.arrays import UNNAMED, read_arrays
    from symserve.cli.files import write_arrays
    from symserve.runtime.session import Session
    from symserve.serving.datatypes import to_json

    arrays = read_arrays(inputs)
    if out and out.exists() and out.samefile(inputs):
        raise InputError(f"refusing to overwrite {out}, which holds the inputs")
    arrays = {name[3:]: array for name, array in arrays.items() if name.startswith("in:")} or arrays
    source = onnx_file(model, recipe)
    session = Session(source) if source else None
    if UNNAMED in arrays:
        names = list(session.inputs) if session else _input_names(model, recipe)
        if len(names) != 1:
            raise InputError(f"{inputs} does not name its arrays, and the model takes {names}")
        arrays = {names[0]: arrays.pop(UNNAMED), **arrays}
    session = session or Session(converted(model, recipe.suited_to(arrays, typed=False)))
    results = session.run(arrays)
    if out is None:
        click.echo(orjson.dumps({name: orjson.Fragment(to_json(a)) for name, a in results.items()}))
        return
    write_arrays(out, results)
    click.echo(f"Wrote {printable(out)}")
    table([(name, f"{array.dtype} {list(array.shape)}") for name, array in results.items()])


def _input_names(model: Path, recipe: Recipe) -> list[str]:
    from symserve.converter import errors_naming
    from symserve.converter.checkpoint import read_checkpoint
    from symserve.converter.plan import Plan

    with errors_naming(model):
        return [
            node.name
            for node in Plan(read_checkpoint(model, recipe.params), recipe.options()).inputs
        ]
