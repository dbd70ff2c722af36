"""Compile a kernel for a GPU. This needs NVIDIA's compiler, but no driver.

The result is a cubin, because a driver rejects the PTX of any toolkit that is newer than itself.
"""

import re
from importlib.metadata import PackageNotFoundError, version
from typing import Any
from unittest.mock import patch

from numba.core.compiler_lock import global_compiler_lock

from symserve.errors import ModelError
from symserve.ops.custom.functions import fingerprint
from symserve.ops.custom.kernel import Kernel, compiling
from symserve.ops.jit.compiler import cached

ENTRY = "launch"
# numba's own kernels discard exceptions. This one calls `span` for its thread's index, and stores
# that index + 1 in `trouble` unless the status is one of numba's two for success, 0 and -2.
_ENTRY = """
.visible .entry {entry}(.param .b64 trouble, .param .b64 count{parameters})
{{
    .local .align 8 .b8 nothing[8];
    .reg .b32 %block, %width, %thread, %status;
    .reg .b64 %start, %stop, %word;
    .reg .pred %done;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    cvt.u64.u32 %word, %thread;
    mad.wide.u32 %start, %block, %width, %word;
    add.u64 %stop, %start, 1;
    ld.param.b64 %word, [count];
    setp.ge.u64 %done, %start, %word;
    @%done ret;
    mov.u64 %word, nothing;
    cvta.local.u64 %word, %word;
    {{
        .param .b32 status;
        .param .b64 result, start, stop{locals};
        st.param.b64 [result], %word;
        st.param.b64 [start], %start;
        st.param.b64 [stop], %stop;
        {copies}
        call (status), {span}, (result, start, stop{locals});
        ld.param.b32 %status, [status];
    }}
    setp.eq.s32 %done, %status, 0;
    setp.eq.or.s32 %done, %status, -2, %done;
    @%done ret;
    ld.param.b64 %word, [trouble];
    st.b64 [%word], %stop;
    ret;
}}
"""


def cubin(kernel: Kernel, capability: tuple[int, int]) -> bytes:
    """Its `ENTRY` takes the address of a word for trouble, the count, and then `arguments`."""
    try:
        name = fingerprint(kernel.identity, version("numba-cuda"), capability)
    except PackageNotFoundError:
        raise ModelError("kernels on a GPU need `pip install symserve[cuda]`") from None
    with compiling("CUDA"):
        return cached(name, lambda: _link(ptx(kernel, capability), capability))


def arguments(kernel: Kernel, addresses: list[int]) -> list[int]:
    """numba passes an array as two owners, its size, item size, address, shape and strides."""
    words = []
    for tensor, address in zip(kernel.tensors, addresses, strict=True):
        strides = [tensor.dtype.itemsize]
        for size in reversed(tensor.shape):
            strides.insert(0, strides[0] * size)
        words += [0, 0, tensor.size, tensor.dtype.itemsize, address, *tensor.shape, *strides[1:]]
    return words + kernel.number_words()


@global_compiler_lock  # type: ignore[untyped-decorator]
def ptx(kernel: Kernel, capability: tuple[int, int]) -> str:
    from numba import cuda
    from numba.cuda.target import CUDATargetContext

    numba_cuda: Any = cuda
    signature = kernel.signature(numba_cuda.types)
    # numba-cuda leaves out bounds checks, since its own kernels could not report them.
    with patch.object(CUDATargetContext, "enable_boundscheck", True):
        code, _ = numba_cuda.compile_ptx(
            kernel.span(), signature, device=True, abi="numba", cc=capability
        )
    places = range(len(arguments(kernel, [0] * len(kernel.tensors))))
    found = re.search(rf"\.func\s+\([^)]*\)\s+(\S*span_{kernel.identity}\S*)\(([^)]*)\)", code)
    if not found or re.findall(r"\.param \.[a-z](\d+)", found[2]) != ["64"] * (3 + len(places)):
        raise ModelError(f"numba-cuda {version('numba-cuda')} passes arguments in an unknown way")
    return str(code) + _ENTRY.format(
        entry=ENTRY,
        span=found[1],
        parameters="".join(f", .param .b64 given{i}" for i in places),
        locals="".join(f", passed{i}" for i in places),
        copies="\n".join(
            f"ld.param.b64 %word, [given{i}]; st.param.b64 [passed{i}], %word;" for i in places
        ),
    )


def _link(code: str, capability: tuple[int, int]) -> bytes:
    from cuda.bindings import nvjitlink

    linker, text = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)]), code.encode()
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "kernel")
        nvjitlink.complete(linker)
        image = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, image)
    except nvjitlink.nvJitLinkError:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        raise ValueError(log.rstrip(b"\0").decode(errors="replace")) from None
    finally:
        nvjitlink.destroy(linker)
    return bytes(image)
