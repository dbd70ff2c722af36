"""No pass changes a result, and each leaves no more behind than it should."""

from itertools import combinations

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import symserve
from symserve.converter import passes
from symserve.converter.inspection import inspect_onnx
from symserve.converter.layers import following_layers
from symserve.converter.onnx_source import infer_shapes
from symserve.converter.passes import permutation
from symserve.converter.passes.layout import CHANNELS_LAST_DOMAIN, optimize_layout
from symserve.converter.passes.min_cut import source_side
from symserve.metadata import Metadata, Place
from symserve.runtime.rows import examine
from tests.converter.random_graphs import RandomGraph
from tests.support import DIGITS, SHARED_MODELS, count, model, needs_shared

SEEDS = st.integers(0, 2**32)
ORDERS = st.integers(0, 5).flatmap(
    lambda rank: st.tuples(*[st.permutations(range(rank)).map(tuple)] * 2)
)


def run(proto, feed):
    """Without onnxruntime's own rewriting, which could hide a fault or add one."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return dict(
        zip((output.name for output in proto.graph.output), session.run(None, feed), strict=True)
    )


def assert_close(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        scale = max(1, np.abs(array).max(initial=0))
        np.testing.assert_allclose(actual[name], array, rtol=1e-3, atol=1e-4 * scale, strict=True)


def optimized(proto, steps):
    graph = ir.from_proto(proto)
    infer_shapes(graph)
    with following_layers(graph):
        passes.optimize(graph, passes=steps)
    return ir.to_proto(graph)


@pytest.fixture
def convert(tmp_path):
    def through_file(proto, **options):
        onnx.save(proto, tmp_path / "model.onnx")
        result = symserve.convert(tmp_path / "model.onnx", **options)
        onnx.checker.check_model(result, full_check=True)
        return result

    return through_file


@given(ORDERS)
def test_the_algebra_is_numpys(orders):
    a, b = orders
    x = np.arange(2 ** len(a)).reshape([2] * len(a))
    assert (x.transpose(a).transpose(b) == x.transpose(permutation.compose(a, b))).all()
    assert permutation.is_identity(permutation.compose(a, permutation.reverse(a)))
    common, rests = permutation.factor_common(orders)
    assert [permutation.compose(common, rest) for rest in rests] == [a, b]
    layout = "NCDHW"[: len(a)]
    assert permutation.between(layout, "".join(permutation.apply(a, layout))) == a


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6), st.integers(1, 5)), max_size=20))
def test_the_cut_is_the_least_of_all_cuts(edges):
    def capacity(side):
        return sum(weight for start, end, weight in edges if start in side and end not in side)

    sides = ({0, *others} for size in range(6) for others in combinations(range(1, 6), size))
    best = min(sides, key=lambda side: (capacity(side), len(side)))
    assert source_side(edges, 0, 6) == best


@pytest.mark.parametrize("step", dict.fromkeys(passes.PIPELINE), ids=lambda step: step.run.__name__)
@settings(max_examples=100)
@given(SEEDS)
def test_no_pass_changes_a_result(step, seed):
    graph = RandomGraph(seed)
    original, feed = graph.model(), graph.feed(2)
    assert_close(run(optimized(original, (step,)), feed), run(original, feed))


@settings(max_examples=1000)
@given(SEEDS)
def test_the_pipeline_keeps_results_and_finds_every_layer_that_it_claims(seed):
    graph = RandomGraph(seed)
    original, feed = graph.model(), graph.feed(5)
    onnx.helper.set_model_props(
        original, Metadata(layers={n: Place(n) for n in graph.shapes}).properties()
    )
    result = optimized(original, passes.PIPELINE)
    onnx.checker.check_model(result, full_check=True)
    assert_close(run(result, feed), run(original, feed))

    places = Metadata.read({p.key: p.value for p in result.metadata_props}).layers
    places = {name: place for name, place in places.items() if place}
    for proto, names in ((original, places), (result, {place.value for place in places.values()})):
        del proto.graph.output[:]
        proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    values = run(result, feed)
    found = {
        name: values[p.value].transpose(p.axes) if p.axes else values[p.value]
        for name, p in places.items()
    }
    assert_close(found, run(original, feed))


def with_channels_first_operators(proto):
    """Spell out each channels-last operator, so that the CPU can run it."""
    nodes = []
    for node in proto.graph.node:
        if node.domain != CHANNELS_LAST_DOMAIN:
            nodes.append(node)
            continue
        node.domain, (source, result) = "", (node.input[0], node.output[0])
        node.input[0], node.output[0] = f"{result}:in", f"{result}:out"
        nodes += [
            onnx.helper.make_node("Transpose", [source], node.input[:1], perm=[0, 3, 1, 2]),
            node,
            onnx.helper.make_node("Transpose", node.output, [result], perm=[0, 2, 3, 1]),
        ]
    graph = onnx.helper.make_graph(
        nodes, "", proto.graph.input, proto.graph.output, proto.graph.initializer
    )
    return onnx.helper.make_model(graph, ir_version=10, opset_imports=proto.opset_import[:1])


CHANNELS_LAST = (passes.Pass("", lambda edit: optimize_layout(edit, target="NHWC")),)


@settings(max_examples=200)
@given(SEEDS)
def test_a_channels_last_target_changes_no_result(seed):
    graph = RandomGraph(seed)
    original, feed = graph.model(), graph.feed(2)
    result = with_channels_first_operators(optimized(original, CHANNELS_LAST))
    assert_close(run(result, feed), run(original, feed))


def test_a_channels_last_target_leaves_no_transpose_within_a_network():
    result = optimized(symserve.convert(DIGITS, shapes={"data": ("N", 1, 8, 8)}), CHANNELS_LAST)
    assert {n.domain for n in result.graph.node if n.op_type == "Conv"} == {CHANNELS_LAST_DOMAIN}
    assert count(result, "Transpose") == 0  # the input has one channel, and the dense layer adapts


TO_LAST, TO_FIRST = "Transpose<perm = [0, 2, 3, 1]>", "Transpose<perm = [0, 3, 1, 2]>"
CONSTANTS = """<
    float[2, 2, 1, 1] w = {1, 2, 3, 4}, float[2, 2, 1, 1] v = {4, 3, 2, 1}, float[2] pair = {2, 3},
    float[2, 1, 1] scale = {2, 3}, float[2, 1, 1] naught = {0, 0}, float[8, 1] dense = {1, 2, 3, 4, 5, 6, 7, 8},
    int64[8] around = {0, 0, 1, 1, 0, 0, 1, 1}, int64[4] many = {1, 1, 90, 90}, int64[1] last = {-1}, int64[1] zero = {0},
    float half = {0.5}, float one = {1}, float two = {2}, float three = {3}, float six = {6},
    float root = {1.4142135}, float tiny = {1e-12}
