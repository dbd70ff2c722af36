"""A GPU in the host's memory, and a provider that stands where onnxruntime's CUDA provider would.

The real onnxruntime plans the memory, the streams and the copies. A device address faults if the
host reads it. A launch runs the kernel's Python on the arguments that the driver was given.
"""

import ctypes
import struct
from collections import Counter
from ctypes import addressof, c_size_t
from functools import cache

import numpy as np
import onnxruntime

from symserve.ops import abi, shim
from symserve.ops.abi import Api, EpApi, callback, forever, nothing, put, returning, word
from symserve.ops.custom.functions import defined
from symserve.ops.graph import Reading, read_nodes

NAME, TAG, STREAM, CONTEXT = "MockCudaExecutionProvider", 1 << 60, 0xC0DA, 0xC7
copies = Counter()


def on_host(address):
    assert address & TAG, "a host address reached the GPU"
    return address ^ TAG


def allocate(size):
    return addressof(forever(ctypes.create_string_buffer(b"\xff" * size))) | TAG


class Driver:
    def __init__(self):
        self.kernels, self.launches, self.depth, self.refusal = {}, 0, 0, 0
        self.allocated, self.is_idle = set(), False

    def __getattr__(self, name):
        function = object.__getattribute__(self, f"_{name.removesuffix('_v2')}")
        return lambda *arguments: function(*(a.value or 0 for a in arguments)) or 0

    def _cuInit(self, flags): ...

    def _cuGetErrorString(self, status, out):
        put(out, abi.address_of(forever(b"too many resources requested for launch")))

    def _cuDeviceGetCount(self, out):
        put(out, 2)

    def _cuDeviceGet(self, out, index):
        put(out, index)

    def _cuDeviceGetAttribute(self, out, attribute, device):
        put(out, {75: 9, 76: 0}[attribute])

    def _cuDevicePrimaryCtxRetain(self, out, device):
        put(out, CONTEXT)

    def _cuCtxPushCurrent(self, context):
        assert context == CONTEXT
        self.depth += 1

    def _cuCtxPopCurrent(self, out):
        self.depth -= 1

    def _cuModuleLoadData(self, out, image):
        assert self.depth
        assert ctypes.string_at(image, 4) == b"\x7fELF"
        put(out, len(self.kernels))

    def _cuModuleGetFunction(self, out, module, name):
        put(out, module)

    def _cuMemAlloc(self, out, size):
        put(out, allocate(size))
        self.allocated.add(word(out))

    def _cuMemFree(self, address):
        self.allocated.remove(address)

    def _cuStreamSynchronize(self, stream):
        assert self.depth
        assert stream == STREAM

    def _cuMemsetD8Async(self, address, value, size, stream):
        self._cuStreamSynchronize(stream)
        ctypes.memset(on_host(address), value, size)

    def _cuMemcpyDtoHAsync(self, target, source, size, stream):
        self._cuStreamSynchronize(stream)
        ctypes.memmove(target, on_host(source), size)

    def _cuLaunchKernel(self, function, blocks, _y, _z, width, _by, _bz, _shared, stream, given, _):
        self._cuStreamSynchronize(stream)
        if self.refusal or self.is_idle:
            return self.refusal
        self.launches += 1
        kernel, words = self.kernels[function], (word(word(given, i)) for i in range(999))
        trouble, count, arguments = next(words), next(words), []
        for tensor in kernel.tensors:
            _, _, size, itemsize, address = (next(words) for _ in range(5))
            shape, strides = (tuple(next(words) for _ in tensor.shape) for _ in range(2))
            arguments.append(array := abi.view(on_host(address), tensor.dtype, shape))
            assert (size, itemsize, strides) == (array.size, array.itemsize, array.strides)
        for number in kernel.numbers:
            kind = "d" if isinstance(number, float) else "q"
            arguments += struct.unpack(kind, struct.pack("Q", next(words)))
        for index in range(min(count, blocks * width)):
            try:
                plain_span(kernel)(index, index + 1, *arguments)
            except (IndexError, ValueError):
                put(on_host(trouble), index + 1)
        return 0


@cache
def plain_span(kernel):
    body = kernel._body
    code = body.__code__
    code = code.replace(co_argcount=code.co_argcount + code.co_kwonlyargcount, co_kwonlyargcount=0)
    by_position = type(body)(code, body.__globals__, closure=body.__closure__)
    return defined("span", kernel._source("span"), body=by_position)


def table(**functions):
    """Any of onnxruntime's structures of callbacks, whose entries are given as _POSITION."""
    entries = forever((c_size_t * 64)(abi.VERSION))
    for place, function in functions.items():
        entries[int(place[1:])] = function if isinstance(function, int) else callback(function)
    return addressof(entries)


