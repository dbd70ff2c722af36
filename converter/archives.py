"""A folder or a model archive as a set of readable files. Nothing in it is unpacked or run."""

import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from symserve.converter.params import MAX_UNPACKED_BYTES
from symserve.errors import ConversionError

MAX_MEMBERS = 10_000
SUFFIXES = (".mar", ".model", ".zip", ".tar.gz", ".tgz", ".tar")

_MAX_PADDING = 16 << 20
_READ_ERRORS = (EOFError, OSError, RuntimeError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class File:
    #: Within its folder or archive.
    path: PurePosixPath
    size: int
    opener: Callable[[], IO[bytes]]

    @classmethod
    def on_disk(cls, path: Path) -> "File":
        if not path.is_file():
            raise ConversionError(f"there is no file {path}")
        return cls(PurePosixPath(path.name), path.stat().st_size, lambda: path.open("rb"))

    @contextmanager
    def reading(self, limit: int | None = None) -> Iterator[IO[bytes]]:
        """The file's contents. Whatever goes wrong with them is reported under its name."""
        try:
            if limit is not None and self.size > limit:
                raise ConversionError(f"it is larger than the limit of {limit >> 20} MiB")
            with self.opener() as stream:
                yield stream
        except (ConversionError, *_READ_ERRORS) as error:
            cause = getattr(error, "strerror", None) or error
            raise ConversionError(f"{self.path}: {cause}") from None


Files = Mapping[PurePosixPath, File]


def folder_files(folder: Path, *subfolders: str) -> Files:
    paths = [*folder.iterdir(), *(path for name in subfolders for path in folder.glob(f"{name}/*"))]
    files = (
        replace(File.on_disk(path), path=PurePosixPath(*path.relative_to(folder).parts))
        for path in paths
        if path.is_file()
    )
    return {file.path: file for file in files if not _is_litter(file.path)}


@contextmanager
def archive_files(path: Path) -> Iterator[Files]:
    try:
        if zipfile.is_zipfile(path) and not tarfile.is_tarfile(path):
            with zipfile.ZipFile(path) as zipped:
                yield _bounded(_zip_members(zipped))
        else:
            with tarfile.open(path) as tar:
                yield _bounded(_tar_members(tar))
    except (*_READ_ERRORS, ValueError) as error:
        cause = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise ConversionError(f"not a complete zip or tar archive: {cause.rstrip(':')}") from None


def _zip_members(archive: zipfile.ZipFile) -> Iterator[File]:
    for member in archive.infolist():
        yield File(PurePosixPath(member.filename), member.file_size, partial(archive.open, member))


def _tar_members(archive: tarfile.TarFile) -> Iterator[File]:
    def open_member(member: tarfile.TarInfo) -> IO[bytes]:
        if not member.isfile() or (stream := archive.extractfile(member)) is None:
            raise ConversionError("it is a link or a device, and not a file")
        return stream

    for member in archive:
        yield File(PurePosixPath(member.name), member.size, partial(open_member, member))
    # Reaching the end is what makes gzip compare its checksum.
    if len(archive.fileobj.read(_MAX_PADDING)) == _MAX_PADDING:
        raise tarfile.ReadError("data follows its end")


def _bounded(members: Iterator[File]) -> Files:
    files, size = {}, 0
    for count, file in enumerate(members, 1):
        size += file.size
        if count > MAX_MEMBERS or size > MAX_UNPACKED_BYTES:
            raise ConversionError(
                f"it is past the limit of {MAX_MEMBERS} files or {MAX_UNPACKED_BYTES >> 30} GiB"
            )
        if not _is_litter(file.path):
            files[file.path] = file
    return files


def _is_litter(path: PurePosixPath) -> bool:
    """macOS and Jupyter leave hidden namesakes of the files that they touch."""
    return path.name.startswith("._") or bool({"__MACOSX", ".ipynb_checkpoints"} & set(path.parts))
