"""What this machine really has. MXNet's flags told how it was built; these are probed."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from symserve.errors import SymserveError

#: By LLVM's names and Linux's, of which any will do.
_PROCESSOR = {
    "CPU_SSE": "sse",
    "CPU_SSE2": "sse2",
    "CPU_SSE3": "sse3 pni",
    "CPU_SSE4_1": "sse4.1 sse4_1",
    "CPU_SSE4_2": "sse4.2 sse4_2",
    "CPU_SSE4A": "sse4a",
    "CPU_AVX": "avx",
    "CPU_AVX2": "avx2",
    "F16C": "f16c",
    "CPU_FMA": "fma",
    "CPU_AVX512": "avx512f",
    "CPU_VNNI": "avx512vnni avxvnni avx512_vnni avx_vnni",
    "CPU_BF16": "avx512bf16 avx512_bf16 bf16",
    "CPU_AMX": "amx-tile amx_tile",
    "CPU_NEON": "neon asimd",
    "CPU_SVE": "sve",
}
#: By a word in the name of NumPy's library, which computes the decompositions.
_BLAS = {
    "BLAS_OPEN": "openblas",
    "BLAS_ATLAS": "atlas",
    "BLAS_MKL": "mkl",
    "BLAS_APPLE": "accelerate",
}


def is_enabled(name: str) -> bool:
    """Each feature is probed when it is first asked for. Letter case does not matter."""
    if name.upper() not in _PROBES:
        raise SymserveError(f"there is no feature {name!r}; expected {', '.join(_PROBES)}")
    return _probed(name.upper())


def probe() -> dict[str, bool]:
    return {name: is_enabled(name) for name in _PROBES}


@cache
def _probed(name: str) -> bool:
    return _PROBES[name]()


def _processor_has(names: str) -> bool:
    return not _processor_flags().isdisjoint(names.split())


@cache
def _processor_flags() -> set[str]:
    with suppress(OSError):  # Linux tells without the 40 MB that loading LLVM takes
        return set(Path("/proc/cpuinfo").read_text().partition("\n\n")[0].split())
    import llvmlite.binding as llvm

    try:
        return {name for name, is_present in llvm.get_host_cpu_features().items() if is_present}
    except RuntimeError:  # the system does not tell
        return set()


def _numpy_uses(kind: str, word: str) -> bool:
    import numpy as np

    config: Any = np.show_config(mode="dicts")
    library = config.get("Build Dependencies", {}).get(kind, {})
    return bool(library.get("found")) and word in library["name"].lower()


def _onnxruntime_has(provider: str) -> bool:
    import onnxruntime

    return f"{provider}ExecutionProvider" in onnxruntime.get_available_providers()


def _cudnn() -> bool:
    from symserve.ops.gpu import has_cudnn

    return is_enabled("CUDA") and has_cudnn()


def _tensorrt() -> bool:
    from symserve.ops.driver import loads

    is_offered = is_enabled("CUDA") and _onnxruntime_has("Tensorrt")
    return is_offered and loads("libnvinfer.so.10", "nvinfer_10.dll")


def _cuda() -> bool:
    from symserve.ops.gpu import cuda_obstacle

    return not cuda_obstacle()


def _our_cpu() -> bool:
    from symserve.ops.loading import OUR_CPU

    return not OUR_CPU.obstacle()


def _our_cuda() -> bool:
    from symserve.ops.gpu import our_cuda

    return is_enabled("CUDA") and bool(find_spec("numba_cuda")) and not our_cuda(0).obstacle()


_PROBES: dict[str, Callable[[], bool]] = {
    "CUDA": _cuda,
    "CUDNN": _cudnn,
    "TENSORRT": _tensorrt,
    **{name: partial(_processor_has, names) for name, names in _PROCESSOR.items()},
    **{name: partial(_numpy_uses, "blas", word) for name, word in _BLAS.items()},
    "LAPACK": partial(_numpy_uses, "lapack", ""),
    "MKLDNN": partial(_onnxruntime_has, "Dnnl"),
    "OPENCV": lambda: bool(find_spec("cv2")),
    "SYMSERVE_CPU_PROVIDER": _our_cpu,
    "SYMSERVE_CUDA_PROVIDER": _our_cuda,
}
