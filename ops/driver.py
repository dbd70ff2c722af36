"""NVIDIA's driver: the few calls that launch our kernels, as cuda.h declares them."""

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import addressof, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

from symserve.arrays import Array
from symserve.errors import ModelError

_CAPABILITY = 75, 76
#: So few that a kernel may use every register.
_BLOCK = 128


@cache
def library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def loads(linux: str, windows: str) -> bool:
    """Whether the system finds a library, by its name on each."""
    try:
        return bool(ctypes.CDLL(windows if sys.platform == "win32" else linux))
    except OSError:
        return False


def call(name: str, *arguments: int) -> None:
    if status := getattr(library(), name)(*map(c_void_p, arguments)):
        text = ctypes.c_char_p()
        library().cuGetErrorString(c_void_p(status), c_void_p(addressof(text)))
        raise ModelError(f"{name} failed: {(text.value or b'').decode()} (CUDA error {status})")


def get(name: str, *arguments: int) -> int:
    """Call a function whose first argument receives its result."""
    result = c_size_t()
    call(name, addressof(result), *arguments)
    return result.value


def gpu_obstacle(index: int = 0) -> str | None:
    """Why the driver does not offer this GPU, if it does not."""
    try:
        call("cuInit", 0)
        count = get("cuDeviceGetCount")
    except OSError:
        return "there is no NVIDIA driver"
    except ModelError as error:
        return f"NVIDIA's driver does not start: {error}"
    return None if index < count else f"the number of visible GPUs is {count}"


class Gpu:
    """With its primary context, which is the one that onnxruntime's CUDA provider uses."""

    def __init__(self, index: int) -> None:
        device = c_int(get("cuDeviceGet", index)).value
        major, minor = (get("cuDeviceGetAttribute", each, device) for each in _CAPABILITY)
        self.capability = major, minor
        self._context = get("cuDevicePrimaryCtxRetain", device)
        self._functions: dict[str, int] = {}
        self._spare_words: list[int] = []

    @staticmethod
    @cache
    def numbered(index: int) -> "Gpu":
        return Gpu(index)

    @contextmanager
    def current(self) -> Iterator[None]:
        """The other methods, except `function`, work within this block."""
        call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            get("cuCtxPopCurrent_v2")

    def function(self, identity: str, cubin: Callable[[], bytes], entry: str) -> int:
        if identity not in self._functions:
            image, name = map(ctypes.create_string_buffer, (cubin(), entry.encode()))
            with self.current():
                module = get("cuModuleLoadData", addressof(image))
                self._functions[identity] = get("cuModuleGetFunction", module, addressof(name))
        return self._functions[identity]

    @contextmanager
    def memory(self, size: int) -> Iterator[int]:
        address = get("cuMemAlloc_v2", max(size, 1))
        try:
            yield address
        finally:
            call("cuMemFree_v2", address)

    @contextmanager
    def spare_word(self) -> Iterator[int]:
        """These are kept, because freeing memory waits for the whole GPU."""
        try:
            address = self._spare_words.pop()
        except IndexError:
            address = get("cuMemAlloc_v2", 8)
        try:
            yield address
        finally:
            self._spare_words.append(address)

    def clear(self, address: int, size: int, stream: int) -> None:
        if size:
            call("cuMemsetD8Async", address, 0, size, stream)

    def launch(self, function: int, threads: int, words: Sequence[int], stream: int) -> None:
        values = (c_int64 * len(words))(*words)
        places = (c_size_t * len(words))(*(addressof(values) + 8 * i for i in range(len(words))))
        if threads:
            grid = -(-threads // _BLOCK), 1, 1, _BLOCK, 1, 1
            call("cuLaunchKernel", function, *grid, 0, stream, addressof(places), 0)

    def read(self, address: int, into: Array, stream: int) -> Array:
        """Waits for the stream, so it also reports a fault of any kernel before it."""
        if into.size:
            call("cuMemcpyDtoHAsync_v2", into.ctypes.data, address, into.nbytes, stream)
        call("cuStreamSynchronize", stream)
        return into
