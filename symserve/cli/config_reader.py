"""Make a `Config` of a YAML file, then the environment, then flags: the later one wins."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec

from symserve.config import Config, FileName, Inherited, ModelSettings
from symserve.errors import SymserveError

MAX_FILE_BYTES = 1 << 20

T = TypeVar("T")
Tree = dict[str, Any]
_PREFIX = "SYMSERVE_"
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


def read_config(
    file: Path | None = None,
    flags: Mapping[str, Any] | None = None,
    environment: Mapping[str, str] = os.environ,
) -> Config:
    """`flags` is shaped like the file."""
    stated = _from_file(file) if file else {}
    overrides = _merged(_from_environment(environment), _fit(flags, Config, "", Path()))
    tree = _merged(stated, overrides)
    if key_file := tree.get("api_keys_file"):
        tree["api_keys"] = (*tree.get("api_keys", ()), *_read_keys(key_file))
    if not all(re.fullmatch("[!-~]+", key) for key in tree.get("api_keys", ())):
        raise SymserveError("an API key must be printable ASCII, without spaces, and not empty")
    models = tree.pop("models", {})
    config = _built(tree, Config, "")
    for name, own in models.items():
        settings = _merged(_merged(_inherited(stated), own), _inherited(overrides))
        config.models[name] = _built(settings, ModelSettings, f"models.{name}")
    return config


def closest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    folded = {other.lower(): other for other in known}
    matches = difflib.get_close_matches(name.lower(), folded, 1, cutoff)
    return folded[matches[0]] if matches else None


def _from_file(file: Path) -> Tree:
    # YAML 1.2, in which a label "no" stays a word, and a repeated key is an error.
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        return dict(_fit(YAML(typ="safe", pure=True).load(_read(file)), Config, "", file.parent))
    except (SymserveError, YAMLError, RecursionError, TypeError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise SymserveError(f"{file}{f', line {mark.line + 1}' if mark else ''}: {cause}") from None


def _from_environment(environment: Mapping[str, str]) -> Tree:
    keys = {_PREFIX + "_".join(key).upper(): key for key in _keys(Config)}
    given = {name: text for name, text in environment.items() if name.startswith(_PREFIX)}
    if port := environment.get("SAGEMAKER_BIND_TO_PORT"):
        given[f"{_PREFIX}PORT"] = port  # where SageMaker will call, whatever the image says
    tree: Tree = {}
    for name, text in given.items():
        if text.startswith("tcp://"):  # Kubernetes' link to a Service that is called symserve
            continue
        if name not in keys:
            # The prefix has other uses, so only a near miss counts as a mistake.
            if meant := closest(name, keys, cutoff=0.9):
                raise SymserveError(f"unknown variable {name}; did you mean {meant}?")
            continue
        value: Any = text.strip()
        if keys[name] == ("api_keys",):
            value = re.split(r"[,\s]+", value.strip(","))
        elif not value and keys[name] != ("api_keys_file",):  # a lost secret must not open it
            continue
        elif keys[name] in (("paths",), ("plugins",)):
            value = list(filter(None, value.split(os.pathsep)))
        for key in reversed(keys[name]):
            value = {key: value}
        try:
            tree = _merged(tree, _fit(value, Config, "", Path()))
        except SymserveError as error:
            raise SymserveError(f"{name}: {error}") from None
    return tree


def _fit(value: Any, hint: Any, where: str, folder: Path) -> Any:
    """A checked value. Sections stay dictionaries, so that they can be laid over one another."""
    kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    first = kinds[0]
    if value is None and type(None) in kinds:
        return None
    if _is_section(first) or get_origin(first) is dict:
        return _fit_mapping({} if value is None else value, first, where, folder)
    if isinstance(value, str | Path) and value and (Path in kinds or FileName in kinds):
        path = (folder / os.path.expanduser(value)).absolute()  # noqa: PTH111 (it never raises)
        return path if Path in kinds else str(path)
    if Path in kinds:
        raise SymserveError(f"{where} must be a path")
    if get_origin(first) is tuple and get_args(first)[-1] is ...:
        items = [] if value is None else value if isinstance(value, list | tuple) else [value]
        value = [_fit(item, get_args(first)[0], where, folder) for item in items]
    elif first is bool and isinstance(value, str):
        value = _SWITCHES.get(value.lower(), value)
    elif first is str and type(value) is int:
        value = str(value)
    elif get_origin(first) is Literal:
        choices = {str(choice).lower(): choice for choice in get_args(first)}
        if (value := choices.get(str(value).lower())) is None:
            raise SymserveError(f"{where} must be one of {', '.join(map(str, get_args(first)))}")
    elif first == int and str in kinds and isinstance(value, str) and "," in value:  # noqa: E721
        raise SymserveError(f"{where}: write a list in brackets, as in [{value}]")
    return _built(value, hint, where)


def _fit_mapping(value: Any, hint: Any, where: str, folder: Path) -> Tree:
    if not isinstance(value, Mapping):
        raise SymserveError(f"{where or 'it'} must hold keys with values, as in `key: value`")
    fields = _fields(hint) if _is_section(hint) else None
    tree = {}
    for key, item in zip(map(str, value), value.values(), strict=True):
        place = f"{where}.{key}".removeprefix(".")
        if fields is not None and key not in fields:
            raise SymserveError(f"unknown key {place!r}; {_advice(key, fields)}")
        tree[key] = _fit(item, fields[key] if fields else get_args(hint)[1], place, folder)
    return tree


def _advice(key: str, known: Iterable[str]) -> str:
    everywhere = {
        **{own[-1]: ".".join(("models", "NAME", *own)) for own in _keys(ModelSettings)},
        **{own[-1]: ".".join(own) for own in _keys(Config)},
    }
    if meant := closest(key, known, cutoff=0.8) or everywhere.get(key) or closest(key, known):
        return f"did you mean {meant!r}?"
    return f"the keys here are {', '.join(known)}"


def _built(value: Any, kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        cause, _, within = str(error).replace("`", "").partition(" - at $")
        place = f"{where}{within}".removeprefix(".")
        raise SymserveError(f"{place}: {cause}".removeprefix(": ")) from None


def _is_section(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, msgspec.Struct)


def _fields(section: Any) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(section)}


def _keys(section: Any) -> Iterator[tuple[str, ...]]:
    for name, hint in _fields(section).items():
        if _is_section(hint):
            yield from ((name, *rest) for rest in _keys(hint))
        elif name != "models":
            yield (name,)


def _inherited(tree: Tree) -> Tree:
    return {key: tree[key] for key in Inherited.__struct_fields__ if key in tree}


def _merged(below: Tree, above: Tree) -> Tree:
    both = (key for key in above if isinstance(below.get(key), dict) and above[key] is not None)
    return below | above | {key: _merged(below[key], above[key]) for key in both}


def _read_keys(file: Path) -> list[str]:
    try:
        lines = map(str.strip, _read(file).decode("utf-8-sig").splitlines())
        if not (keys := [line for line in lines if line and not line.startswith("#")]):
            raise SymserveError("it holds no key, which would leave the server open")
    except (SymserveError, UnicodeDecodeError) as error:
        cause = error if isinstance(error, SymserveError) else "it is not UTF-8 text"
        raise SymserveError(f"{file}: {cause}") from None
    return keys


def _read(file: Path) -> bytes:
    with file.open("rb") as stream:
        if len(content := stream.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
            raise SymserveError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    return content
