"""symserve convert"""

import gc
import time
from pathlib import Path

import click

from symserve.cli.source import PATH, Recipe, conversion_options
from symserve.cli.terminal import printable, progress, show_ends, table
from symserve.errors import ConversionError, ModelError


@click.command()
@click.argument("model", type=PATH)
@click.option("-o", "--out", type=PATH, help="The file to write.  [default: NAME.onnx]")
@conversion_options
def convert(model: Path, out: Path | None, recipe: Recipe) -> None:
    """Convert an MXNet model to ONNX.

    MODEL is a symbol file, a checkpoint prefix, a folder, or a .mar, .model or .tar.gz archive.
    """
    started = time.perf_counter()
    from symserve.cli.files import replacing
    from symserve.converter import build
    from symserve.converter.writer import write_model
    from symserve.runtime.repository import model_name
    from symserve.runtime.session import Session

    if model.suffix.lower() == ".onnx":
        raise ConversionError(f"{model} is ONNX already")
    out = out or Path(f"{model_name(model)}.onnx")
    if out.exists() and out.suffix.lower() in (".json", ".params", *model.suffixes[-1:]):
        raise ConversionError(f"refusing to overwrite {out}, which may be part of a checkpoint")
    with progress(model.name) as step, replacing(out) as draft:
        conversion, notes = build(model, recipe.params, recipe.options(), step)
        step("writing")
        nodes = len(conversion.graph)
        write_model(conversion, draft)
        del conversion
        gc.collect()
        step("running it once")
        try:
            session = Session(draft)
        except ModelError as error:
            raise ConversionError(
                str(error).replace(str(draft), f"{model}: its conversion")
            ) from None
        if session.warm_up_error:
            raise ConversionError(
                f"{model}: its conversion does not run: {session.warm_up_error}. "
                "If it suits only some input sizes, give one with --shape"
            )
        size = sum(file.stat().st_size for file in draft.parent.iterdir())
    seconds = time.perf_counter() - started
    click.echo(f"Wrote {printable(out)}: {nodes:,} nodes, {size / 1e6:,.2f} MB, in {seconds:.1f} s")
    show_ends(session)
    table([[note] for note in notes])
