"""The provider's life in a process, and what the machine reports."""

import json
import platform
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest
from onnx import helper

import symserve
from symserve import Session, SymserveError
from symserve.ops import abi
from tests.ops.samples import X, define_twice, model, python, unary
from tests.support import symserve_command


@pytest.mark.parametrize("number", abi.DTYPES)
def test_element_types_are_onnxs(number):
    dtype = helper.tensor_dtype_to_np_dtype(number)
    assert abi.DTYPES[number] == dtype
    symserve.operator("flip")(lambda x: x).numpy(lambda x: x[::-1])
    kind = helper.tensor_dtype_to_string(number).removeprefix("TensorProto.").lower()
    session = Session(model(f"({kind}[N] x) => ({kind}[N] y) {{ y = symserve.flip(x) }}"))
    got = session.run({"x": np.array([0, 1, 1], dtype)})["y"]
    assert (got.dtype, got.tolist()) == (dtype, [1, 1, 0])


def test_sessions_are_built_and_run_from_many_threads():
    define_twice()

    def use(turn):
        session = Session(unary("twice"), threads=1)
        assert len(session.claims) == 1
        return (session.run({"x": X + turn})["y"] == 2 * (X + turn)).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(use, range(40)))


LIFE = """
import gc, os, threading, numpy as np, symserve
from tests.ops.samples import define_twice, model
symserve.load_plugins(["examples/kernel/plugin.py"])
define_twice()
both = model('''(float[N,C] x) => (float[N,C] y) <float[N,C] a> {
    a = symserve.normalize(x) y = symserve.twice(a) }''')
kept = symserve.Session(both, threads=2)

def resident(first):
    for turn in range(first, first + 80):
        symserve.Session(both, threads=1).run({"x": np.ones((2, 2))})
        for width in range(1, 21):
            kept.run({"x": np.ones((turn, width), "f")})
    gc.collect()
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")

kept.run({"x": np.ones((500, 20))})
before = resident(1)
print(resident(81) - before)
"""


def test_memory_levels_off_and_the_process_ends_cleanly_with_a_session_alive():
    assert int(python(LIFE)) < 1 << 20


def test_a_standard_model_loads_neither_numba_nor_the_converter(tmp_path):
    file = tmp_path / "neg.onnx"
    file.write_bytes(model("(float[N] x) => (float[N] y) { y = Neg(x) }").SerializeToString())
    script = f"import sys, symserve; symserve.Session({str(file)!r}); print(*sys.modules)"
    assert not {"numba", "symserve.converter"} & set(python(script).split())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86's flags")
def test_processor_features_are_those_that_llvm_finds():
    flags = {name for name, is_present in llvm.get_host_cpu_features().items() if is_present}
    for name, spellings in {
        "CPU_SSE3": {"sse3"},
        "CPU_SSE4_2": {"sse4.2"},
        "CPU_SSE4A": {"sse4a"},
        "CPU_AVX2": {"avx2"},
        "CPU_FMA": {"fma"},
        "F16C": {"f16c"},
        "CPU_AVX512": {"avx512f"},
        "CPU_VNNI": {"avx512vnni", "avxvnni"},
        "CPU_BF16": {"avx512bf16"},
        "cpu_neon": {"neon"},
    }.items():
        assert symserve.features.is_enabled(name) == bool(flags & spellings), name


def test_features_are_listed_and_probed_only_when_asked_for():
    listed = json.loads(symserve_command("features", "--json").stdout)
    assert listed == symserve.features.probe()
    assert listed["SYMSERVE_CPU_PROVIDER"]
    rows = [line.split() for line in symserve_command("features").stdout.splitlines()]
    assert ["SYMSERVE_CPU_PROVIDER", "yes"] in rows
    with pytest.raises(SymserveError, match="no feature 'CAFFE'; expected CUDA"):
        symserve.features.is_enabled("CAFFE")
    script = "import sys, symserve; symserve.features.is_enabled('CPU_AVX2'); print(*sys.modules)"
    assert not {"llvmlite", "onnxruntime", "numpy"} & set(python(script).split())
