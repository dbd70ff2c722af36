"""What the CPU and CUDA share of a kernel: its arguments, its loop, and the cause of a failure."""

import inspect
import math
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numba
import numpy as np

from symserve.arrays import Array
from symserve.errors import ModelError
from symserve.ops.custom.binding import Binding
from symserve.ops.custom.functions import defined, fingerprint, inlined
from symserve.ops.program import Shape

_SPAN = """
def {name}(start, stop, {parameters}):
    width = {width}
    while start < stop:
        rest, first = divmod(start, width)
        {leading}
        last = min(width, first + stop - start)
        for i in range(first, last):
            body(({index}), {arguments})
        start += last - first
"""


class Kernel:
    """A node's body, for inputs of given shapes."""

    def __init__(self, binding: Binding, shapes: Sequence[Shape]) -> None:
        self._body, self._attributes = binding.body, binding.attributes
        self.inputs, self.outputs = binding.types(shapes)
        self.tensors = [*self.inputs, *self.outputs]
        for tensor in self.tensors:
            if None in tensor.shape or tensor.dtype == "float16":
                raise ModelError(f"a kernel cannot work on {tensor}, but a NumPy body can")
        #: The shapes of the group's outputs.
        self.output_shapes = [self.outputs[place].shape for place in binding.wanted]
        self._extent = self.outputs[0].shape[: binding.operator.axes]
        self.count: int = math.prod(self._extent)
        #: The attributes' numbers. They are arguments, so that other values need no compiling.
        self.numbers: list[int | float] = []
        self._settings = {name: self._spelled(name, v) for name, v in self._attributes.items()}
        self._check_signature()
        kinds = [(tensor.dtype.str, len(tensor.shape)) for tensor in self.tensors]
        layout = kinds, len(self.inputs), list(map(type, self.numbers)), self._source("span")
        #: The same for all kernels that can share their compiled code.
        self.identity = fingerprint(self._body, layout)

    def span(self) -> Callable[..., None]:
        """`span(start, stop, *tensors, *numbers)` runs the body on that range of its indices."""
        name = f"span_{self.identity}"
        return defined(name, self._source(name), body=inlined(self._body, self.identity))

    def signature(self, types: Any) -> tuple[Any, ...]:
        """Of `span`, in the terms of numba's module of types or numba-cuda's."""
        arrays = [
            types.Array(
                getattr(types, tensor.dtype.name.replace("bool", "boolean")),
                len(tensor.shape),
                "C",
                readonly=place < len(self.inputs),
            )
            for place, tensor in enumerate(self.tensors)
        ]
        numbers = [types.float64 if isinstance(n, float) else types.int64 for n in self.numbers]
        return (types.int64, types.int64, *arrays, *numbers)

    def number_words(self) -> list[int]:
        packed = (struct.pack("d" if isinstance(n, float) else "q", n) for n in self.numbers)
        return [struct.unpack("q", each)[0] for each in packed]

    def explain(self, position: int, arrays: Sequence[Array]) -> NoReturn:
        """Compiled code tells only where it failed. There, plain Python raises the real error."""
        index = tuple(map(int, np.unravel_index(position, self._extent)))
        for array in arrays[: len(self.inputs)]:
            array.flags.writeable = False
        with np.errstate(all="ignore"):
            self._body(index, *arrays, **self._attributes)
        raise ModelError(f"its kernel failed at index {index}")

    def _spelled(self, name: str, value: object) -> str:
        if isinstance(value, tuple | list):
            return f"({''.join(f'{self._spelled(name, item)}, ' for item in value)})"
        if value is None:
            return "None"
        if not isinstance(value, int | float):
            raise ModelError(f"a kernel takes only numbers and tuples of them, and not {name!r}")
        self.numbers.append(value)
        return f"n{len(self.numbers) - 1}" + " != 0" * isinstance(value, bool)

    def _check_signature(self) -> None:
        expected = 1 + len(self.tensors)
        names = list(inspect.signature(self._body).parameters)
        if len(names) < expected or sorted(names[expected:]) != sorted(self._settings):
            raise ModelError(
                f"its kernel must take an index, {len(self.inputs)} inputs, {len(self.outputs)} "
                f"outputs and the attributes {list(self._settings)}, but takes {names}"
            )

    def _source(self, name: str) -> str:
        """Divisions are slow, so the last axis has a loop of its own."""
        tensors = [f"t{place}" for place in range(len(self.tensors))]
        order = list(inspect.signature(self._body).parameters)[1 + len(tensors) :]
        sizes = [f"t{len(self.inputs)}.shape[{axis}]" for axis in range(len(self._extent))]
        leading = [f"rest, i{axis} = divmod(rest, {size})" for axis, size in enumerate(sizes[:-1])]
        return _SPAN.format(
            name=name,
            parameters=", ".join([*tensors, *(f"n{i}" for i in range(len(self.numbers)))]),
            width=sizes[-1] if sizes else 1,
            leading="; ".join(reversed(leading)),
            index="".join(f"i{axis}, " for axis in range(len(leading))) + "i," * bool(sizes),
            arguments=", ".join([*tensors, *(self._settings[key] for key in order)]),
        )


@contextmanager
def compiling(target: str) -> Iterator[None]:
    """numba's reports run to pages, and start with their cause."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        lines = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).splitlines()
        cause = " ".join(line for line in lines if not line.startswith("Failed in "))
        place = re.search(r'File "[^<"]+", line \d+', cause)
        cause = re.split(r"There are \d+ candidate|During: |File \"", cause)[0]
        raise ModelError(
            f"numba {numba.__version__} cannot compile its kernel for {target}: "
            f"{' '.join(cause.split()):.400}{f' ({place[0]})' if place else ''}"
        ) from error
