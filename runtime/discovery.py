"""Which models the served paths hold, and of which files each is made."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from symserve.config import Config
from symserve.errors import ModelError

#: The version of a model that has no numbered folders.
ONLY_VERSION = "1"

_ARCHIVE = r"\.(?:mar|model|zip|tar\.gz|tgz|tar)"
_SYMBOL = r"[-_.]?symbol\.json"
_PARAMS = r"(?:-\d+)?\.params"
_MODEL_FILE = re.compile(rf"(.*?)(?:\.onnx|{_ARCHIVE}|{_SYMBOL})", re.I)
_ARCHIVE_NAME = re.compile(f"{_ARCHIVE}$", re.I)
_CHECKPOINT_PART = re.compile(f"({_SYMBOL}|{_PARAMS})$", re.I)
_MANIFEST = re.compile(r"manifest\.json", re.I)
_SUFFIX = re.compile(rf"(\.onnx|{_ARCHIVE}|{_SYMBOL}|{_PARAMS}|\.json)$", re.I)
#: What the converter may read besides the symbol and the weights.
_COMPANION = re.compile(r"(signature|manifest|.*-shapes)\.json|synset\.txt|.*\.py", re.I)
_LITTER = ("lost+found", "__MACOSX", "__pycache__")


class Source(NamedTuple):
    """One version of one model, on disk."""

    #: An ONNX file, or what the converter is given.
    path: Path
    #: Every file that may bear on the model, but for an ONNX file's external data.
    files: tuple[Path, ...]
    #: The served folder that holds it.
    root: Path
    #: Why it cannot be loaded, if that shows without reading it.
    fault: str | None = None

    @property
    def is_onnx(self) -> bool:
        return _is_onnx(self.path)


Versions = dict[str, Source]


def model_name(path: Path) -> str:
    """`mlp` for mlp.onnx, mlp-symbol.json, mlp.mar, or a folder of that name."""
    name = path.absolute().name if path.name != ".." else path.resolve().name
    return name if path.is_dir() else _SUFFIX.sub("", name) or name


class Finder:
    """Scans again and again. A model keeps its name while others come and go beside it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._found: dict[Path, dict[str, Versions]] = {p.absolute(): {} for p in config.paths}
        #: By folder that began as a single model, the name that each file in it is served under.
        self._names: dict[Path, dict[str, str]] = {}
        #: A folder's only model also answers to its file's name.
        self.aliases: dict[str, str] = {}
        #: The served paths that cannot be read. What was last found in them stands.
        self.unreadable: dict[Path, str] = {}
        self._first = True

    def scan(self) -> dict[str, Versions]:
        unreadable = {}
        for root in self._found:
            try:
                self._found[root] = self._scan(root)
            except OSError as error:
                unreadable[root] = error.strerror or str(error)
        self._first, self.unreadable = False, unreadable
        self.aliases = {own: n for names in self._names.values() for own, n in names.items()}
        return _joined(item for models in self._found.values() for item in models.items())

    def check_readable(self) -> None:
        for path, cause in self.unreadable.items():
            raise ModelError(f"{path}: {cause}")

    def _scan(self, root: Path) -> dict[str, Versions]:
        name = model_name(root)
        if not root.is_dir():
            return {name: {ONLY_VERSION: _named_source(root)}}
        files, folders = _listing(root)
        flat = {
            own: {ONLY_VERSION: self._choose(rivals, files, root, own, name)}
            for own, rivals in _model_files(files).items()
        }
        nested = {f.name: found for f in folders if (found := self._versions(f, f.name, root))}
        if (
            not flat
            and all(map(_is_number, nested))
            and (found := self._numbered(root, name, root))
        ):
            return {name: found}
        alone = len(flat) == 1 and not nested
        if flat and (root in self._names or (alone and self._first)):
            known = self._names.get(root, {})
            self._names[root] = {own: known.get(own, name if alone else own) for own in flat}
            return _joined([*((self._names[root][o], v) for o, v in flat.items()), *nested.items()])
        return _joined([*flat.items(), *nested.items()])

    def _versions(self, folder: Path, name: str, root: Path) -> Versions:
        try:
            if numbered := self._numbered(folder, name, root):
                return numbered
            return {ONLY_VERSION: only} if (only := self._only(folder, name, root)) else {}
        except (FileNotFoundError, PermissionError):
            return {}

    def _numbered(self, folder: Path, name: str, root: Path) -> Versions:
        numbered = (f for f in _listing(folder)[1] if _is_number(f.name))
        return {str(int(f.name)): only for f in numbered if (only := self._only(f, name, root))}

    def _only(self, folder: Path, name: str, root: Path) -> Source | None:
        files = _listing(folder)[0]
        found = _model_files(files)
        rivals = found.get("model") or [file for group in found.values() for file in group]
        return self._choose(rivals, files, root, name) if rivals else None

    def _choose(self, rivals: list[Path], files: list[Path], root: Path, *names: str) -> Source:
        """An ONNX file counts as made from the checkpoint beside it, unless told how to convert."""
        wants_onnx = not self._config.settings_for(*names).conversion_options()
        best = [file for file in rivals if _is_onnx(file) == wants_onnx] or rivals
        if len(best) == 1:
            return _source(best[0], files, root)
        if any(_MANIFEST.fullmatch(file.name) for file in _companions(best[0].parent, files)):
            return _source(best[0].parent, files, root)  # which says which of them to serve
        return _ambiguous([_source(file, files, root) for file in best])


