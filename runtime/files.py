"""Read a model's files while others may be writing them, and read nothing else."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from symserve.cache import cache_folder
from symserve.errors import ModelError
from symserve.outline import read_outline
from symserve.runtime.downloads import is_being_filled
from symserve.runtime.sources import Source, as_text

#: By file, what differs once it has been written to or replaced. None if it cannot be opened.
Stamps = dict[Path, tuple[int, int, int] | None]

_ABSOLUTE_PATH = re.compile(r"""(?<![\w.])(?:[A-Za-z]:)?[/\\][^\s"'`,;:()\[\]]+""")


def stamps_of(files: Iterable[Path]) -> Stamps:
    stamps: Stamps = dict.fromkeys(files)
    for file in stamps:
        # NFS answers a plain stat from its cache for up to a minute, but checks on every open.
        # Inode numbers are left out: those of mounted buckets change by themselves.
        with suppress(OSError):
            descriptor = os.open(file, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
            try:
                facts = os.fstat(descriptor)
            finally:
                os.close(descriptor)
            stamps[file] = facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns
    return stamps


class Reading:
    """One attempt to load a source: the files that it rests on, as they were before it began."""

    def __init__(self, source: Source, seen: Stamps) -> None:
        self.source = source
        self.stamps = {file: seen[file] for file in source.files if file in seen}

    def add(self, *files: Path) -> None:
        """Call it before they are read."""
        self.stamps = stamps_of(files) | self.stamps
        for file in filter(is_being_filled, files):
            raise BlockingIOError(f"{file} is still being written")

    def check_unchanged(self) -> None:
        if stamps_of(self.stamps) != self.stamps:
            raise ModelError("its files changed while they were being read")

    def check_inside(self, file: Path) -> None:
        """A model may be a link, but it cannot lead on to files elsewhere."""
        root, path = self.source.root, self.source.path
        homes = root.resolve(), path.parent.resolve(), path.resolve().parent
        if not any(map(Path(os.path.realpath(file)).is_relative_to, homes)):
            raise ModelError(f"{file} is a link to a file outside the repository")

    @cached_property
    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        """A private folder, to be removed with the model."""
        with suppress(OSError):
            return tempfile.TemporaryDirectory(prefix="symserve-", ignore_cleanup_errors=True)
        cache_folder("scratch").mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=cache_folder("scratch"), ignore_cleanup_errors=True)

    def discard(self) -> None:
        if scratch := vars(self).pop("scratch", None):
            scratch.cleanup()

    def onnx_file(self) -> Path:
        """onnxruntime maps external data into memory, where a later write would reach the served
        weights. So such a model is loaded from a copy, which holds only what has been checked."""
        path = self.source.path
        if not _locations(path):
            return path
        copy = Path(self.scratch.name, path.name)
        shutil.copyfile(path, copy)
        for location in _locations(copy):
            self.add(data := path.parent / location)
            self.check_inside(data)
            if not data.is_file():
                raise ModelError(f"its external data {str(location)!r:.200} is missing")
            (copy.parent / location).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(data, copy.parent / location)
        return copy

    def without_paths(self, message: str) -> str:
        """For clients: files go by their names in the repository, or by their last part."""
        root = self.source.root
        others = {file.parent for file in self.stamps if not file.is_relative_to(root)}
        others |= {Path(tempfile.tempdir or root), cache_folder("")}
        for folder in sorted({root, *others}, key=str, reverse=True):  # each before its parents
            if folder.name:
                message = re.sub(rf"(?<![\w.]){re.escape(f'{folder}{os.sep}')}", "", message)
        message = message.replace(str(root), root.name) if root.name else message

        def shortened(found: re.Match[str]) -> str:
            path = Path(found[0])  # or the name of a node, such as /layer1/Conv
            return path.name if os.path.exists(Path(*path.parts[:2])) else found[0]  # noqa: PTH110

        return as_text(_ABSOLUTE_PATH.sub(shortened, message))


def _locations(path: Path) -> set[PurePosixPath]:
    locations = set(map(PurePosixPath, _stated_locations(read_outline(path))))
    for location in locations:
        hidden = any(part.startswith(".") for part in location.parts)
        if hidden or location.is_absolute() or re.search(r"[\\:*\0]", str(location)):
            raise ModelError("its external data must be in ordinary files beside it, or below")
    return locations


def _stated_locations(message: Any) -> Iterator[str]:
    """Of every tensor, be it in a subgraph, an attribute, a function or a sparse tensor."""
    if message.DESCRIPTOR.name == "TensorProto":
        if message.data_location == message.EXTERNAL:
            stated = (entry.value for entry in message.external_data if entry.key == "location")
            yield from map(os.fsdecode, stated)
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _stated_locations(inner)
