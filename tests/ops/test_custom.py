"""Custom operators in sessions."""

import ctypes
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import symserve
from symserve import InputError, ModelError, Session, TensorType
from symserve.ops import execution_provider
from symserve.runtime.rows import examine
from tests.ops.samples import (
    PICK,
    PICKED,
    PLACES,
    X,
    define_pick,
    define_twice,
    model,
    python,
    unary,
)
from tests.support import ROOT


def test_a_kernel_takes_attributes_constants_and_several_ends():
    define_pick()
    session = Session(model(PICK))
    assert "SymserveCPUExecutionProvider" in session.providers
    np.testing.assert_allclose(session.run({"x": X, "at": PLACES})["y"], PICKED, 1e-6)
    assert session.run({"x": X[:0], "at": PLACES[:0]})["y"].shape == (0,)
    totals = Session(model(PICK.replace("=> (float[N] y)", "=> (double[N] total, float[N] y)")))
    for _ in range(2):  # outputs start as zeros, though their memory is used again
        got = totals.run({"x": X, "at": PLACES})["total"]
        np.testing.assert_allclose(got, -X.sum(1), 1e-6)


def test_runs_share_a_kernel_and_each_gets_its_own_error():
    define_pick()
    session = Session(model(PICK), threads=3)

    def run(turn):
        x, at = np.tile(X, (1000 + turn, 1)), np.tile(PLACES, 1000 + turn)
        if turn % 3:
            got = session.run({"x": x, "at": at})["y"]
            np.testing.assert_allclose(got, np.tile(PICKED, 1000 + turn), 1e-6)
            return
        at[-2] = 3 + turn if turn % 2 else -1
        cause = f"IndexError: index {3 + turn} is out" if turn % 2 else "ValueError: a place is neg"
        with pytest.raises(InputError, match=f"input: pick: {cause}"):
            session.run({"x": x, "at": at})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(300)))


def test_a_kernel_runs_on_onnxruntimes_threads_without_the_gil():
    has_gil, thread = ctypes.pythonapi["PyGILState_Check"], ctypes.CDLL(None).pthread_self
    has_gil = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.cast(has_gil, ctypes.c_void_p).value)
    thread.argtypes, thread.restype = (), ctypes.c_int64
    probe = symserve.operator("probe")(lambda x: TensorType(x.shape, "int64"))

    @probe.kernel
    def _(index, x, y):
        y[index] = 0 if has_gil() else thread()

    session = Session(model("(float[N] x) => (int64[N] y) { y = symserve.probe(x) }"), threads=2)
    seen = set()
    for _ in range(5000):
        seen |= set(np.unique(session.run({"x": np.ones(100_000)})["y"]).tolist())
        if len(seen) > 1:
            break
    assert len(seen - {0}) == len(seen) == 2
    assert threading.get_ident() in seen


@pytest.mark.parametrize("shape", [(), (2, 3, 4)])
def test_a_kernel_meets_each_index_once(shape):
    @symserve.operator("same")(lambda x: x).kernel
    def _(index, x, y):
        y[index] += x[index]

    x = np.arange(1, 1 + np.prod(shape)).reshape(shape)
    session = Session(unary("same", ",".join(map(str, shape))) if shape else model(SCALAR))
    assert (session.run({"x": x})["y"] == x).all()


SCALAR = "(float x) => (float y) { y = symserve.same(x) }"


def writes_its_input(index, x, y):
    x[index] = 0


def prints(index, x, y):
    print(index)


def is_not_numeric(index, x, y):
    y[index] = threading.get_ident()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (writes_its_input, "cannot compile its kernel for the CPU.*readonly"),
        (prints, "prints calls print"),
        (is_not_numeric, r"cannot compile its kernel.*test_custom.py\", line \d+"),
        (lambda index, x: None, "must take an index, 1 inputs, 1 outputs"),
    ],
)
def test_a_faulty_kernel_is_explained(body, cause):
    symserve.operator("faulty")(lambda x: x).kernel(body)
    with pytest.raises(ModelError, match=f"faulty: .*{cause}"):
        Session(unary("faulty"))


