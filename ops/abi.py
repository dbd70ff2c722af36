"""onnxruntime's C interface for plugin providers: the part that we use, and nothing above it.

Positions and layouts are those of onnxruntime_c_api.h and onnxruntime_ep_c_api.h at `VERSION`.
onnxruntime only ever appends to them. Every argument travels as one 64-bit word.
"""

import ctypes
import inspect
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, Structure, byref, c_size_t, c_uint32, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any, TypeVar

import numpy as np

from symserve.arrays import Array
from symserve.errors import ModelError, SymserveError

VERSION = 24
FAIL = 1
#: Stands for an OrtStatus until a callback replaces it. If it stays, Ctrl-C came first.
UNREACHED = 1
T = TypeVar("T")

#: NumPy's types, by ONNX's numbers for them.
DTYPES: dict[int, np.dtype[Any]] = {
    number: np.dtype(np.dtype(code).name)
    for number, code in enumerate("-fBbHhiq-?edIQ")
    if code != "-"
}
_Memory = ctypes.c_char * min(1 << 47, sys.maxsize)
_tables: dict[type, int] = {}


class _Function(IntEnum):
    """A position in one of onnxruntime's tables of functions."""

    @classmethod
    def table(cls) -> int:
        return _tables[cls]

    def raw(self, *arguments: object) -> int:
        """Call a function that cannot fail."""
        return _function(word(self.table(), self), len(arguments))(*arguments) or 0

    def __call__(self, *arguments: object) -> None:
        if status := self.raw(*arguments):
            message = text(Api.GetErrorMessage.raw(status))
            Api.ReleaseStatus.raw(status)
            raise ModelError(message)

    def get(self, *arguments: object) -> int:
        """Call a function whose last argument receives its result."""
        result = c_size_t()
        self(*arguments, byref(result))
        return result.value


class Api(_Function):
    CreateStatus = 0
    GetErrorMessage = 2
    CreateCustomOpDomain = 26
    CustomOpDomain_Add = 27
    GetTensorMutableData = 51
    CastTypeInfoToTensorInfo = 55
    GetTensorElementType = 60
    GetDimensionsCount = 61
    GetDimensions = 62
    GetSymbolicDimensions = 63
    KernelContext_GetInput = 90
    KernelContext_GetOutput = 91
    ReleaseStatus = 93
    ReleaseValue = 96
    KernelContext_GetGPUComputeStream = 193
    ReadOpAttr = 272
    KernelContext_ParallelFor = 274
    GetValueInfoName = 289
    GetValueInfoTypeInfo = 290
    HardwareDevice_Type = 307
    GetEpApi = 317
    CreateMemoryInfo_V2 = 320
    ValueInfo_GetInitializerValue = 326
    ValueInfo_IsGraphOutput = 330
    ValueInfo_IsConstantInitializer = 331
    Graph_GetNumNodes = 344
    Graph_GetNodes = 345
    Node_GetName = 349
    Node_GetOperatorType = 350
    Node_GetDomain = 351
    Node_GetSinceVersion = 352
    Node_GetNumInputs = 353
    Node_GetInputs = 354
    Node_GetNumOutputs = 355
    Node_GetOutputs = 356
    Node_GetNumImplicitInputs = 357
    Node_GetImplicitInputs = 358
    Node_GetNumAttributes = 359
    Node_GetAttributes = 360
    OpAttr_GetTensorAttributeAsOrtValue = 362
    OpAttr_GetType = 363
    OpAttr_GetName = 364
    Node_GetEpName = 368
    TensorTypeAndShape_HasShape = 390
    GetTensorElementTypeAndShapeDataReference = 414


class EpApi(_Function):
    CreateEpDevice = 0
    EpGraphSupportInfo_AddNodesToFuse = 2
    NodeComputeContext_NodeName = 4
    EpDevice_AddAllocatorInfo = 5


class Interface(Structure):
    """A table of functions that onnxruntime calls. Those that are not given stay null."""

    def __init__(self, **functions: Callable[..., int | None] | int) -> None:
        super().__init__(VERSION)
        for name, function in functions.items():
            getattr(self, name)  # or a misspelled one would pass for an attribute
            setattr(self, name, function if isinstance(function, int) else callback(function))


def interface(names: str) -> list[tuple[str, Any]]:
    # Later versions read further entries, and must find them null.
    slots = [(name, c_void_p) for name in names.split()]
    return [("version", c_uint32), *slots, ("later", c_void_p * 64)]


class OrtEpFactory(Interface):
    _fields_ = interface(
        """GetName GetVendor GetSupportedDevices CreateEp ReleaseEp GetVendorId GetVersion
        ValidateCompiledModelCompatibilityInfo CreateAllocator ReleaseAllocator CreateDataTransfer
        IsStreamAware CreateSyncStreamForDevice GetHardwareDeviceIncompatibilityDetails
        CreateExternalResourceImporterForDevice GetNumCustomOpDomains GetCustomOpDomains"""
    )


