"""Plugins, from MXNet's `Custom` nodes to the command line."""

import ctypes
import json

import numpy as np
import onnx
import onnxruntime
import pytest

import symserve
from symserve import ConversionError, ModelError, Session, SymserveError, TensorType
from symserve.converter.inspection import inspect_checkpoint
from symserve.converter.options import Options
from symserve.ops import abi, loading, plugins, shim
from symserve.ops.abi import Api
from tests.ops.samples import X, define_twice, model, python, write_symbol
from tests.support import DIGITS, ROOT, assert_one_error, serving, symserve_command, tensor

DATA = ("null", "data", {}, [])
EXAMPLE = ROOT / "examples/kernel"


def test_a_custom_node_keeps_its_attributes_free_sizes_and_output_names(tmp_path):
    given = []

    @symserve.operator("softmax", outputs=["wide", "count"])  # no kin of MXNet's own softmax
    def widen(
        x, *, times: int, by=0.5, on=False, sizes: tuple[float, ...] = (), label, n: int | None = 1
    ):
        rows, columns = x.shape
        return TensorType((rows * times, columns), x.dtype), TensorType([1], "int32")

    @widen.numpy
    def _(x, **attributes):
        given.append(attributes)
        return np.tile(x, (attributes["times"], 1)), np.array([len(x)])

    attrs = {
        "times": "2L",
        "by": "0.1",
        "on": "True",
        "sizes": "(1, 2.5)",
        "label": "7",
        "n": "None",
    }
    nodes = DATA, ("Custom", "c", attrs | {"op_type": "softmax"}, [0]), ("relu", "r", {}, [1])
    file = write_symbol(tmp_path, *nodes, heads=[[2, 0, 0], [1, 1, 0]])
    converted = symserve.convert(file, shapes={"data": ("N", 3)})
    onnx.checker.check_model(converted, full_check=True)
    session = Session(converted)
    assert session.outputs["r_output"].shape == ("2*N", 3)
    got = session.run({"data": X})
    assert (got["r_output"] == np.tile(X.clip(0), (2, 1))).all()
    assert got["c_count"].tolist() == [5]
    assert given[-1] == {
        "times": 2,
        "by": 0.1,
        "on": True,
        "sizes": (1, 2.5),
        "label": "7",
        "n": None,
    }


@pytest.mark.parametrize(
    ("op_type", "attrs", "cause"),
    [
        ("absent", {}, r"unsupported operator Custom \(absent\) at 'c' \(load the plugin"),
        ("twice", {"by": "3"}, "the attribute 'by' is not supported"),
        ("compares", {}, "the rule of compares: TypeError.*give one with --shape"),
        ("forgets", {}, "its lowering returned None"),
        ("misspells", {}, "its lowering failed: AttributeError"),
    ],
)
def test_a_custom_node_that_cannot_be_converted_says_why(op_type, attrs, cause, tmp_path):
    define_twice()
    symserve.operator("compares")(lambda x: TensorType([max(x.shape)]))
    symserve.lowering("Custom:forgets")(lambda g, x: None)
    symserve.lowering("Custom:misspells")(lambda g, x: x.shap)
    file = write_symbol(tmp_path, DATA, ("Custom", "c", attrs | {"op_type": op_type}, [0]))
    with pytest.raises(ConversionError, match=cause):
        symserve.convert(file, shapes={"data": ("N", 3)})


def test_sockeyes_operators_become_standard_onnx(tmp_path):
    symserve.load_plugins([ROOT / "examples/sockeye/plugin.py"])
    file = write_symbol(
        tmp_path,
        DATA,
        ("Custom", "a", {"op_type": "variable_length_bias", "max_length": "3"}, [0]),
        ("Custom", "b", {"op_type": "auto_regressive_bias", "length": "2"}, []),
        ("Custom", "c", {"op_type": "positional_encodings", "length": "2", "depth": "4"}, []),
        heads=[[1, 0, 0], [2, 0, 0], [3, 0, 0]],
    )
    converted = symserve.convert(file, shapes={"data": ["N"]}).SerializeToString()
    plain = onnxruntime.InferenceSession(converted, providers=[loading.CPU])
    a, b, c = plain.run(None, {"data": np.float32([1, 3])})
    assert (a.tolist(), b.tolist()) == ([[0, -1e8, -1e8], [0, 0, 0]], [[[0, -1e8], [0, 0]]])
    np.testing.assert_allclose(c[0, 1], [*np.sin([1, 0.01]), *np.cos([1, 0.01])], 1e-6)


