"""Tell from the names in a folder which files make up a model."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_ARCHIVE = r"\.(?:mar|model|zip|tar\.gz|tgz|tar)"
_SYMBOL = r"[-_.]?symbol\.json"
_PARAMS = r"(?:-\d+)?\.params"
_SUFFIX = re.compile(rf"(\.onnx|{_ARCHIVE}|{_SYMBOL}|{_PARAMS}|\.json)$", re.IGNORECASE)
_TELLING = re.compile(rf"(\.(onnx|json|params|py|txt)|{_ARCHIVE})$", re.IGNORECASE)
#: What the converter may read besides the symbol and the weights.
_COMPANION = r"^(signature\.json|synset\.txt)|-shapes\.json"
_HANDLER_FOLDERS = ("MAR-INF", "mxnet_utils", "code")
_SAGEMAKER_HANDLER = "code/inference.py"
_LITTER = ("lost+found", "__MACOSX", "__pycache__")


class Source(NamedTuple):
    """One version of one model, on disk."""

    #: The ONNX file, the archive, or the checkpoint's symbol file or prefix.
    path: Path
    #: Every file that may bear on the model, but for an ONNX file's external data.
    files: tuple[Path, ...]
    #: The served folder that holds it.
    root: Path
    #: Whether the converter is to read its folder as one checkpoint.
    fills_folder: bool = False
    #: Why it cannot be loaded, if that shows without reading it.
    fault: str | None = None

    @property
    def is_onnx(self) -> bool:
        return _ends(self.path, r"\.onnx")


class Folder:
    """As it was when this was made."""

    def __init__(self, path: Path, root: Path) -> None:
        self.path, self._root = path, root
        # Kubernetes' `..data`, and the drafts of rsync and of editors, are hidden.
        with os.scandir(path) as entries:
            shown = [e for e in entries if not e.name.startswith(".") and e.name not in _LITTER]
        shown.sort(key=lambda entry: entry.name)
        telling = (entry for entry in shown if _TELLING.search(entry.name))
        self._files = [path / entry.name for entry in telling if _is(entry.is_file)]
        self._folders = [path / entry.name for entry in shown if _is(entry.is_dir)]
        self._symbols, self._weights = self._ending(_SYMBOL), self._ending(_PARAMS)
        self._companions = self._ending(_COMPANION)
        self._has_manifest = (
            path / "MAR-INF" in self._folders or path / "MANIFEST.json" in self._files
        )
        #: By name, the files that are each a model. A manifest picks among several symbols.
        self.models: dict[str, list[Path]] = defaultdict(list)
        symbols = self._symbols[:1] if self._has_manifest else self._symbols
        for file in sorted([*self._ending(rf"\.onnx|{_ARCHIVE}"), *symbols]):
            self.models[_stem(file)].append(file)

    def subfolders(self, wanted: Callable[[str], bool] = bool) -> Iterator["Folder"]:
        for path in self._folders:
            if wanted(path.name):
                with suppress(FileNotFoundError, PermissionError):
                    yield Folder(path, self._root)

    def source(self, name: str = "model", *, converting: bool) -> Source:
        """Of that name, or else the only one.

        An ONNX file counts as made from the checkpoint beside it, unless `converting`.
        """
        rivals = self.models.get(name) or [file for each in self.models.values() for file in each]
        sources = [self.source_at(file) for file in rivals]
        best = [source for source in sources if source.is_onnx != converting] or sources
        if len(best) > 1:
            return ambiguous(best)
        alone = self._has_manifest or len(self._symbols) == 1
        return best[0]._replace(fills_folder=alone and best[0].path in self._symbols)

    def source_at(self, path: Path) -> Source:
        if _ends(path, rf"\.onnx|{_ARCHIVE}"):
            return Source(path, (path,), self._root)
        files = {path} if path.is_file() else set()
        stem = _stem(path).lower()
        symbols, weights = (
            [file for file in kind if _stem(file).lower() == stem]
            for kind in (self._symbols, self._weights)
        )
        # The companions count only for a checkpoint that has no other beside it.
        files.update(self._symbols if self._companions else symbols, self._companions)
        files.update(weights or self._weights)
        files.update(filter(Path.is_file, [self.path / _SAGEMAKER_HANDLER]))
        if self._has_manifest:
            below = (file for name in _HANDLER_FOLDERS for file in self.path.glob(f"{name}/*"))
            files.update(self._ending(r"\.(py|json|params)"), filter(Path.is_file, below))
        return Source(path, tuple(sorted(files)), self._root)

    def _ending(self, pattern: str) -> list[Path]:
        return [file for file in self._files if _ends(file, pattern)]


def model_name(path: Path) -> str:
    """`mlp` for mlp.onnx, mlp-symbol.json, mlp.mar, or a folder of that name."""
    if path.is_dir():
        return (path.resolve() if path.name == ".." else path.absolute()).name or "model"
    return _stem(path)


def named_source(path: Path) -> Source:
    """Of a path that was given by itself: a model's file, or a checkpoint's prefix."""
    if _ends(path, rf"\.onnx|{_ARCHIVE}"):
        path.stat()
        return Source(path, (path,), path.parent)
    folder = Folder(path.parent, path.parent)
    if not any(_ends(file, _SYMBOL) for file in folder.models.get(path.name, ())):
        path.stat()
    return folder.source_at(path)


def ambiguous(rivals: Sequence[Source]) -> Source:
    listed = " and ".join(str(source.path) for source in rivals)
    return rivals[0]._replace(fault=f"{listed} would be served under the same name")


def as_text(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8, which JSON and metrics cannot."""
    return name.encode(errors="replace").decode()


def _stem(file: Path) -> str:
    return _SUFFIX.sub("", file.name) or file.name


def _ends(path: Path, pattern: str) -> bool:
    return re.search(f"(?:{pattern})$", path.name, re.IGNORECASE) is not None


def _is(test: Callable[[], bool]) -> bool:
    """A link that loops, or leads where we may not look, is neither a file nor a folder."""
    try:
        return test()
    except OSError:
        return False
