"""Run a kernel on onnxruntime's threads, without the GIL."""

import pickle
import platform
from collections.abc import Sequence
from itertools import count
from typing import Any

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime.nrt import rtsys
from numba.extending import intrinsic
from numba.np.numpy_support import carray

from symserve.ops import abi
from symserve.ops.custom.binding import Binding
from symserve.ops.custom.functions import OPTIONS, defined, fingerprint
from symserve.ops.custom.kernel import Kernel, compiling
from symserve.ops.jit.compiler import cached
from symserve.ops.program import (
    SLOT_SHIFT,
    Address,
    Call,
    Planner,
    Program,
    Shape,
    Step,
    python_step,
)

#: Below this many elements in all, waking another thread costs more than it saves.
_PARALLEL_ELEMENTS = 1 << 13
_CLEAR = -1
# The arguments are the count of indices, each tensor's address and shape, and the numbers.
_ENTRY = """
def {name}(call, worker):
    words = carray(pointer(call[{arguments}]), {words}, np.int64)
    reals = carray(pointer(call[{arguments}]), {words}, np.float64)
    frame = carray(pointer(call[{frame}]), 1 << 15, np.int64)
    {tensors}
    if words[0] == {clear}:
        {clearing}
        return
    start = words[0] * worker // call[{workers}]
    stop = words[0] * (worker + 1) // call[{workers}]
    if fails(start, stop, {passed}):
        while start + 1 < stop and not fails(start, start + 1, {passed}):
            start += 1
        call[{trouble}] = start + 1
"""
_FAILS = """
def {name}({parameters}):
    try:
        span({parameters})
    except Exception:
        return True
    return False
"""
_addresses: dict[str, int] = {}


class CpuKernel(Planner):
    def __init__(self, binding: Binding) -> None:
        self._binding = binding

    def plan(self, shapes: Sequence[Shape], threads: int) -> Program:
        kernel, scratch = Kernel(self._binding, shapes), 0
        addresses = list(map(Address.tensor, self._binding.sources))
        for target, output in zip(self._binding.targets, kernel.outputs, strict=True):
            if target is None:
                addresses.append(Address.scratch(scratch))
                scratch += -(-output.size * output.dtype.itemsize // 64) * 64
            else:
                addresses.append(Address.tensor(len(shapes) + target))
        placed = list(zip(addresses, kernel.tensors, strict=True))
        words = [n for address, tensor in placed for n in (address, *tensor.shape)]
        words += kernel.number_words()

        def explain(call: Call) -> None:
            arrays = [abi.view(at.in_frame(call.frame), t.dtype, t.shape) for at, t in placed]
            kernel.explain(call.rescued - 1, [array.copy() for array in arrays])

        is_large = sum(tensor.size for tensor in kernel.tensors) >= _PARALLEL_ELEMENTS
        workers, function = min(threads if is_large else 1, kernel.count), _address(kernel)
        steps = [
            Step(function, [_CLEAR, *words]),  # or an unwritten element shows another run's data
            Step(function, [kernel.count, *words], workers),
            python_step(explain, is_rescue=True),
        ]
        return Program(kernel.output_shapes, steps, scratch)


@global_compiler_lock  # type: ignore[untyped-decorator]
def _address(kernel: Kernel) -> int:
    if kernel.identity not in _addresses:
        with compiling("the CPU"):
            _addresses[kernel.identity] = _load(kernel)
    return _addresses[kernel.identity]


def _load(kernel: Kernel) -> int:
    """numba's own cache wants a writable folder by the source, and misses changes to callees."""
    context, fresh = cpu_target.target_context, []

    def serialized() -> bytes:
        fresh.append(entry := _compile(kernel))
        if entry._library.has_dynamic_globals:  # addresses in this process
            return b""
        return pickle.dumps((entry.native_name, entry._library.serialize_using_object_code()))

    machine = platform.machine(), context.codegen().magic_tuple()
    stored = cached(fingerprint(kernel.identity, machine), serialized)
    if fresh or not stored:
        return int(abi.forever(fresh[0] if fresh else _compile(kernel)).address)
    name, state = pickle.loads(stored)
    context.refresh()
    rtsys.initialize(context)
    library = abi.forever(context.codegen().unserialize_library(state))
    return int(library.get_pointer_to_function(name))


def _compile(kernel: Kernel) -> Any:
    signature, places = kernel.signature(numba.types), count(1)
    span = numba.njit(signature, **OPTIONS)(kernel.span())
    name, parameters = f"fails_{kernel.identity}", ", ".join(f"p{i}" for i in range(len(signature)))
    fails = defined(name, _FAILS.format(name=name, parameters=parameters), span=span)

    tensors, names = [], [f"t{place}" for place in range(len(kernel.tensors))]
    for each, tensor in zip(names, kernel.tensors, strict=True):
        at = f"words[{next(places)}]"
        address = f"frame[{at} >> {SLOT_SHIFT}] + ({at} & {(1 << SLOT_SHIFT) - 1})"
        shape = "".join(f"words[{next(places)}], " for _ in tensor.shape)
        dtype = tensor.dtype.name.replace("bool", "bool_")
        tensors.append(f"{each} = carray(pointer({address}), ({shape}), np.{dtype})")
    numbers = [
        f"{'reals' if isinstance(number, float) else 'words'}[{next(places)}]"
        for number in kernel.numbers
    ]
    source = _ENTRY.format(
        name=(name := f"entry_{kernel.identity}"),
        words=next(places),
        tensors="; ".join(tensors),
        clear=_CLEAR,
        clearing="; ".join(
            f"{each}.reshape({each}.size).fill(0)" for each in names[len(kernel.inputs) :]
        ),
        passed=", ".join([*names, *numbers]),
        **{field: getattr(Call, field).offset // 8 for field, *_ in Call._fields_},
    )
    entry = defined(name, source, fails=numba.njit(fails), carray=carray, pointer=_pointer, np=np)
    return numba.cfunc("void(CPointer(int64), int64)", error_model="numpy")(entry)


@intrinsic
def _pointer(_typing: Any, _address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.voidptr(numba.types.int64), generate
