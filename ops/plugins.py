"""Load users' operators, lowerings and selectors. A model never causes any of this."""

import importlib.util
import sys
from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points
from os import PathLike
from pathlib import Path

from symserve.errors import SymserveError

ENTRY_POINTS = "symserve.plugins"
#: Native onnxruntime libraries of custom operators, which every session is given.
LIBRARIES: list[Path] = []
_loaded: set[Path] = set()


def load_plugins(files: Iterable[str | PathLike[str]] = ()) -> None:
    """Those of installed packages, and then these Python files and native libraries, once each."""
    _load_installed()
    for given in files:
        if (file := Path(given).resolve()) in _loaded:
            continue
        if not file.is_file():
            raise SymserveError(f"the plugin {given} is not a file")
        if file.suffix.lower() == ".py":
            _load_source(file)
        else:
            LIBRARIES.append(file)
        _loaded.add(file)


def _load_source(file: Path) -> None:
    name = f"symserve_plugin_{len(_loaded)}"
    loader = importlib.machinery.SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except Exception as error:
        raise SymserveError(f"the plugin {file}: {type(error).__name__}: {error}") from error


@cache
def _load_installed() -> None:
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise SymserveError(f"the installed plugin {entry.name!r}: {cause}") from error
