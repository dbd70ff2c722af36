"""What a model's inputs and outputs look like, and whether given values fit them."""

from collections.abc import Sequence
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from symserve.arrays import Array
from symserve.errors import InputError

#: A context in which NumPy raises on overflow. Entering it costs a tenth of `numpy.errstate`.
_RAISING = Context()
_RAISING.run(np.seterr, over="raise", invalid="raise")


def spell_dims(dims: Sequence[int | str | None]) -> str:
    """A size that follows from others by a long formula is shown as unknown."""
    texts = ("?" if dim is None or len(str(dim)) > 24 else str(dim) for dim in dims)
    return f"[{', '.join(texts)}]"


@dataclass(frozen=True)
class TensorSpec:
    name: str
    #: `object` for text.
    dtype: np.dtype[Any]
    #: A name or None is a free axis. The whole is None if the model does not even state a rank.
    shape: tuple[int | str | None, ...] | None
    #: NumPy's letter for the type, which is asked for with every request.
    kind: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", self.dtype.kind)

    def __str__(self) -> str:
        return f"{'string' if self.dtype == object else self.dtype} {self.shape_text}"

    @property
    def shape_text(self) -> str:
        return "[...]" if self.shape is None else spell_dims(self.shape)

    def check_shape(self, shape: Sequence[int]) -> None:
        if self.shape is None:
            return
        if len(shape) == len(self.shape):
            for size, expected in zip(shape, self.shape, strict=True):
                if size != expected and isinstance(expected, int):
                    break
            else:
                return
        raise InputError(f"input {self.name!r} has shape {list(shape)}; expected {self.shape_text}")

    def cast(self, array: Array) -> Array:
        """The array in this tensor's type. Floats may round; any other change is an error."""
        if array.dtype is self.dtype:
            return array
        if array.dtype.kind not in ("OU" if self.kind == "O" else "biuf"):
            raise InputError(f"input {self.name!r} holds {array.dtype} values; expected {self}")
        try:
            result = _RAISING.copy().run(array.astype, self.dtype)
            if self.kind in "fO" or np.array_equal(result, array):
                return result
        except FloatingPointError:
            pass
        with np.errstate(all="ignore"):
            result = array.astype(self.dtype)
        changed = np.isinf(result) > np.isinf(array) if self.kind == "f" else result != array
        if not changed.any():  # a signalling NaN, which stays a NaN
            return result
        raise self.misfit(array[changed][0].item())

    def misfit(self, value: object) -> InputError:
        kind = "text" if self.dtype == object else self.dtype
        return InputError(f"input {self.name!r} holds {value!r:.60}, which does not fit {kind}")
