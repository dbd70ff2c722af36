"""Which inputs and outputs a converted model has, and what a refusal says."""

import numpy as np
import onnx
import pytest

import symserve
from symserve import ConversionError, InputError, Session
from symserve.converter.guessing import best_first
from symserve.converter.registry import lowering
from tests.checkpoints import Sketch
from tests.support import DIGITS, SHARED_MODELS, needs_shared


@pytest.fixture
def s():
    return Sketch()


@pytest.fixture
def ends(s, tmp_path):
    def convert(*heads, **options):
        session = Session(symserve.convert(s.save(tmp_path, *heads), **options))
        return [
            {name: spec.shape for name, spec in side.items()}
            for side in (session.inputs, session.outputs)
        ]

    return convert


def test_weights_imply_the_input_shape(s, ends):
    s.dense(s.variable(), 5, 2, "fc")
    assert ends() == [{"data": ("N", 5)}, {"fc_output": ("N", 2)}]


def test_a_convolution_implies_rank_and_channels(s, ends):
    s.convolution(s.add("_mul_scalar", s.variable(), scalar=2), 3, 4)
    assert ends()[0] == {"data": ("N", 3, "H", "W")}


def test_a_stored_training_shape_does_not_fix_the_size(s, ends):
    s.convolution(s.variable(__shape__=(16, 3, 480, 480)), 3, 4)
    assert ends()[0] == {"data": ("N", 3, "H", "W")}


def test_a_leading_one_is_freed_unless_static(s, ends):
    s.dense(s.variable(), 5, 2)
    assert ends(shapes={"data": (1, 5)})[0] == {"data": ("N", 5)}
    assert ends(shapes={"data": (1, 5)}, static=True)[0] == {"data": (1, 5)}
    assert ends(shapes={"data": (2, 5)})[0] == {"data": (2, 5)}


def test_a_batch_size_written_into_the_graph_stays(s, ends):
    s.dense(s.add("Reshape", s.variable(), shape=(1, -1)), 6, 2)
    assert ends(shapes={"data": (1, 2, 3)})[0] == {"data": (1, 2, 3)}
    with pytest.raises(ConversionError, match="fixes the free axis B at 1"):
        ends(shapes={"data": ("B", 2, 3)})


def test_a_one_that_broadcasts_is_not_freed(s, ends):
    s.add("broadcast_add", s.variable(), s.variable("offset"))
    assert ends(shapes={"data": ("N", 3), "offset": (1, 3)})[0] == {
        "data": ("N", 3),
        "offset": (1, 3),
    }


def test_axes_of_one_name_must_agree(s, tmp_path):
    s.add("elemwise_add", s.variable(), s.variable("other"))
    session = Session(symserve.convert(s.save(tmp_path), shapes={"data": (1, 2), "other": (1, 2)}))
    with pytest.raises(InputError, match="N is 3 in input 'data', but 1 in 'other'"):
        session.run({"data": np.zeros((3, 2)), "other": np.zeros((1, 2))})


def test_when_a_shape_is_needed_the_error_shows_the_flag(s, ends):
    s.dense(s.convolution(s.variable(), 3, 1), 2 * 1021, 2)
    with pytest.raises(ConversionError, match="--shape data=1,3,<H>,<W>"):
        ends()
    assert ends(shapes={"data": (1, 3, 2, 1021)})


def test_labels_and_losses_are_dropped(s, ends):
    layer, label = s.dense(s.variable(), 3, 2, "fc"), s.variable("target")
    head = s.add("LinearRegressionOutput", layer, label, name="out")
    loss = s.add("MakeLoss", s.add("elemwise_sub", layer, label))
    assert ends(head, loss) == [{"data": ("N", 3)}, {"out_output": ("N", 2)}]


def test_a_graph_of_losses_alone_suggests_a_layer(s, ends):
    s.add("MakeLoss", s.add("elemwise_sub", s.dense(s.variable(), 3, 2, "fc"), s.variable("label")))
    with pytest.raises(ConversionError, match="--output fc"):
        ends()
    assert list(ends(shapes={"label": ("N", 2)})[0]) == ["data", "label"]


def test_a_training_ssd_becomes_a_detector(s, ends):
    features, label = s.convolution(s.variable(), 3, 7), s.variable("label")
    anchors = s.add("_contrib_MultiBoxPrior", features)
    cells = s.add("Reshape", features, shape=(0, 0, -1))
    scores, offsets = (
        s.add("slice_axis", cells, axis=1, begin=a, end=b) for a, b in ((0, 3), (3, 7))
    )
    target = s.add("_contrib_MultiBoxTarget", anchors, label, scores)
    offsets = s.add("Flatten", s.add("transpose", offsets, axes=(0, 2, 1)))
    classes = s.add("SoftmaxOutput", scores, target, multi_output=True)
    loss = s.add("MakeLoss", s.add("elemwise_sub", offsets, target))
    found = s.add(
        "MakeLoss", s.add("_contrib_MultiBoxDetection", classes, offsets, anchors), name="det_out"
    )
    inputs, outputs = ends(classes, loss, found)
    assert (list(inputs), list(outputs)) == (["data"], ["det_out_output"])