class OrtEp(Interface):
    _fields_ = interface(
        """GetName GetCapability Compile ReleaseNodeComputeInfos GetPreferredDataLayout
        ShouldConvertDataLayoutForOp SetDynamicOptions OnRunStart OnRunEnd CreateAllocator
        CreateSyncStreamForDevice GetCompiledModelCompatibilityInfo GetKernelRegistry"""
    )


class OrtNodeComputeInfo(Interface):
    _fields_ = interface("CreateState Compute ReleaseState")


class OrtCustomOp(Interface):
    _fields_ = interface(
        """CreateKernel GetName GetExecutionProviderType GetInputType GetInputTypeCount
        GetOutputType GetOutputTypeCount KernelCompute KernelDestroy GetInputCharacteristic
        GetOutputCharacteristic GetInputMemoryType GetVariadicInputMinArity
        GetVariadicInputHomogeneity GetVariadicOutputMinArity GetVariadicOutputHomogeneity
        CreateKernelV2 KernelComputeV2"""
    )


class OrtNodeFusionOptions(Structure):
    _fields_ = (("version", c_uint32), ("drop_constant_initializers", ctypes.c_bool))


def bind(api_base: int) -> None:
    """Take the tables from an OrtApiBase."""
    _tables[Api] = _function(word(api_base), 1)(VERSION)
    _tables[EpApi] = Api.GetEpApi.raw()


def callback(function: Callable[..., int | None]) -> int:
    """The address of a C function that calls this one. An exception becomes an OrtStatus."""

    def guarded(*arguments: int) -> int:
        try:
            return function(*arguments) or 0
        except BaseException as error:  # ctypes would print it, and return garbage
            return status_of(error)

    count = len(inspect.signature(function).parameters)
    return address_of(forever(CFUNCTYPE(c_size_t, *[c_size_t] * count)(guarded)))


@contextmanager
def signals_deferred() -> Iterator[None]:
    """A pending signal's handler runs as a callback starts, before its `try`. Were it to raise
    there, onnxruntime would be handed garbage. A second Ctrl-C is not held back."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    handlers = {n: handler for n in numbers if callable(handler := signal.getsignal(n))}
    arrived = []

    def note(number: int, _frame: object) -> None:
        arrived.append(number)
        signal.signal(number, handlers[signal.Signals(number)])

    for number in handlers:
        signal.signal(number, note)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for pending in arrived:
            signal.raise_signal(pending)


@cache
def returning(value: int | str) -> int:
    """The address of a C function that ignores its arguments."""
    result = value if isinstance(value, int) else address_of(forever(value.encode()))
    return callback(lambda: result)


@cache
def nothing() -> int:
    """A native function that returns 0, for what onnxruntime calls even after Python has gone."""
    return address_of(ctypes.CDLL(None).sched_yield)


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, SymserveError) else f"{type(error).__name__}: {error}"


def status_of(error: BaseException) -> int:
    return Api.CreateStatus.raw(FAIL, describe(error).encode(errors="replace"))


def forever(thing: T) -> T:
    """onnxruntime's own globals outlive the interpreter's."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


def address_of(thing: Any) -> int:
    if isinstance(thing, Structure | ctypes.Array):
        return ctypes.addressof(thing)
    return ctypes.cast(thing, c_void_p).value or 0


def word(address: int, index: int = 0) -> int:
    return c_size_t.from_address(address + 8 * index).value


def put(address: int, value: int, index: int = 0) -> None:
    c_size_t.from_address(address + 8 * index).value = value


def text(address: int) -> str:
    return ctypes.string_at(address).decode(errors="surrogateescape") if address else ""


def listed(count: _Function, fill: _Function, owner: int) -> list[int]:
    items = (c_size_t * count.get(owner))()
    if items:
        fill(owner, items, len(items))
    return list(items)


def tensor_type(value: int) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """Of an OrtValue."""
    number, dims = c_size_t(), c_size_t()
    rank = Api.GetTensorElementTypeAndShapeDataReference.get(value, byref(number), byref(dims))
    if number.value not in DTYPES:
        raise ModelError(f"ONNX's element type {number.value} is not supported")
    return DTYPES[number.value], tuple(word(dims.value, axis) for axis in range(rank))


def tensor_view(value: int) -> Array:
    """An OrtValue in the host's memory. It lasts only as long as that value does."""
    return view(Api.GetTensorMutableData.get(value), *tensor_type(value))


def view(address: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    size = dtype.itemsize * int(np.prod(shape))
    if not size:  # which may have no address
        return np.empty(shape, dtype)
    # One type for every size, since ctypes keeps each that it makes.
    memory = memoryview(_Memory.from_address(address))[:size]
    return np.ndarray(shape, dtype, memory)


@cache
def _function(address: int, arguments: int) -> Callable[..., int]:
    # These calls are short. Giving up the GIL for each would mean queueing for it again.
    return ctypes.PYFUNCTYPE(c_void_p, *[c_void_p] * arguments)(address)
