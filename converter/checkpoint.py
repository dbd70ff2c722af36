"""Find and read a model's files, in whichever form the user has them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TypeVar

import msgspec

from symserve.arrays import Array
from symserve.converter import archives
from symserve.converter.archives import File, Files
from symserve.converter.handlers import is_stock_vision_handler
from symserve.converter.inputs import ShapeSpec
from symserve.converter.params import read_params
from symserve.converter.symbol import Symbol, parse_symbol
from symserve.errors import ConversionError
from symserve.labels import split_labels
from symserve.preprocessing import Preprocessing

MAX_TEXT_BYTES = 256 << 20
_SAGEMAKER_CLASSIFIER = "image-classification-symbol.json"

T = TypeVar("T")
_SYMBOL = re.compile(r"(.*?)[-_.]?symbol\.json", re.IGNORECASE)
_PARAMS = re.compile(r"(.*?)(?:-(\d{1,9}))?\.params", re.IGNORECASE)


@dataclass
class Checkpoint:
    symbol: Symbol
    weights: Mapping[str, Array] = field(default_factory=dict)
    params_name: str | None = None
    #: Input shapes and class names, from the files that came with the model.
    shapes: Mapping[str, ShapeSpec] = field(default_factory=dict)
    labels: tuple[str, ...] = ()
    #: Only where it is known for certain what the model's former server did to an image.
    preprocessing: Preprocessing | None = None
    own_handler: str | None = None


def read_checkpoint(path: Path, params: Path | None = None) -> Checkpoint:
    """Read a symbol file, a params file, a checkpoint prefix, a folder or an archive."""
    weights = None if params is None else File.on_disk(params)
    if path.is_dir():
        files = archives.folder_files(path, "MAR-INF", "mxnet_utils", "code")  # as unpacked
        return _read(files, None, weights)
    if path.is_file() and path.name.lower().endswith(archives.SUFFIXES):
        with archives.archive_files(path) as files:
            return _read(files, None, weights)
    files = archives.folder_files(path.parent) if path.parent.is_dir() else {}
    if path.is_file() and not _PARAMS.fullmatch(path.name):
        return _read(files, File.on_disk(path), weights)
    prefix = path.name
    if path.is_file() and (named := _PARAMS.fullmatch(path.name)):
        prefix, weights = named[1], weights or File.on_disk(path)
    for file in files.values():
        if (named := _SYMBOL.fullmatch(file.path.name)) and named[1] == prefix:
            return _read(files, file, weights)
    cause = "no" if path.is_file() else "no such file or folder, and no"
    raise ConversionError(f"there is {cause} {prefix}-symbol.json")


def _only_symbol(files: Files, declared: str | None) -> File:
    found = [file for file in files.values() if _SYMBOL.fullmatch(file.path.name)]
    found = [file for file in found if file.path.name == declared] or found
    if not found:
        raise ConversionError("it holds no *-symbol.json")
    if len(found) > 1:
        names = ", ".join(sorted(str(file.path) for file in found))
        raise ConversionError(f"it holds several models ({names}); name one symbol file")
    return found[0]


def _read(files: Files, symbol: File | None, params: File | None) -> Checkpoint:
    manifest = _manifest(files)
    symbol = symbol or _only_symbol(files, manifest.symbol)
    with symbol.reading(MAX_TEXT_BYTES) as stream:
        checkpoint = Checkpoint(parse_symbol(stream.read()))
    folder = symbol.path.parent
    beside = {path.name: file for path, file in files.items() if path.parent == folder}
    if params := params or _params_of(symbol, beside, manifest.params):
        with params.reading() as stream:
            checkpoint.weights = read_params(stream, params.size)
        checkpoint.params_name = str(params.path)
    # A signature or a list of classes among several models could be any one's.
    rivals = any(_SYMBOL.fullmatch(name) and name != symbol.path.name for name in beside)
    if not rivals or manifest.symbol == symbol.path.name:
        folded = {name.lower(): file for name, file in beside.items()}
        checkpoint.shapes, checkpoint.labels = _stated_shapes(folded), _labels(folded)
        _recognise_server(checkpoint, files, symbol, manifest.handler)
    elif stated := beside.get(f"{_prefix(symbol)}-shapes.json"):
        checkpoint.shapes = _stated_shapes({stated.path.name: stated})
    return checkpoint


def _prefix(symbol: File) -> str:
    named = _SYMBOL.fullmatch(symbol.path.name)
    return named[1] if named else symbol.path.stem


def _params_of(symbol: File, beside: Mapping[str, File], declared: str | None) -> File | None:
    """The weights that a manifest names, or else the newest epoch of the symbol's prefix."""
    found = [named for name in beside if (named := _PARAMS.fullmatch(name))]
    own = [named for named in found if named[1].lower() == _prefix(symbol).lower()]
    if declared and declared in beside:
        return beside[declared]
    if own:
        return beside[max(own, key=lambda named: int(named[2] or -1))[0]]
    alone = len(found) == 1 and sum(bool(_SYMBOL.fullmatch(name)) for name in beside) <= 1
    return beside[found[0][0]] if alone else None


