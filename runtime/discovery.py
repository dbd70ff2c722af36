"""Which models the served paths hold, and under which names."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from time import thread_time

from symserve.config import Config
from symserve.errors import ModelError
from symserve.runtime.sources import Folder, Source, ambiguous, as_text, model_name, named_source

__all__ = ["Finder", "Versions", "model_name"]

#: The version of a model that has no numbered folders.
ONLY_VERSION = "1"

Versions = dict[str, Source]


class Finder:
    """Scans again and again. A model keeps its name while others come and go beside it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._found: dict[Path, dict[str, Versions]] = {p.absolute(): {} for p in config.paths}
        #: By folder that began as a single model, the name that each file in it is served under.
        self._names: dict[Path, dict[str, str]] = {}
        #: A folder's only model also answers to its file's name, if that can mean no other.
        self.aliases: dict[str, str] = {}
        #: The served paths that cannot be read, and why. What was last found in them stands.
        self.unreadable: dict[Path, str] = {}
        #: The processor time that the last scan took.
        self.scan_seconds = 0.0
        self._first = True

    def scan(self) -> dict[str, Versions]:
        unreadable, before = {}, thread_time()
        for root in self._found:
            try:
                self._found[root] = self._scan(root)
            except OSError as error:
                unreadable[root] = error.strerror or str(error)
        self._first, self.unreadable = False, unreadable
        self.scan_seconds = thread_time() - before
        found = _joined(item for models in self._found.values() for item in models.items())
        pairs = [pair for names in self._names.values() for pair in names.items()]
        uses = Counter([*found, *(own for own, _ in pairs)])
        self.aliases = {own: as_text(served) for own, served in pairs if uses[own] == 1}
        return found

    def check_readable(self) -> None:
        for path, cause in self.unreadable.items():
            raise ModelError(f"{path}: {cause}")

    def _scan(self, root: Path) -> dict[str, Versions]:
        name = model_name(root)
        if not root.is_dir():
            return {name: {ONLY_VERSION: named_source(root)}}
        folder = Folder(root, root)
        nested = {
            inner.path.name: versions
            for inner in folder.subfolders()
            if (versions := self._numbered(inner) or self._plain(inner))
        }
        numbered = not folder.models and all(map(_is_number, nested))
        if numbered and (versions := self._numbered(folder, name)):
            return {name: versions}
        names = {own: own for own in folder.models}
        alone = len(names) == 1 and not nested
        if names and (root in self._names or (alone and self._first)):
            known = self._names.get(root, {})
            names = self._names[root] = {
                own: known.get(own, name if alone else own) for own in names
            }
        flat = [
            (served, {ONLY_VERSION: folder.source(own, converting=self._converts(served, own))})
            for own, served in names.items()
        ]
        return _joined([*flat, *nested.items()])

    def _numbered(self, folder: Folder, name: str | None = None) -> Versions:
        converting = self._converts(name or folder.path.name)
        return {
            str(int(inner.path.name)): inner.source(converting=converting)
            for inner in folder.subfolders(_is_number)
            if inner.models
        }

    def _plain(self, folder: Folder) -> Versions:
        converting = self._converts(folder.path.name)
        return {ONLY_VERSION: folder.source(converting=converting)} if folder.models else {}

    def _converts(self, *names: str) -> bool:
        return bool(self._config.settings_for(*names).conversion_options())


def _joined(found: Iterable[tuple[str, Versions]]) -> dict[str, Versions]:
    models: dict[str, Versions] = {}
    for given, versions in found:
        name = as_text(given)
        if (other := models.setdefault(name, versions)) != versions:
            rivals = [next(iter(each.values())) for each in (other, versions)]
            models[name] = dict.fromkeys([*other, *versions], ambiguous(rivals))
    return models


def _is_number(name: str) -> bool:
    return name.isascii() and name.isdigit()