def test_outputs_by_layer_or_node_name_and_the_first_of_a_name(s, ends):
    s.dense(s.dense(s.variable(), 3, 4, "fc"), 4, 2, "fc")
    assert ends(outputs=["fc"])[1] == ends(outputs=["fc_output"])[1] == {"fc_output": ("N", 4)}
    assert list(ends(3, 6, 3, 0)[1].values()) == [("N", 4), ("N", 2), ("N", 4), ("N", 3)]
    with pytest.raises(ConversionError, match="did you mean 'fc_output'"):
        ends(outputs=["fc_outptu"])


def test_one_error_names_every_obstacle_and_a_cut_avoids_them(s, ends):
    layer = s.dense(s.variable(), 3, 2, "fc")
    for op in ("QActivation", "DepthDot", "WarpCTC"):
        layer = s.add(op, layer)
    s.add("Activation", s.add("Dropout", layer, novel=1), act_type="swish")
    with pytest.raises(ConversionError, match=r"QActivation.*DepthDot.*WarpCTC.*'novel'.*'swish'"):
        ends()
    assert ends(outputs=["fc"])[1] == {"fc_output": ("N", 2)}


@needs_shared
@pytest.mark.parametrize(
    ("name", "unknown"),
    [("bmxnet_binary_mnist", "QActivation.*QConvolution.*QFullyConnected"), ("deep3d", "DepthDot")],
)
def test_graphs_from_forks_are_refused_by_name(name, unknown):
    with pytest.raises(ConversionError, match=unknown):
        symserve.convert(SHARED_MODELS.parent / "unsupported" / name)


def test_missing_weights_are_listed_and_never_become_inputs(s, ends):
    s.add("FullyConnected", s.variable(), s.variable("w"), s.variable("b"), num_hidden=2)
    with pytest.raises(ConversionError, match=r"model-0000\.params lacks the weights 'w', 'b'"):
        ends()


def test_a_misshapen_weight_is_named(s, ends):
    s.add("FullyConnected", s.variable(), s.weight(3, 5), no_bias=True, num_hidden=2, name="fc")
    with pytest.raises(
        ConversionError, match=r"'fc': the weight has shape \(3, 5\), expected \(2, any\)"
    ):
        ends(shapes={"data": (1, 5)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"image": (1, 1, 8, 8)}}, "no input named 'image'; the inputs are 'data'"),
        (
            {"shapes": {"data": (1, 3, 8, 8)}},
            r"has shape \(1, 3, 8, 8\), expected \(any, 1, any, any\)",
        ),
        ({"shapes": {"data": (1, 1, 8.5, 8)}}, "is no shape"),
        ({"shapes": {"data": "N,1,8,8"}}, "is no shape"),
        ({"dtypes": {"data": "complex"}}, "is no type"),
        ({"params": "absent.params"}, "no file absent.params"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(ConversionError, match=message):
        symserve.convert(DIGITS, **options)


def test_an_image_may_come_as_bytes():
    session = Session(symserve.convert(DIGITS, dtypes={"data": "uint8"}))
    with np.load(DIGITS / "expected.npz") as recorded:
        result = session.run({"data": recorded["in:data"].astype(np.uint8)})["softmax_output"]
        np.testing.assert_allclose(result, recorded["out:0"], atol=1e-5)


def test_the_file_is_standard_and_folded():
    model = symserve.convert(DIGITS)
    onnx.checker.check_model(model, full_check=True)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 21)]
    assert "BatchNormalization" not in {node.op_type for node in model.graph.node}


def test_a_second_lowering_of_one_name_is_an_error():
    with pytest.raises(ValueError, match="already has a lowering"):
        lowering("Convolution")(lambda g, data: data)


def test_a_long_sum_does_not_drift(s, tmp_path):
    s.add("sum", s.variable())
    session = Session(symserve.convert(s.save(tmp_path), shapes={"data": [10**7]}))
    (total,) = session.run({"data": np.full(10**7, 0.1, np.float32)}).values()
    assert total == pytest.approx(1e6, rel=1e-6)


def test_a_channels_last_input_has_its_axes_named_so(s, ends):
    s.convolution(s.add("transpose", s.variable(), axes=(0, 3, 1, 2)), 3, 4)
    assert ends()[0] == {"data": ("N", "H", "W", 3)}


def test_an_autoencoders_input_is_no_label(s, ends):
    data = s.variable()
    s.add("LinearRegressionOutput", s.dense(data, 3, 3), data, name="out")
    assert ends() == [{"data": ("N", 3)}, {"out_output": ("N", 3)}]


def test_the_ranks_of_many_inputs_are_found_one_after_another(s, ends):
    parts = [s.add("expand_dims", s.variable(f"data{i}"), axis=3) for i in range(8)]
    s.add("Concat", *parts, dim=3, num_args=8)
    assert [len(shape) for shape in ends()[0].values()] == [3] * 8


def test_a_dense_layer_may_need_an_image_that_is_not_square(s, ends):
    s.dense(s.convolution(s.variable(), 3, 1, stride=16), 7 * 6, 2)
    assert ends()[0] == {"data": ("N", 3, "H", "W")}


def test_a_video_of_frames_has_five_axes(s, ends):
    s.convolution(s.add("mean", s.variable(), axis=1), 3, 4)
    assert len(ends()[0]["data"]) == 5


def test_even_an_empty_graph_gets_one_guess():
    assert list(best_first([], {}, lambda: None)) == [[]]