# Multi Model Server's and SageMaker's descriptions of a model.


class _ManifestModel(msgspec.Struct):
    name: str | None = msgspec.field(name="modelName", default=None)
    symbol: str | None = msgspec.field(name="Symbol", default=None)
    parameters: str | None = msgspec.field(name="Parameters", default=None)
    handler: str | None = None
    service: str | None = msgspec.field(name="Service", default=None)


class _Manifest(msgspec.Struct):
    mar: _ManifestModel = msgspec.field(name="model", default_factory=_ManifestModel)
    legacy: _ManifestModel = msgspec.field(name="Model", default_factory=_ManifestModel)

    @property
    def symbol(self) -> str | None:
        return self.legacy.symbol or (self.mar.name and f"{self.mar.name}-symbol.json")

    @property
    def params(self) -> str | None:
        """The weights that Multi Model Server itself would have served."""
        name = self.legacy.parameters or (self.mar.name and f"{self.mar.name}-0000.params")
        return name and PurePosixPath(name).name

    @property
    def handler(self) -> str | None:
        return self.mar.handler or self.legacy.service


class _SignatureInput(msgspec.Struct):
    data_name: str
    data_shape: list[int]


class _Signature(msgspec.Struct):
    inputs: list[_SignatureInput]


class _StatedShape(msgspec.Struct):
    name: str
    shape: list[int]


def _manifest(files: Files) -> _Manifest:
    found = [file for file in files.values() if file.path.name == "MANIFEST.json"]
    return _decode(found[0], _Manifest) if found else _Manifest()


def _recognise_server(
    checkpoint: Checkpoint, files: Files, symbol: File, handler: str | None
) -> None:
    root = symbol.path.parent
    # Both servers stretch RGB from 0 to 255 to the stated size, and do nothing more.
    if handler and is_stock_vision_handler(files, root, handler):
        checkpoint.preprocessing = Preprocessing(interpolation="bicubic")
    elif handler or root / "code/inference.py" in files:
        checkpoint.own_handler = handler or "code/inference.py"
    elif symbol.path.name == _SAGEMAKER_CLASSIFIER and root / "model-shapes.json" in files:
        checkpoint.preprocessing = Preprocessing(interpolation="pillow-bicubic")


def _stated_shapes(beside: Mapping[str, File]) -> dict[str, ShapeSpec]:
    stated: dict[str, list[int]] = {}
    for name, file in beside.items():
        if name == "signature.json":
            stated |= {i.data_name: i.data_shape for i in _decode(file, _Signature).inputs}
        elif name.endswith("-shapes.json"):
            stated |= {i.name: i.shape for i in _decode(file, list[_StatedShape])}
    return {name: [size or None for size in shape] for name, shape in stated.items()}


def _labels(beside: Mapping[str, File]) -> tuple[str, ...]:
    return split_labels(_text(beside["synset.txt"])) if "synset.txt" in beside else ()


def _text(file: File) -> str:
    with file.reading(MAX_TEXT_BYTES) as stream:
        try:
            return stream.read().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ConversionError("it is not UTF-8 text") from None


def _decode(file: File, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(_text(file), type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ConversionError(f"{file.path}: {error}") from None