@pytest.fixture
def digits(tmp_path):
    """The example, with a custom operator that changes nothing after its first convolution."""
    symserve.operator("same", batched=["x"])(lambda x: x).numpy(lambda x: x)
    symbol = json.loads((DIGITS / "digits-symbol.json").read_text())
    nodes = symbol["nodes"]
    reader = next(node for node in nodes if node["op"] == "Activation")
    nodes.append({"op": "Custom", "name": "same", "attrs": {"op_type": "same"}})
    nodes[-1]["inputs"], reader["inputs"] = reader["inputs"], [[len(nodes) - 1, 0, 0]]
    (tmp_path / "digits-symbol.json").write_text(json.dumps(symbol))
    (tmp_path / "digits-0030.params").symlink_to(DIGITS / "digits-0030.params")
    return tmp_path


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({}, 1e-5),
        ({"layout": "off", "optimize": False}, 1e-5),
        ({"precision": "float16"}, 0.02),
        ({"precision": "int8", "calibration": DIGITS / "samples.npz"}, 0.2),
    ],
)
def test_an_operator_survives_the_passes_and_lower_precisions(digits, options, error):
    with np.load(DIGITS / "expected.npz") as recorded:
        data, expected = recorded["in:data"], recorded["out:0"]
    onnx.save(symserve.convert(digits, **options), file := digits / "once.onnx")
    for converted in (file, *[symserve.convert(file)] * (not options)):
        session = Session(converted)
        assert "numpy" in [claim.selector for claim in session.claims]
        np.testing.assert_allclose(*session.run({"data": data}).values(), expected, atol=error)


def test_the_monitor_sees_an_operators_output(digits):
    session = Session(symserve.convert(digits, optimize=False))
    monitor = symserve.Monitor(1, pattern="same_output")
    monitor.install(session)
    monitor.tic()
    session.run({"data": np.ones((2, 1, 8, 8))})
    ((_, name, value),) = monitor.toc()
    assert name == "same_output"
    assert value > 0


def test_an_operator_runs_in_an_mxnet_loop(tmp_path):
    define_twice()
    body = json.loads(
        write_symbol(tmp_path, DATA, ("Custom", "c", {"op_type": "twice"}, [0])).read_text()
    )
    attrs = {"num_args": "2", "num_outputs": "1", "num_out_data": "1", "in_data_locs": "[0]"}
    attrs |= {"in_state_locs": "[]", "remain_locs": "[]"}
    symbol = json.loads(write_symbol(tmp_path, DATA, ("_foreach", "each", attrs, [0])).read_text())
    symbol["nodes"][1]["subgraphs"] = [body]
    (file := tmp_path / "model-symbol.json").write_text(json.dumps(symbol))
    session = Session(symserve.convert(file, shapes={"data": ("N", 3)}))
    assert (next(iter(session.run({"data": X}).values())) == 2 * X).all()


def test_the_commands_take_plugins_and_say_when_one_is_missing(tmp_path):
    file, plugin = tmp_path / "unit.onnx", ("--plugin", EXAMPLE / "plugin.py")
    inputs = "--inputs", EXAMPLE / "inputs.json"
    (obstacle,) = inspect_checkpoint(EXAMPLE, Options())[0].obstacles  # at its very first layer
    assert "Custom (normalize)" in obstacle
    assert symserve_command("convert", EXAMPLE, "-o", file, *plugin).returncode == 0
    assert_one_error(symserve_command("run", file, *inputs), "operator normalize", "--plugin")
    result = json.loads(symserve_command("run", file, *inputs, *plugin).stdout)
    np.testing.assert_allclose(result["unit_output"], [[0.6, 0.8], [0, 1]], 1e-6)
    report = json.loads(symserve_command("inspect", file, "--json", *plugin).stdout)
    assert report["providers"][0] == {
        "provider": "SymserveCPUExecutionProvider",
        "selector": "kernel",
        "nodes": [{"name": "unit/normalize", "op": "normalize"}],
    }
    assert "it does not load here" in symserve_command("inspect", file).stdout