def _listing(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files and the folders. Kubernetes' `..data`, and drafts such as rsync's, are hidden."""
    with os.scandir(folder) as entries:
        shown = [e for e in entries if not e.name.startswith(".") and e.name not in _LITTER]
    paths = sorted(Path(entry.path) for entry in shown)
    return [path for path in paths if path.is_file()], [path for path in paths if path.is_dir()]


def _model_files(files: Iterable[Path]) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for file in files:
        if named := _MODEL_FILE.fullmatch(file.name):
            found[named[1] or file.name].append(file)
    return found


def _named_source(path: Path) -> Source:
    """A path that was given by itself: a model's file, or a checkpoint's prefix."""
    if _is_onnx(path) or _ARCHIVE_NAME.search(path.name):
        path.stat()
        return _source(path, [], path.parent)
    files = _listing(path.parent)[0]
    if not any(re.fullmatch(re.escape(path.name) + _SYMBOL, file.name, re.I) for file in files):
        path.stat()
    return _source(path, files, path.parent)


def _source(path: Path, beside: Sequence[Path], root: Path) -> Source:
    if _is_onnx(path) or _ARCHIVE_NAME.search(path.name):
        return Source(path, (path,), root)
    parts = [file for file in beside if _CHECKPOINT_PART.search(file.name)]
    own = [file for file in parts if model_name(file).lower() == model_name(path).lower()]
    companions = _companions(path if path.is_dir() else path.parent, beside)
    has_weights = any(file.suffix.lower() == ".params" for file in own)
    if not has_weights or any(_MANIFEST.fullmatch(file.name) for file in companions):
        own = parts  # the weights may go by any name
    elif companions:  # which apply only to a checkpoint that is alone in its folder
        own += [file for file in parts if file.suffix.lower() == ".json"]
    return Source(path, tuple(sorted({*filter(Path.is_file, [path]), *own, *companions})), root)


def _companions(folder: Path, files: Sequence[Path]) -> list[Path]:
    below = filter(Path.is_file, (folder / "MAR-INF/MANIFEST.json", folder / "code/inference.py"))
    return [*(file for file in files if _COMPANION.fullmatch(file.name)), *below]


def _joined(found: Iterable[tuple[str, Versions]]) -> dict[str, Versions]:
    models: dict[str, Versions] = {}
    for name, versions in found:
        if (other := models.setdefault(name, versions)) != versions:
            rivals = [next(iter(each.values())) for each in (other, versions)]
            models[name] = dict.fromkeys({*other, *versions}, _ambiguous(rivals))
    return models


def _ambiguous(rivals: Sequence[Source]) -> Source:
    listed = " and ".join(str(source.path) for source in rivals)
    return rivals[0]._replace(fault=f"{listed} would be served under the same name")


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _is_number(name: str) -> bool:
    return name.isascii() and name.isdigit()
