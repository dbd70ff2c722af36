"""Turn the text of an MXNet attribute into the type that a lowering's signature declares."""

import re
from functools import lru_cache
from typing import Any, Literal, TypeAlias, get_args, get_origin

import msgspec
import numpy as np

from symserve.converter.params import DTYPES

Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
DType: TypeAlias = np.dtype[Any]

FLOAT32 = np.dtype("float32")
INT64 = np.dtype("int64")
BOOL = np.dtype("bool")

_DTYPES = {key: dtype for flag, dtype in enumerate(DTYPES) for key in (dtype.name, str(flag))}
_WORDS = {"none": None, "null": None, "true": True, "false": False}
_MAX_DEPTH = 4


@lru_cache(maxsize=4096)
def parse_attribute(text: str, kind: Any) -> Any:
    """Raises ValueError if the text does not spell a value of that type."""
    if kind is str:
        return text
    value = _literal(text)
    # Where a tuple is declared, MXNet also takes a lone number.
    for candidate in (value, (value,)):
        try:
            return msgspec.convert(candidate, kind, strict=False, dec_hook=_to_dtype)
        except msgspec.ValidationError:
            continue
    if get_origin(kind) is Literal:
        raise ValueError(f"expected one of {', '.join(map(str, get_args(kind)))}")
    raise ValueError(f"expected {kind.__name__ if isinstance(kind, type) else kind}")


def is_on(text: str | None) -> bool:
    """Whether a flag is set, for code that runs before a node's attributes are parsed."""
    return text is not None and _literal(text) == 1


def parse_dtype(name: str) -> DType:
    """A type by its name or by MXNet's flag for it."""
    if (dtype := _DTYPES.get(name.strip().lower())) is None:
        raise ValueError(f"expected one of {', '.join(dtype.name for dtype in DTYPES)}")
    return dtype


def _to_dtype(_kind: type, value: object) -> DType:
    return parse_dtype(str(value))


def _literal(text: str) -> object:
    """Numbers, words and nested sequences, as any of MXNet's language bindings prints them."""
    stack: list[list[object]] = [[]]
    for token in re.findall(r"[()\[\]]|[^()\[\],\s]+", text):
        if token in "([" and len(stack) <= _MAX_DEPTH:
            stack.append([])
        elif token in ")]" and len(stack) > 1:
            closed = tuple(stack.pop())
            stack[-1].append(closed)
        else:
            stack[-1].append(_scalar(token))
    if len(stack) > 1 or len(stack[0]) > 1:
        return text
    return stack[0][0] if stack[0] else None


def _scalar(token: str) -> object:
    if re.fullmatch(r"[+-]?[0-9]{1,19}L?", token):  # Python 2 printed long integers as 3L
        return int(token.removesuffix("L"))
    try:
        return float(token)
    except ValueError:
        return _WORDS.get(token.lower(), token)
