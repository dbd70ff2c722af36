"""Prepare a user's function for numba, and tell when it has changed."""

import hashlib
import pickle
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, TypeGuard

import numba

from symserve.errors import ModelError

#: numba has its own versions of these packages' functions.
_KNOWN = ("cmath", "math", "numba", "numpy", "operator")
OPTIONS: dict[str, Any] = {"boundscheck": True, "error_model": "numpy"}


def defined(name: str, source: str, **namespace: Any) -> Callable[..., None]:
    """The function of this name in source that we wrote. No text of a model is ever in it."""
    namespace["__name__"] = __name__
    exec(source, namespace)
    return namespace[name]  # type: ignore[no-any-return]


def inlined(function: Any, tag: str, callers: tuple[object, ...] = ()) -> Any:
    """A copy for numba to inline, with bounds checks, as are the functions that it calls."""
    own = _own_function(function)
    if own is None:
        return function
    if own in callers:
        raise ModelError(f"{own.__name__} is recursive, which a kernel cannot be")
    code, names = own.__code__, set(_names(own.__code__))
    if "print" in names:  # it would wait for the GIL, perhaps for ever
        raise ModelError(f"{own.__name__} calls print, which a kernel cannot")

    def prepared(value: object, within: tuple[object, ...] = ()) -> Any:
        if not _is_own_module(value) or value in within:
            return inlined(value, tag, (*callers, own))
        module = ModuleType(value.__name__)
        members = names & vars(value).keys()
        vars(module).update({n: prepared(vars(value)[n], (*within, value)) for n in members})
        return module

    count = code.co_argcount + code.co_kwonlyargcount
    copy = FunctionType(
        code.replace(co_argcount=count, co_kwonlyargcount=0),
        own.__globals__ | {n: prepared(v) for n, v in _globals(own).items()},
        closure=tuple(CellType(prepared(cell.cell_contents)) for cell in own.__closure__ or ()),
    )
    defaults = (*(own.__defaults__ or ()), *(own.__kwdefaults__ or {}).values())
    copy.__defaults__ = defaults if callers and defaults else None
    # Cached code from several processes meets in one table of symbols.
    copy.__qualname__ = f"{own.__name__}_{tag}"
    return numba.njit(inline="always", **OPTIONS)(copy)


def fingerprint(function: object, *more: object) -> str:
    """Of its code, and of every function and value that numba would compile into it."""
    digest = hashlib.sha256(repr((sys.version, numba.__version__, _own_source(), more)).encode())
    for part in _parts(function, (), set()):
        digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()[:32]


def _parts(value: Any, names: tuple[str, ...], seen: set[object]) -> Iterator[bytes]:
    """names: those that the code at hand mentions, and so may look up in a module."""
    if own := _own_function(value):
        yield own.__qualname__.encode()
        if own not in seen:
            seen.add(own)
            cells = [cell.cell_contents for cell in own.__closure__ or ()]
            defaults = own.__defaults__, tuple((own.__kwdefaults__ or {}).items())
            inner = own.__code__, defaults, tuple(_globals(own).items()), tuple(cells)
            yield from _parts(inner, tuple(_names(own.__code__)), seen)
    elif isinstance(value, CodeType):
        yield value.co_code + value.co_exceptiontable
        yield from _parts((value.co_consts, value.co_names, value.co_varnames), names, seen)
    elif isinstance(value, ModuleType):
        yield value.__name__.encode()
        if _is_own_module(value) and (value, names) not in seen:
            seen.add((value, names))
            members = tuple((name, vars(value)[name]) for name in names if name in vars(value))
            yield from _parts(members, names, seen)
    elif isinstance(value, tuple):
        yield repr((len(value), getattr(value, "_fields", None))).encode()
        for item in value:
            yield from _parts(item, names, seen)
    else:
        try:
            yield pickle.dumps(value)
        except (pickle.PicklingError, AttributeError, TypeError, ValueError):
            yield repr(value).encode()


def _is_own_module(value: object) -> TypeGuard[ModuleType]:
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] not in _KNOWN


def _own_function(value: object) -> FunctionType | None:
    plain = getattr(value, "py_func", value)
    if not isinstance(plain, FunctionType):
        return None
    return None if (plain.__module__ or "").partition(".")[0] in _KNOWN else plain


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _globals(function: FunctionType) -> dict[str, Any]:
    space = function.__globals__
    return {name: space[name] for name in _names(function.__code__) if name in space}


@cache
def _own_source() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
