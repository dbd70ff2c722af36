"""symserve convert"""

import gc
import time
from pathlib import Path
from typing import Any

import click

from symserve.cli.image_options import image_options
from symserve.cli.source import PATH, Recipe, conversion_options, standing_for
from symserve.cli.terminal import printable, progress, show_ends, table
from symserve.errors import ConversionError

#: onnxruntime's optimizer takes time with the square of the nodes, which a trial run can spare.
_MOST_NODES_TO_OPTIMIZE = 4000


@click.command()
@click.argument("model", type=PATH)
@click.option("-o", "--out", type=PATH, help="The file to write.  [default: NAME.onnx]")
@conversion_options
@click.option("--optimize/--no-optimize", default=True, help="Whether to run the passes.")
@click.option(
    "--tune/--no-tune",
    default=True,
    help="Whether to rewrite layers that are slow on onnxruntime's CPU kernels.",
)
@click.option(
    "--layout",
    type=click.Choice(["auto", "NHWC", "off"], case_sensitive=False),
    default="auto",
    help="NHWC makes images enter and leave channels-last. off leaves transposes where they are.",
)
@click.option(
    "--precision",
    type=click.Choice(["float32", "float16", "int8"], case_sensitive=False),
    default="float32",
)
@click.option("--calibration", type=PATH, help="Sample inputs: .npz, .npy, or a folder of images.")
@click.option(
    "--max-error",
    type=click.FloatRange(0),
    help="The relative error that a lower precision may cause.  "
    "[default: 0.01 for float16, 0.15 for int8]",
)
@image_options
def convert(model: Path, out: Path | None, recipe: Recipe, **tuning: Any) -> None:
    """Convert an MXNet model to ONNX, or optimize an ONNX file.

    MODEL is a symbol file, a checkpoint prefix, a folder, a .mar, .model or .tar.gz, or an .onnx.
    """
    started = time.perf_counter()
    from symserve.cli.files import replacing
    from symserve.converter import build
    from symserve.converter.writer import write_model
    from symserve.runtime.discovery import model_name
    from symserve.runtime.session import Session

    options = recipe.options(**tuning)
    optimized = ".optimized" if model.suffix.lower() == ".onnx" else ""
    out = out or Path(f"{model_name(model)}{optimized}.onnx")
    given = model, options.params, options.calibration, tuning["labels"]
    sources = [path for path in given if path and path.exists()]
    if out.is_file() and (
        out.suffix.lower() in (".json", ".params") or any(map(out.samefile, sources))
    ):
        raise ConversionError(f"refusing to overwrite {out}, which may be one of the sources")
    with progress(model.name) as step, replacing(out) as draft:
        conversion, notes = build(model, options, step)
        step("writing")
        nodes = len(conversion.graph)
        write_model(conversion, draft)
        del conversion
        gc.collect()
        step("running it once")
        with standing_for(model, draft):
            session = Session(draft, optimize=nodes <= _MOST_NODES_TO_OPTIMIZE, accelerate=False)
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