def ep_call(position, *arguments):
    return abi._function(word(EpApi.table(), position), len(arguments))(*arguments) or 0


def ep_get(position, *arguments):
    result = c_size_t()
    assert not ep_call(position, *arguments, ctypes.byref(result))
    return result.value


def contents(value):
    address = Api.GetTensorMutableData.get(value)
    return abi.view(address & ~TAG, *abi.tensor_type(value)), "hd"[bool(address & TAG)]


def copy(source, target):
    (given, here), (taken, there) = contents(source), contents(target)
    copies[f"{here}2{there}"] += 1
    taken[...] = given


def ends(context):
    value = Api.KernelContext_GetInput.get(context, 0)
    shape = abi.tensor_type(value)[1]
    dims = (c_size_t * len(shape))(*shape)
    return value, Api.KernelContext_GetOutput.get(context, 0, dims, len(shape))


def negate(_self, context):
    (x, here), (y, there) = map(contents, ends(context))
    assert here == there == "d" or not x.size
    assert Api.KernelContext_GetGPUComputeStream.get(context) == STREAM
    np.negative(x, out=y)


@cache
def kernel_registry():
    registry, memcpy = ep_get(18), lambda _self, context: copy(*ends(context))
    types = (c_size_t * 2)(ep_get(40, 1), ep_get(40, 7))
    for op, version, host_side, compute in (
        (b"MemcpyFromHost", 1, (27, 0, -2), memcpy),
        (b"MemcpyToHost", 1, (28, 0, -1), memcpy),
        (b"Neg", 13, None, negate),
    ):
        builder, kernel = ep_get(21), table(_1=compute, _2=nothing())
        settings = (23, op), (24, b""), (25, version, version), (26, NAME.encode())
        for position, *arguments in filter(None, (*settings, (29, b"T", types, 2), host_side)):
            assert not ep_call(position, builder, *arguments)
        create = callback((lambda made: lambda _state, _info, out: put(out, made))(kernel))
        assert not ep_call(20, registry, ep_get(32, builder), create, 0)
    return registry


def claim(_self, graph, support):
    with Reading() as reading:
        for node in read_nodes(graph, reading):
            if node.op_type == "Neg" and not node.is_assigned:
                assert not ep_call(3, support, node.handle)


def factory(index):
    memory = Api.CreateMemoryInfo_V2.get(b"Cuda", 1, 0x10DE, index, 0, 0, 0)

    def offer(factory, hardware, _count, out, _room, made):
        put(out, device := EpApi.CreateEpDevice.get(factory, word(hardware), None, None))
        EpApi.EpDevice_AddAllocatorInfo(device, memory)
        put(made, 1)

    def copy_all(_self, sources, targets, _streams, count):
        for i in range(count):
            copy(word(sources, i), word(targets, i))

    def can_copy(_self, *devices):
        return any(ep_call(9, device) & 0xFF for device in devices)

    idle, reserve = nothing(), lambda _self, size: allocate(size)
    allocator = table(_1=reserve, _2=idle, _3=returning(memory), _4=reserve)
    transfer = table(_1=idle, _2=lambda _self, a, b: can_copy(_self, a, b), _3=copy_all)
    note = table(_1=idle, _2=idle, _3=idle, _4=idle)
    stream = table(_1=idle, _2=returning(STREAM), _3=lambda _, o: put(o, note), _4=idle, _5=idle)
    ep = table(_1=returning(NAME), _2=claim, _13=lambda _, out: put(out, kernel_registry()))
    return abi.OrtEpFactory(
        **dict.fromkeys(["GetName", "GetVendor"], returning(NAME)),
        **dict.fromkeys(["GetVendorId", "ReleaseEp", "ReleaseAllocator"], idle),
        GetVersion=returning("1.0.0"),
        GetSupportedDevices=offer,
        CreateEp=lambda _self, _devices, _facts, _count, _options, _logger, out: put(out, ep),
        CreateAllocator=lambda _self, _memory, _options, out: put(out, allocator),
        CreateDataTransfer=lambda _self, out: put(out, transfer),
        IsStreamAware=returning(1),
        CreateSyncStreamForDevice=lambda _self, _device, _options, out: put(out, stream),
    )


@cache
def devices(index):
    def create(_name, base, _logger, out, _room, count):
        abi.bind(base)
        put(out, addressof(forever(factory(index))))
        put(count, 1)

    library = shim.library(CreateEpFactories=callback(create), ReleaseEpFactory=nothing())
    onnxruntime.register_execution_provider_library(f"{NAME}{index}", library)
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == NAME][-1:]
