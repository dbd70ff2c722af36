"""Convert checkpoints for the server, and keep the results by what they were made of.

The converter is pure Python. In a thread it would hold the interpreter against every request, and
its memory would stay with the server, so it runs as a child process: this module's `main`.
"""

import hashlib
import logging
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import symserve
from symserve.cache import cache_folder
from symserve.config import Config, ModelSettings
from symserve.errors import ConversionError, SymserveError
from symserve.ops.plugins import ENTRY_POINTS, load_plugins
from symserve.runtime.files import Reading

log = logging.getLogger("symserve")

_MODEL, _CHECKSUM, _REFUSAL = "model.onnx", "checksum", "refusal"
_DRAFT_PREFIX = ".draft-"
_DRAFT_SECONDS = 3600


class Conversions:
    def __init__(self, config: Config) -> None:
        self._config, self._cache = config, cache_folder("conversions").absolute()
        self._child: subprocess.Popen[bytes] | None = None
        self._stopped, self._lock = False, threading.Lock()

    def convert(self, reading: Reading, settings: ModelSettings) -> Path:
        source, options = reading.source, settings.conversion_options()
        weights = [options["params"]] if "params" in options else []
        reading.add(*weights)
        given = source.path.parent if source.fills_folder else source.path
        names = [os.path.relpath(file, source.path.parent) for file in (given, *source.files)]
        recipe = self._converter, names, options | {"params": bool(weights)}
        entry = self._cache / _digest([*source.files, *weights, *self._config.plugins], recipe)
        if _is_intact(entry):
            log.debug("%s: converted before, as %s", source.path, entry)
            return entry / _MODEL
        log.info("converting %s", source.path)
        folder = Path(reading.scratch.name)
        self._run_child(given, options, folder)
        reading.check_unchanged()  # or the result would be kept under another content's name
        try:
            if not self._keep(folder, entry):
                return folder / _MODEL
        except OSError as error:
            log.warning("the conversion is not kept in %s: %s", self._cache, error.strerror)
            return folder / _MODEL
        reading.discard()
        return entry / _MODEL

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            if self._child:
                self._child.kill()

    @cached_property
    def _converter(self) -> str:
        """Its code as well as its version, which an install from git does not raise."""
        package = Path(symserve.__file__).parent
        code = [file for part in ("converter", "ops") for file in (package / part).rglob("*.py")]
        installed = sorted(entry_points(group=ENTRY_POINTS), key=lambda point: point.value)
        plugins = [(point.value, point.dist and point.dist.version) for point in installed]
        modules = (sys.modules.get(point.module) for point in installed)
        code += [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
        return _digest(sorted([*package.glob("*.py"), *code]), (symserve.__version__, plugins))

    def _run_child(self, path: Path, options: Mapping[str, Any], folder: Path) -> None:
        with self._lock:
            if self._stopped:
                raise ConversionError("the server is shutting down")
            child = self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],  # -P: no imports from the working folder
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C is for the server, which ends the child itself
            )
        said = child.communicate(pickle.dumps((path, options, self._config.plugins, folder)))[0]
        for line in said.decode(errors="replace").splitlines():
            log.warning("%s: %s", path, line)
        if (folder / _REFUSAL).exists():
            raise ConversionError(os.fsdecode((folder / _REFUSAL).read_bytes()))
        if child.returncode < 0:
            raise ChildProcessError("the converter was killed, perhaps for want of memory")
        if child.returncode:
            raise ConversionError(f"{path}: the converter crashed; see the server's log")

    def _keep(self, folder: Path, entry: Path) -> bool:
        """An entry appears whole or not at all, so servers can share a cache."""
        if (room := self._config.cache_bytes - _size(folder)) < 0:
            return False
        self._cache.mkdir(parents=True, exist_ok=True)
        self._evict(room)
        with tempfile.TemporaryDirectory(prefix=_DRAFT_PREFIX, dir=self._cache) as draft:
            copy = shutil.copytree(folder, Path(draft, entry.name))
            (copy / _CHECKSUM).write_text(_checksum(copy))
            if not _is_intact(entry):  # another server may have been quicker
                shutil.rmtree(entry, ignore_errors=True)
                copy.rename(entry)
        return True

    def _evict(self, room: int) -> None:
        """Keep the most recently used entries that fit."""
        entries = []
        for entry in self._cache.iterdir():
            with suppress(OSError):
                entries.append((entry.stat().st_mtime, _size(entry), entry))
        for used, size, entry in sorted(entries, reverse=True):
            if entry.name.startswith(_DRAFT_PREFIX):
                expired = time.time() - used > _DRAFT_SECONDS
            else:
                expired = (room := room - size) < 0
            if expired:
                shutil.rmtree(entry, ignore_errors=True)


def _is_intact(entry: Path) -> bool:
    with suppress(OSError):
        os.utime(entry)  # first, so that no other server evicts it now
    try:
        return (entry / _CHECKSUM).read_bytes() == _checksum(entry).encode()
    except OSError:
        return False


def _checksum(entry: Path) -> str:
    return _digest(sorted(entry.glob(f"{_MODEL}*")))


def _digest(files: Iterable[Path], facts: object = None) -> str:
    whole = hashlib.sha256(ascii(facts).encode())
    for file in files:
        with file.open("rb") as stream:
            whole.update(hashlib.file_digest(stream, "sha256").digest())
    return whole.hexdigest()


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def main() -> None:
    from symserve.converter import build
    from symserve.converter.options import Options
    from symserve.converter.writer import write_model

    path, options, plugins, folder = pickle.load(sys.stdin.buffer)
    try:
        load_plugins(plugins)
        write_model(build(path, Options(**options)).model, folder / _MODEL)
    except (SymserveError, OSError) as error:
        (folder / _REFUSAL).write_bytes(os.fsencode(str(error)))


if __name__ == "__main__":
    main()
