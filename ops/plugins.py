"""Load users' operators, lowerings and selectors. A model never causes any of this."""

import sys
import traceback
from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points
from os import PathLike
from pathlib import Path
from types import ModuleType

from symserve.errors import SymserveError
from symserve.ops.abi import describe

ENTRY_POINTS = "symserve.plugins"
HOW_TO_LOAD = (
    "load the plugin that defines it with --plugin FILE, or `plugins` in the configuration"
)
#: Native onnxruntime libraries of custom operators, which every session is given, each with the
#: options that keep it loaded.
LIBRARIES: dict[Path, object] = {}
_loaded: set[Path] = set()


def load_plugins(files: Iterable[str | PathLike[str]] = ()) -> None:
    """Those of installed packages, and then these Python files and native libraries, once each."""
    _load_installed()
    for given in files:
        if (key := (file := Path(given).absolute()).resolve()) in _loaded:
            continue
        if not file.is_file():
            raise SymserveError(f"the plugin {given} is not a file")
        if file.suffix.lower() == ".py":
            _load_source(file)
        else:
            _load_library(file)
        _loaded.add(key)


def _load_source(file: Path) -> None:
    name = f"symserve_plugin_{len(_loaded)}"
    sys.modules[name] = module = ModuleType(name)
    module.__file__ = str(file)
    try:  # not imported: Python's cache of bytecode misses an edit within the same second
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(file)]
        place = f"{file}{lines[-1] if lines else ''}"
        raise SymserveError(f"the plugin {place}: {describe(error)}") from error


def _load_library(file: Path) -> None:
    from symserve.ops.engine import ENGINE_ERRORS, engine_message, session_options

    try:
        (options := session_options(1)).register_custom_ops_library(str(file))
    except ENGINE_ERRORS as error:
        raise SymserveError(
            f"the plugin {file} is neither a .py file nor a library of onnxruntime's custom "
            f"operators: {engine_message(error)}"
        ) from None
    LIBRARIES[file] = options


@cache
def _load_installed() -> None:
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:
            cause = describe(error)
            raise SymserveError(f"the installed plugin {entry.name!r}: {cause}") from error