>"""


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (f"a = {TO_LAST}(x) b = Mul(a, pair) c = Softmax(b) y = {TO_FIRST}(c)", "Mul Softmax"),
        (f"a = {TO_LAST}(x) y = {TO_LAST}(a)", "Transpose"),
        (
            f"a = {TO_LAST}(x) b = Relu(a) c = Tanh(a) d = Concat<axis = 3>(b, c) y = {TO_FIRST}(d)",
            "Relu Tanh Concat",
        ),
        (f"a = {TO_LAST}(x) b = Flatten(a) y = MatMul(b, dense)", "Reshape MatMul"),
        # A transpose goes to where the tensor is small.
        (f"a = Tile(x, many) b = Relu(a) y = {TO_LAST}(b)", "Transpose Tile Relu"),
        (
            "a = Conv(x, w) b = BatchNormalization(a, pair, pair, pair, pair) y = Mul(b, scale)",
            "Conv",
        ),
        ("a = Sub(x, scale) b = Div(a, three) y = Conv(b, w)", "Conv"),
        # Padding is not shifted, so only the scale may go.
        ("a = Sub(x, scale) b = Div(a, three) c = Pad(b, around) y = Conv(c, w)", "Sub Conv"),
        ("a = Pad(x, around, one) y = Conv(a, w)", "Pad Conv"),
        ("a = Conv(x, w) b = Mul(a, scale) y = Add(a, b)", "Conv Mul Add"),
        ("a = Conv(x, w) y = Mul(a, pair)", "Conv Mul"),
        ("z = Sub(one, one) a = Max(x, z) y = Min(a, half)", "Clip"),
        ("a = Max(x, one) y = Min(a, half)", "Clip Clip"),
        ("a = Relu(x) b = Relu(x) c = Add(a, naught) y = Mul(c, b)", "Relu Mul"),
        ("a = Relu(x) b = Add(a, tiny) y = Log(b)", "Relu Add Log"),
        ("a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)", "Gelu"),
        (
            "a = Div(x, two) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)",
            "Div Erf Add Mul Mul",
        ),
        ("z = Sub(one, one) a = Add(x, three) b = Clip(a, z, six) y = Div(b, six)", "HardSigmoid"),
        ("z = Sub(one, one) a = Add(x, three) b = Clip(a, z) y = Div(b, six)", "Add Clip Div"),
        (
            "m = ReduceMean(x, last) c = Sub(x, m) s = Pow(c, two) u = ReduceMean(s, last) "
            "e = Add(u, half) d = Sqrt(e) n = Div(c, d) g = Mul(n, pair) y = Add(g, pair)",
            "LayerNormalization",
        ),
        (
            "s = Shape(x) n = Gather(s, zero) t = Concat<axis = 0>(n, last) y = Reshape(x, t)",
            "Reshape",
        ),
    ],
)
def test_what_is_left(body, left, tmp_path):
    original = model(f"(float[N, 2, 2, 2] x) => (float[] y) {CONSTANTS} {{ {body} }}")
    onnx.save(original, tmp_path / "model.onnx")
    result = symserve.convert(tmp_path / "model.onnx")
    assert " ".join(node.op_type for node in result.graph.node) == left
    feed = {"x": np.random.default_rng(0).normal(size=(3, 2, 2, 2)).astype(np.float32)}
    assert_close(run(result, feed), run(original, feed))


def with_weights(text, **shapes):
    proto, random = model(text), np.random.default_rng(0)
    for name, shape in shapes.items():
        weight = random.normal(size=shape).astype(np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return proto


def test_prelu_is_unfolded_exactly_unless_tuning_is_off(convert):
    original = with_weights(
        "(float[N, 8, H, W] x) => (float[N, 8, H, W] y) { y = PRelu(x, a) }", a=(8, 1, 1)
    )
    x = np.resize(np.float32([-2.5, 0, 1e-30, 7, np.inf, -np.inf, np.nan]), (2, 8, 3, 5))
    tuned = convert(original)
    assert (count(tuned, "PRelu"), count(convert(original, tune=False), "PRelu")) == (0, 1)
    np.testing.assert_array_equal(
        symserve.Session(tuned).run({"x": x})["y"], run(original, {"x": x})["y"]
    )


def test_a_tuned_transformer_layer_keeps_its_results_and_its_batching(convert):
    body = "a = MatMul(x, w) c = Add(b, a) d = Add(c, x) y = LayerNormalization(d, b)"
    original = with_weights(
        f"(float[N, T, 512] x) => (float[N, T, 512] y) {{ {body} }}", w=(512, 512), b=512
    )
    feed = {"x": np.random.default_rng(1).normal(size=(2, 5, 512)).astype(np.float32)}
    tuned = convert(original)
    assert [count(tuned, op) for op in ("MatMul", "Add", "Conv")] == [0, 0, 1]
    assert_close(symserve.Session(tuned).run(feed), run(original, feed))
    assert examine(symserve.Session(tuned)).batching_obstacle is None


def test_an_onnx_file_whose_results_would_change_is_refused(convert, monkeypatch):
    def sabotage(edit):
        next(edit.nodes("Relu")).op_type = "Neg"
        return 1

    monkeypatch.setattr(passes, "PIPELINE", (passes.Pass("", sabotage),))
    with pytest.raises(symserve.ConversionError, match="changed its results"):
        convert(model("(float[N, 9] x) => (float[N, 9] y) { y = Relu(x) }"))


def test_random_nodes_are_not_merged(convert):
    text = "(float[9] x) => (float[9] y) { a = RandomUniformLike(x) b = RandomUniformLike(x) y = Sub(a, b) }"
    assert count(convert(model(text)), "RandomUniformLike") == 2


def test_an_exporters_axis_names_are_kept_but_not_trusted(convert):
    text = "(float[n, 2] a, float[n, 2] b) => (float[n, 2] y) { s = Shape(b) y = Expand(a, s) }"
    result = convert(model(text, opset=13))
    assert (result.graph.input, result.graph.output) == (
        model(text).graph.input,
        model(text).graph.output,
    )
    assert run(result, {"a": np.ones((1, 2), "f"), "b": np.ones((3, 2), "f")})["y"].shape == (3, 2)


def test_an_old_opset_keeps_its_meaning(convert):
    original = model("(float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax(x) }", opset=9)
    feed = {"x": np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)}
    assert_close(run(convert(original), feed), run(original, feed))


LOOP = "y, z = Loop(turns, , x, x) <body = body (int64 i, bool go, {}) => (bool on, float[] a, float[] b) {{ on = Identity(go) {} }}>"


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        # A body's inputs are not the graph's, and their stated sizes may be stale.
        (21, LOOP.format("float[N, 8, 5, 5] g, float[] h", "a = PRelu(g, slope) b = Neg(h)")),
        (21, LOOP.format("float[1, 8, 5, 5] g, float[] h", "s = Shape<end = 1>(g) f = Cast<to = 1>(s) a = Add(g, f) b = Neg(h)")),
        (21, "s = SequenceConstruct(slope, slope) t = SequenceInsert(s, x) y = SequenceAt(t, turns)"),
        (11, "p = MaxPool<kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x) f = Flatten(p) y = Unsqueeze<axes = [1, 2]>(f)"),
        (11, 'y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn", nearest_mode = "floor">(x, scales, scales)'),
    ],
)  # fmt: skip
def test_what_other_exporters_write(opset, body, convert):
    constants = "<int64 turns = {2}, float[4] scales = {1, 1, 0.5, 2.5}>"
    original = with_weights(
        f"(float[N, 8, 5, 5] x) => (float[A, B, C, D] y) {constants} {{ {body} }}", slope=(8, 1, 1)
    )
    original.opset_import[0].version = opset
    feed = {"x": np.random.default_rng(0).normal(size=(3, 8, 5, 5)).astype(np.float32)}
    assert_close(run(convert(original), feed), run(original, feed))


def test_a_dense_layer_still_takes_a_selection_that_is_empty(convert):
    body = "c = Compress<axis = 0>(x, keep) y = MatMul(c, w)"
    original = with_weights(
        f"(float[N, T, 512] x, bool[N] keep) => (float[M, T, 512] y) {{ {body} }}", w=(512, 512)
    )
    feed = {"x": np.ones((1, 2, 512), "f"), "keep": np.array([False])}
    assert run(convert(original), feed)["y"].shape == (0, 2, 512)


def test_a_model_with_maps_is_inspected_but_not_optimized(convert, tmp_path):
    text = "(float[N, 2] x) => (seq(map(int64, float[])) y) { y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(x) }"
    with pytest.raises(symserve.ConversionError, match="zipmap=False"):
        convert(model(text))
    assert [layer.op for layer in inspect_onnx(tmp_path / "model.onnx").layers] == ["ZipMap"]


def test_the_layout_pass_can_be_switched_off(convert):
    text = f"(float[1, 2, 3, 4] x) => (float[1, 2, 3, 4] y) {{ a = {TO_LAST}(x) b = Relu(a) y = {TO_FIRST}(b) }}"
    assert [
        count(convert(model(text), layout=layout), "Transpose") for layout in ("auto", "off")
    ] == [0, 2]


def test_channels_last_ends(convert):
    original = model(
        f"(float[N, 2, H, W] x) => (float[N, 2, H, W] y) {CONSTANTS} {{ a = Relu(x) y = Conv(a, w) }}"
    )
    x = np.random.default_rng(0).normal(size=(2, 2, 3, 4)).astype(np.float32)
    once = convert(original, layout="NHWC")
    for result in (once, convert(once, layout="NHWC")):
        actual = run(result, {"x": x.transpose(0, 2, 3, 1)})
        assert_close(actual, {"y": run(original, {"x": x})["y"].transpose(0, 2, 3, 1)})
    with pytest.raises(symserve.ConversionError, match="no input or output is an image"):
        convert(model("(float[N, 2] x) => (float[N, 2] y) { y = Relu(x) }"), layout="NHWC")


def test_a_channels_last_checkpoint_gives_mxnets_values():
    session = symserve.Session(symserve.convert(DIGITS, layout="NHWC"))
    assert session.metadata.example_shapes == {"data": (1, 8, 8, 1)}
    with np.load(DIGITS / "expected.npz") as recorded:
        result = session.run({"data": recorded["in:data"].transpose(0, 2, 3, 1)})
        np.testing.assert_allclose(result["softmax_output"], recorded["out:0"], atol=1e-5)


def test_folded_layers_are_reported_as_such():
    layers = symserve.Session(symserve.convert(DIGITS)).metadata.layers
    assert layers["conv1_output"] is None
    assert layers["bn1_output"] == Place("bn1_output")
    assert layers["dropout0_output"] == Place("pool2_output")


@needs_shared
@pytest.mark.parametrize(("layout", "left"), [("auto", 1), ("NHWC", 1)])
def test_a_keras_export_keeps_one_transpose(layout, left):
    folder = SHARED_MODELS / "keras_cnn_nhwc"
    result = symserve.convert(folder, shapes={"/input_11": ("N", 32, 32, 3)}, layout=layout)
    assert count(result, "Transpose") == left
