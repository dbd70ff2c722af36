"""The MODEL argument: an ONNX file, or a checkpoint with the options that say how to convert it."""

from __future__ import annotations

import functools
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from symserve.errors import SymserveError

if TYPE_CHECKING:
    import onnx_ir as ir

    from symserve.arrays import Array
    from symserve.converter.options import Options

PATH = click.Path(path_type=Path)


@dataclass(frozen=True)
class Recipe:
    """The conversion options, as typed."""

    params: Path | None
    shapes: Mapping[str, tuple[int | str | None, ...]]
    dtypes: Mapping[str, str]
    outputs: tuple[str, ...]
    static: bool

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def options(self, **more: Any) -> Options:
        from symserve.converter.options import Options

        return Options(**vars(self), **more)

    def suited_to(self, arrays: Mapping[str, Array], *, typed: bool) -> Recipe:
        """With the shapes of the arrays that the model will get, and perhaps their types."""
        shapes = {name: array.shape for name, array in arrays.items()}
        dtypes = {name: array.dtype.name for name, array in arrays.items() if typed}
        return replace(self, shapes={**shapes, **self.shapes}, dtypes={**dtypes, **self.dtypes})


def _load_plugins(context: click.Context, _option: click.Parameter, files: list[Path]) -> None:
    context.meta["plugins"] = files  # the server passes them on to its converter
    if files:
        from symserve.ops.plugins import load_plugins

        load_plugins(files)


plugin_option = click.option(
    "--plugin",
    type=PATH,
    multiple=True,
    envvar="SYMSERVE_PLUGINS",
    expose_value=False,
    callback=_load_plugins,
    help="A .py file of operators, lowerings or selectors, or a native library of operators.",
)


def conversion_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options, and pass them to the command as one `recipe`."""

    @click.option("--params", type=PATH, help="Weights, if not the newest beside the symbol file.")
    @click.option(
        "--shape",
        "shapes",
        multiple=True,
        metavar="INPUT=N,3,224,224",
        callback=_shapes,
        help="An input's shape. A name is a free axis. Inferred if omitted.",
    )
    @click.option(
        "--dtype",
        "dtypes",
        multiple=True,
        metavar="INPUT=uint8",
        callback=_pairs,
        help="An input's type, if not float32.",
    )
    @click.option(
        "--output",
        "outputs",
        multiple=True,
        metavar="LAYER",
        help="A layer to return, in place of the graph's outputs.",
    )
    @click.option(
        "--static", is_flag=True, help="Keep a leading 1, and do not make it a batch axis."
    )
    @plugin_option
    @functools.wraps(command)
    def gathered(**arguments: Any) -> None:
        recipe = Recipe(*map(arguments.pop, ("params", "shapes", "dtypes", "outputs", "static")))
        command(recipe=recipe, **arguments)

    return gathered


def onnx_file(path: Path, recipe: Recipe) -> Path | None:
    """The ONNX file that the path means, or None if it is a checkpoint."""
    found = [
        p
        for p in (sorted(path.iterdir()) if path.is_dir() else [path])
        if p.suffix.lower() == ".onnx"
    ]
    if not found or (recipe and path.is_dir()):
        return None
    if recipe:
        raise SymserveError(f"{path} is ONNX already, so the options for converting do not apply")
    if len(found) > 1:
        raise SymserveError(f"{path} holds several models; name them, as in {path / '*.onnx'}")
    return found[0]


def converted(path: Path, recipe: Recipe) -> Path:
    """In a file that lasts until the command's context closes. Bytes would stay in memory."""
    from symserve.converter import build

    return stored(build(path, recipe.options()).model, path)


def stored(model: ir.Model, source: Path) -> Path:
    """Takes the weights out of the model, since whoever loads the file has a copy of its own."""
    from symserve.converter.writer import write_model

    context = click.get_current_context()
    scratch = tempfile.TemporaryDirectory(prefix="symserve-", ignore_cleanup_errors=True)
    write_model(model, file := Path(context.with_resource(scratch), "converted.onnx"))
    context.with_resource(standing_for(source, file))
    for weight in model.graph.initializers.values():
        weight.const_value = None
    return file


@contextmanager
def standing_for(source: Path, file: Path) -> Iterator[None]:
    """Errors name the user's model, and not a file that is gone by the time they are read."""
    try:
        yield
    except SymserveError as error:
        error.args = (str(error).replace(str(file), f"{source}: its conversion"),)
        raise


def _pairs(
    _context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for value in values:
        name, _, setting = (part.strip() for part in value.rpartition("="))
        if not (name and setting):
            raise click.BadParameter(f"{value!r} is not of the form {option.metavar}")
        if pairs.setdefault(name, setting) != setting:
            raise click.BadParameter(f"{name!r} is given twice")
    return pairs


def _shapes(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> dict[str, tuple[int | str | None, ...]]:
    def axis(text: str) -> int | str | None:
        if re.fullmatch(r"-?[0-9]{1,18}", text):
            return int(text)
        if re.search(r"[0-9]x[0-9]", text.lower()):
            raise click.BadParameter(f"separate the axes of {text!r} with commas")
        return None if text in ("?", "None") else text

    return {
        name: tuple(
            axis(part.strip()) for part in shape.strip("()[] ").removesuffix(",").split(",")
        )
        for name, shape in _pairs(context, option, values).items()
    }