@pytest.mark.parametrize(
    ("rule", "body", "cause"),
    [
        (lambda x: 1 // 0, abs, "ZeroDivisionError"),
        (lambda x: x.shape, abs, r"its rule returned \(5, 3\), not 1 TensorType"),
        (lambda x: TensorType([-1]), abs, r"\[-1\] is not a shape"),
        (lambda x: TensorType(x.shape, "f8"), abs, r"gives float64 \[5, 3\], but the model"),
        (lambda x: TensorType([5, 4]), abs, r"gives float32 \[5, 4\], but the model"),
        (lambda x: x, lambda x: x.T, r"returned shape \[3, 5\]"),
        (lambda x: x, lambda x: (x, x), "returned 2 arrays, not 1"),
        (lambda x: x, lambda x: x * 1j, "Cannot cast"),
        (lambda x: x, lambda x: {}["absent"], "KeyError: 'absent'"),
    ],
)
def test_errors_of_rules_and_numpy_bodies_reach_the_caller(rule, body, cause):
    symserve.operator("faulty")(rule).numpy(body)
    with pytest.raises(InputError, match=f"faulty: .*{cause}"):
        Session(unary("faulty")).run({"x": X})


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("absent", "it needs the operator absent, which is not loaded.*--plugin FILE"),
        ("scaled", "scaled: the attribute 'by' is missing"),
        ('scaled<by = "much">', "the attribute 'by': Expected `float`"),
        ("scaled<by = 1.0, so = 2>", "it has no attribute 'so'"),
        ("bare", "bare: it has no body"),
    ],
)
def test_a_node_that_does_not_suit_fails_the_load(node, cause):
    @symserve.operator("scaled")
    def scaled(x, *, by: float):
        return x

    scaled.numpy(lambda x, by: x * by)
    symserve.operator("bare")(lambda x: x)
    with pytest.raises(ModelError, match=cause):
        Session(unary(node))


def test_a_model_must_state_the_type_of_an_operators_result():
    define_twice()
    with pytest.raises(ModelError, match="must state its type"):
        Session(model("(float[N] x) => (float[N] y) { a = symserve.twice(x) y = Neg(a) }"))


def test_functions_of_other_modules_are_checked_too():
    helpers = types.ModuleType("helpers")
    helpers.after = lambda x, index, by=1: x[index[0], index[1] + by]

    @symserve.operator("shifted")(lambda x: x).kernel
    def _(index, x, y):
        y[index] = helpers.after(x, index)

    with pytest.raises(InputError, match="IndexError: index 3 is out of bounds for axis 1"):
        Session(unary("shifted")).run({"x": X})


def test_a_name_is_taken_once():
    define_twice()
    with pytest.raises(ModelError, match="already an operator called twice"):
        define_twice()


def test_a_numpy_body_may_change_its_inputs_and_decide_its_size():
    @symserve.operator("positive")(lambda a, b: TensorType([None], a.dtype)).numpy
    def _(a, b):
        a *= 0
        return b[b > 0]

    x, text = X.copy(), "(float[N,3] x) => (float[M] y) { y = symserve.positive(x, x) }"
    assert (Session(model(text)).run({"x": x})["y"] == X[X > 0]).all()
    assert (x == X).all()


@pytest.mark.parametrize("optimize", [False, True])
def test_operators_run_in_loops_and_on_constants(optimize):
    define_twice()
    define_pick()
    text = """(float[N,3] x, int64[N] at) => (float[N,3] y, float[3,N] rows)
    <int64 turns = {3}, float[1] c = {2}, float[1] k, float[N,3] dead> {
        k = symserve.twice(c)
        dead = symserve.twice(x)
        y, rows = Loop(turns, , x) <body = body (int64 i, bool go, float[N,3] s)
            => (bool more, float[N,3] t, float[N] p) <double[N] total, float[1] c2> {
            more = Identity(go)
            t = symserve.twice(s)
            c2 = symserve.twice(c)
            both = Add(c2, k)
            p, total = symserve.pick<scale = [1, 1]>(s, at, both)
        }>
    }"""
    got = Session(model(text), optimize=optimize).run({"x": X, "at": PLACES})
    assert (got["y"] == 8 * X).all()
    np.testing.assert_allclose(got["rows"], np.outer([1, 2, 4], X[range(5), PLACES]) + 8, 1e-5)


