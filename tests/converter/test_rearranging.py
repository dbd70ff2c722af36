"""Shape and index operators where MXNet 1.9 can record nothing: NumPy is their specification."""

import json

import numpy as np
import onnxruntime
import pytest

import symserve

X = np.arange(1, 25, dtype="float32").reshape(2, 3, 4)
TALL = X.reshape(8, 3)
PLACES = np.array([[1, 0, 1], [2, 0, 2]])


@pytest.fixture
def convert(tmp_path):
    def convert(op, attrs, inputs, shape_of=np.shape, outputs=1):
        nodes = [{"op": "null", "name": name, "inputs": []} for name in inputs]
        wires = [[index, 0, 0] for index in range(len(nodes))]
        texts = {key: str(value) for key, value in attrs.items()}
        graph = {
            "nodes": [*nodes, {"op": op, "name": "layer", "attrs": texts, "inputs": wires}],
            "arg_nodes": list(range(len(nodes))),
            "heads": [[len(nodes), index, 0] for index in range(outputs)],
            "attrs": {"is_np_shape": ["int", int(op.startswith("_np"))]},
        }
        (tmp_path / "model-symbol.json").write_text(json.dumps(graph))
        return symserve.convert(
            tmp_path / "model-symbol.json",
            shapes={name: shape_of(array) for name, array in inputs.items()},
            dtypes={name: array.dtype for name, array in inputs.items()},
        )

    return convert


def run(model, inputs):
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return session.run(None, inputs)


def changed(array, function, *arguments, **options):
    """The result of one of NumPy's functions that work in place."""
    copy = array.copy()
    function(copy, *arguments, **options)
    return copy


def named(arrays):
    return dict(zip("abc", arrays, strict=False))


CASES = [
    ("_npi_delete", {"int_ind": -1, "axis": 1}, [X], np.delete(X, -1, 1)),
    ("_npi_delete", {"start": 30, "step": -5}, [X], np.delete(X, np.s_[30::-5])),
    # Unlike NumPy, MXNet passes over an index that is negative or too large.
    ("_npi_delete", {"axis": 2}, [X, np.array([2, -1, 7, 2, 0])], np.delete(X, [0, 2], 2)),
    ("_npi_insert_scalar", {"int_ind": -1, "val": 7, "axis": 1}, [X], np.insert(X, -1, 7, 1)),
    ("_npi_insert_slice", {"step": 2, "val": 7, "axis": 2}, [X], np.insert(X, np.s_[::2], 7, 2)),
    ("_npi_insert_tensor", {"val": 7}, [X, np.array([5, -2, 5])], np.insert(X, [5, -2, 5], 7)),
    ("Concat", {"dim": None}, [X, TALL], np.concatenate([X, TALL], None)),
    ("_npi_concatenate", {"dim": 1}, [X, X], np.concatenate([X, X], 1)),
    ("_npi_repeats", {"repeats": [2]}, [X], np.repeat(X, 2)),
    ("_npi_rollaxis", {"axis": 0, "start": 3}, [X], np.rollaxis(X, 0, 3)),
    ("_npi_rollaxis", {"axis": 0, "start": -1}, [X], np.rollaxis(X, 0, -1)),
    ("_npi_rollaxis", {"axis": -1}, [X], np.rollaxis(X, -1)),
    ("_npi_triu", {"k": 1}, [X], np.triu(X, 1)),
    ("_npi_tri", {"N": 3, "M": 4, "k": -1}, [], np.tri(3, 4, -1, "float32")),
    ("_npi_indices", {"dimensions": (2, 3), "dtype": None}, [], np.indices((2, 3))),
    ("_npi_fill_diagonal", {"val": [8, 9]}, [TALL], changed(TALL, np.fill_diagonal, [8, 9])),
    (
        "_npi_fill_diagonal",
        {"val": [0], "wrap": True},
        [TALL],
        changed(TALL, np.fill_diagonal, 0, wrap=True),
    ),
    (
        "_npi_pad",
        {"pad_width": ((1, 0), (0, 2)), "constant_values": 5},
        [TALL],
        np.pad(TALL, ((1, 0), (0, 2)), constant_values=5),
    ),
    ("_npi_advanced_indexing", {}, [TALL, PLACES], TALL[PLACES]),
    ("_npi_advanced_indexing", {}, [TALL, TALL[:, 0] > 9], TALL[3:]),
    ("_npi_boolean_mask", {}, [TALL, TALL[:, 0] > 99], TALL[:0]),
    ("_npi_slice", {"begin": (0, 5), "end": (None, 9)}, [X], X[:, 5:9]),
    ("_npi_zeros", {"shape": (2, 0), "dtype": None}, [], np.zeros((2, 0), "float32")),
    ("_npi_diagonal", {"offset": 5}, [X], np.diagonal(X, 5)),
]