def test_the_server_converts_and_runs_a_checkpoint_with_a_plugin():
    request = {"inputs": [tensor("data", "FP32", [1, 2], [3, 4])]}
    with serving(EXAMPLE, "--plugin", EXAMPLE / "plugin.py") as server:
        status, reply = server.infer("kernel", request)
    assert status == 200
    np.testing.assert_allclose(reply["outputs"][0]["data"], [0.6, 0.8], 1e-6)


def test_an_installed_package_brings_its_plugin(tmp_path):
    (tmp_path / "unit.py").write_text((EXAMPLE / "plugin.py").read_text())
    (facts := tmp_path / "unit-1.dist-info").mkdir()
    (facts / "METADATA").write_text("Name: unit\nVersion: 1\n")
    (facts / "entry_points.txt").write_text("[symserve.plugins]\nunit = unit\n")
    script = "import symserve; print(symserve.convert('examples/kernel').graph.node[0].op_type)"
    assert python(script, PYTHONPATH=tmp_path) == "normalize\n"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.py", "\nimport absent", "a.py, line 2: ModuleNotFoundError"),
        ("a.py", "def f(:", "SyntaxError.*line 1"),
        ("a.py", "raise SystemExit(0)", "line 1: SystemExit"),
        ("a.py", "import symserve\n@symserve.operator\ndef f(x): ...", "needs a name"),
        ("a.so", "text", "neither a .py file nor a library"),
    ],
)
def test_a_faulty_plugin_is_one_error(name, text, cause, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(SymserveError, match=cause):
        symserve.load_plugins([tmp_path / name])


def test_a_plugin_is_read_once_as_any_editor_saves_it(tmp_path):
    text = '\ufeffimport symserve\r\n\r\nsymserve.operator("é")(lambda x: x)\r\n'
    (file := tmp_path / "My Plugin.PY").write_bytes(text.encode())
    symserve.load_plugins([file, str(file)])
    assert "é" in symserve.ops.custom.definition.OPERATORS


def test_a_native_library_of_operators_loads():
    def compute(_kernel, context):
        x = abi.tensor_view(Api.KernelContext_GetInput.get(context, 0))
        y = Api.KernelContext_GetOutput.get(context, 0, (ctypes.c_int64 * 2)(*x.shape), 2)
        abi.tensor_view(y)[...] = 3 * x

    def register(options, _base):
        add_domain = abi._function(abi.word(Api.table(), 28), 2)
        return add_domain(options, domain)

    text = "(float[N,3] x) => (float[N,3] y) { y = other.Triple(x) }"
    with pytest.raises(ModelError, match="needs the operator other:Triple, which is not loaded"):
        Session(model(text))
    ones = "GetInputType GetInputTypeCount GetOutputType GetOutputTypeCount"
    zeros = "GetExecutionProviderType KernelDestroy GetInputCharacteristic GetInputMemoryType"
    triple = abi.OrtCustomOp(
        **dict.fromkeys(ones.split(), abi.returning(1)),
        **dict.fromkeys([*zeros.split(), "GetOutputCharacteristic"], abi.nothing()),
        GetName=abi.returning("Triple"),
        CreateKernelV2=lambda _self, _api, _info, out: abi.put(out, 1),
        KernelComputeV2=compute,
    )
    domain = Api.CreateCustomOpDomain.get(b"other")
    Api.CustomOpDomain_Add(domain, abi.address_of(abi.forever(triple)))
    symserve.load_plugins([shim.library(RegisterCustomOps=abi.callback(register))])
    assert len(plugins.LIBRARIES) == 1
    assert (Session(model(text)).run({"x": X})["y"] == 3 * X).all()