def test_only_what_declares_its_rows_apart_is_batched():
    define_pick()
    define_twice()
    assert examine(Session(model(PICK))).batching_obstacle is None
    assert "twice is not known" in examine(Session(unary("twice"))).batching_obstacle
    steered = PICK.replace("(a, at, k)", "(a, at, first)").replace(
        "p, total =", "first = ReduceMax<keepdims = 0>(x, one) p, total ="
    )
    steered = steered.replace("float[1] k = {4}", "int64[1] one = {1}")
    assert "input values steer pick" in examine(Session(model(steered))).batching_obstacle


def test_where_the_providers_cannot_load_standard_models_still_run():
    script = """
import sys, numpy as np, onnxruntime, pytest, symserve
from tests.ops.samples import X, define_twice, model, unary
from symserve.ops import execution_provider
execution_provider.sys = type("sys", (), {"platform": "darwin"})
digits = symserve.Session(symserve.convert("examples/digits"))
assert digits.providers == ["CPUExecutionProvider"] and not digits.warm_up_error
assert not symserve.features.is_enabled("SYMSERVE_CPU_PROVIDER")
define_twice()
with pytest.raises(symserve.ModelError, match="needs the custom operator twice, but .* Linux"):
    symserve.Session(unary("twice"))
assert "numba" not in sys.modules
"""
    python(script)


def test_an_onnxruntime_without_the_interface_is_not_asked_for_it(monkeypatch):
    monkeypatch.setattr(execution_provider.onnxruntime, "__version__", "1.23.2")
    assert "lacks version 24" in execution_provider.Provider("Unregistered").obstacle()


CACHED = """
import sys, numpy as np, symserve
from tests.ops.samples import X, unary
sys.path.insert(0, {folder!r})
sys.dont_write_bytecode = True
symserve.load_plugins([{folder!r} + "/plugin.py"])
assert "numba" not in sys.modules
from symserve.ops.custom import cpu
compile_ = cpu._compile
cpu._compile = lambda kernel: print("compiled") or compile_(kernel)
session = symserve.Session(unary("times"))
print(session.run({{"x": np.ones((1, 3))}})["y"][0, 0])
try:
    session.run({{"x": np.zeros((1, 3))}})
except symserve.InputError as error:
    print("ValueError: got 0" in str(error))
"""
TIMES = """
import factors, symserve
@symserve.operator("times")(lambda x: x).kernel
def _(index, x, y):
    if x[index] == 0:
        raise ValueError(f"got {int(x[index])}")
    y[index] = x[index] * factors.FACTOR
"""


def test_compiled_code_is_kept_until_what_it_was_made_from_changes(tmp_path):
    def run(factor, cache):
        (tmp_path / "factors.py").write_text(f"FACTOR = {factor}")
        return python(CACHED.format(folder=str(tmp_path)), SYMSERVE_CACHE_DIR=cache).split()

    (tmp_path / "plugin.py").write_text(TIMES)
    assert run(2, tmp_path / "cache") == ["compiled", "2.0", "True"]
    assert run(2, tmp_path / "cache") == ["2.0", "True"]
    assert run(3, tmp_path / "cache") == ["compiled", "3.0", "True"]


def test_a_kernel_needs_nowhere_to_write(monkeypatch):
    monkeypatch.setenv("SYMSERVE_CACHE_DIR", str(ROOT / "README.md"))  # not even root can
    symserve.load_plugins([ROOT / "examples/kernel/plugin.py"])
    got = Session(unary("normalize")).run({"x": X})["y"]
    np.testing.assert_allclose(got, X / np.linalg.norm(X, axis=1, keepdims=True), 1e-6)
