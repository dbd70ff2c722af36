"""What this machine really has. MXNet's flags told how it was built; these are probed."""

from functools import cache

from symserve.errors import SymserveError

#: LLVM's names for them. It asks both the processor and whether the system saves the registers.
_PROCESSOR = {
    "CPU_SSE": "sse",
    "CPU_SSE2": "sse2",
    "CPU_SSE3": "sse3",
    "CPU_SSE4_1": "sse4.1",
    "CPU_SSE4_2": "sse4.2",
    "CPU_SSE4A": "sse4a",
    "CPU_AVX": "avx",
    "CPU_AVX2": "avx2",
    "F16C": "f16c",
    "CPU_FMA": "fma",
    "CPU_AVX512": "avx512f",
    "CPU_NEON": "neon",
}


@cache
def is_enabled(name: str) -> bool:
    import llvmlite.binding as llvm

    if name not in _PROCESSOR:
        raise SymserveError(f"there is no feature {name!r}")
    return bool(llvm.get_host_cpu_features().get(_PROCESSOR[name]))


def probe() -> dict[str, bool]:
    return {name: is_enabled(name) for name in _PROCESSOR}
