"""From LLVM's text to an address in this process, by way of the cache on disk."""

import contextlib
import hashlib
import os
import tempfile
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from symserve.cache import cache_folder
from symserve.ops.abi import forever

_DIGEST_BYTES = 32
_lock = threading.RLock()
_loaded: dict[str, int] = {}


def native(identity: str, write: Callable[[], str]) -> int:
    """The address of `entry` in the module that `write` returns.

    identity: tells it from every other module. Our own source, LLVM and the processor are added.
    """
    with _lock:
        if identity not in _loaded:
            name = hashlib.sha256(f"{_fingerprint()} {identity}".encode()).hexdigest()
            code = cached(name, lambda: _compile(write()))
            library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            _loaded[identity] = forever(library.export_symbol("entry").link(_jit(), name))["entry"]
        return _loaded[identity]


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """A damaged file is made again, and a folder that cannot be written only costs time."""
    file = cache_folder("kernels") / name
    with contextlib.suppress(OSError):
        stored = file.read_bytes()
        digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(code).digest() == digest:
            return code
    code = make()
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            draft = Path(folder, name)
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(file)
    return code


def _compile(text: str) -> bytes:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = _machine().triple, str(_machine().target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # Kernels say themselves what is a vector and what is unrolled.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(_machine(), tuning)
    passes.getModulePassManager().run(module, passes)
    return _machine().emit_object(module)  # type: ignore[no-any-return]


def _processor() -> tuple[str, str]:
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@cache
def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*_processor(), reloc="pic", codemodel="small")


@cache
def _jit() -> llvm.LLJIT:
    _machine()
    return forever(llvm.create_lljit_compiler(use_jit_link=True))


@cache
def _fingerprint() -> str:
    digest = hashlib.sha256(f"{llvmlite.__version__} {_processor()}".encode())
    for file in sorted(Path(__file__).parents[1].rglob("*.py"), key=os.fspath):
        digest.update(file.read_bytes())
    return digest.hexdigest()