@pytest.mark.parametrize("shape_of", [np.shape, lambda a: [None] * a.ndim], ids=["fixed", "free"])
@pytest.mark.parametrize(("op", "attrs", "arrays", "expected"), CASES, ids=[c[0] for c in CASES])
def test_matches_numpy(convert, op, attrs, arrays, expected, shape_of):
    (result,) = run(convert(op, attrs, named(arrays), shape_of), named(arrays))
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("repeats", [[0, 2, 1, 0], [3, 0, 0, 1]])
def test_each_element_may_have_its_own_repeats(convert, repeats):
    (result,) = run(convert("_npi_repeats", {"repeats": repeats, "axis": -1}, {"a": X}), {"a": X})
    np.testing.assert_array_equal(result, np.repeat(X, repeats, -1))


def test_index_add_accumulates_at_a_repeated_place(convert):
    inputs = named([X, PLACES, X[0, 0]])
    (result,) = run(convert("_npx_index_add", {}, inputs), inputs)
    np.testing.assert_array_equal(result, changed(X, np.add.at, tuple(PLACES), X[0, 0]))


def test_tril_indices(convert):
    model = convert("_npi_tril_indices", {"n": 3, "m": 4, "k": 1}, {}, outputs=2)
    np.testing.assert_array_equal(run(model, {}), np.tril_indices(3, 1, 4))


@pytest.mark.parametrize(
    ("op", "attrs", "message"),
    [
        ("Reshape", {"shape": (5, -1)}, "must be equal"),
        ("Reshape", {"shape": (0, -4, 2, -1, 0)}, "must be equal"),
        ("Reshape", {"shape": (-4, -1, -1, -2)}, "cannot be split"),
        ("Reshape", {"shape": (0, 0, 0, 0)}, "do not suit"),
        ("Reshape", {}, "neither shape nor target_shape"),
        ("SliceChannel", {"num_outputs": 2}, "must be equal"),
        ("SliceChannel", {"num_outputs": 10**12}, "between 1 and"),
        ("_split_v2", {"indices": (0, 2, 1)}, "do not ascend"),
        ("slice", {"begin": (0,), "end": (1,), "step": (0,)}, "a step is 0"),
        ("slice_axis", {"axis": 1, "begin": 0, "end": 4}, "out of range"),
        ("slice_axis", {"axis": 1, "begin": 2, "end": 2}, "selects nothing"),
        ("squeeze", {"axis": 1}, "must be equal"),
        ("reverse", {"axis": (2, -1)}, "names an axis twice"),
        ("tile", {"reps": (-1,)}, "cannot make -1 copies"),
        ("Pad", {"mode": "reflect", "pad_width": (0, 0, 3, 0, 0, 0)}, "too short to reflect"),
        ("one_hot", {"depth": 10**12}, "cannot have"),
    ],
)
def test_what_mxnet_rejects_is_refused(convert, op, attrs, message):
    with pytest.raises(symserve.ConversionError, match=message):
        convert(op, attrs, {"a": X})


def test_tensors_of_different_types_are_not_joined(convert):
    with pytest.raises(symserve.ConversionError, match="Concat"):
        convert("Concat", {}, named([X, X.astype("float16")]))


def test_a_size_of_zero_needs_a_consumer(convert):
    with pytest.raises(symserve.ConversionError, match="nothing determines its size of 0"):
        convert("_zeros", {"shape": (0, 3)}, {})


def test_squeeze_does_not_guess_whether_a_free_axis_is_one(convert):
    with pytest.raises(symserve.ConversionError, match="needs a fixed size"):
        convert("squeeze", {}, {"a": X}, lambda _: ["N", 1, 4])


@pytest.mark.parametrize(
    ("op", "attrs", "arrays"),
    [
        ("_zeros", {"shape": (40_000, 40_000)}, []),
        ("_arange", {"start": 10**9}, []),
        ("_eye", {"N": 40_000}, []),
        ("_npi_repeats", {"repeats": (10**9, 1), "axis": 0}, [X]),
        ("_npi_pad", {"pad_width": ((10**9, 0), (0, 0)), "mode": "symmetric"}, [TALL]),
    ],
)
def test_a_huge_result_makes_no_huge_file(convert, op, attrs, arrays):
    assert convert(op, attrs, named(arrays)).ByteSize() < 1 << 20
