"""Symbol files, params files and attributes: every vintage, and damage of every kind."""

import io
import json
import struct
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import symserve
from symserve import ConversionError
from symserve.converter.attributes import DType, Ints, parse_attribute
from symserve.converter.params import read_params
from tests.checkpoints import Sketch
from tests.support import DIGITS

FORMATS = Path(__file__).parents[1] / "formats"
MATRIX = [[0, 1, 0], [0, 0, 0], [2, 0, 3]]
SYMBOL = (DIGITS / "digits-symbol.json").read_text()


def read(data):
    return read_params(io.BytesIO(data), len(data))


def zipped(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


PARAMS = {path.stem: path.read_bytes() for path in sorted(FORMATS.glob("*.params"))}
# MXNet 2's src/serialization/cnpy.cc: an .npz, with the parts of a sparse array in a folder.
CSR = {
    "format": b"csr",
    "shape": [3, 3],
    "data": [1.0, 2, 3],
    "indptr": [0, 1, 1, 3],
    "indices": [1, 0, 2],
}
PARAMS["zip"] = zipped(
    **{"arg:w": MATRIX}, **{f"arg:s/{part}": value for part, value in CSR.items()}
)


@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("no-magic", ["w"]),
        ("version-1", ["w"]),
        ("numpy-mode", ["w"]),
        ("sparse", ["csr", "row_sparse"]),
        ("types", ["float16", "float64", "uint8", "int8", "int32", "int64"]),
        ("zip", ["w", "s"]),
    ],
)
def test_params_of_every_vintage(file, names):
    arrays = read(PARAMS[file])
    assert [arrays[name].tolist() for name in names] == [MATRIX] * len(names)
    if file == "types":
        assert [array.dtype.name for array in arrays.values()] == names
    if file == "numpy-mode":
        assert arrays["scalar"].tolist() == 5


@pytest.mark.parametrize("file", PARAMS)
def test_every_truncation_is_refused(file):
    for length in range(len(PARAMS[file])):
        with pytest.raises(ConversionError):
            read(PARAMS[file][:length])


def test_a_size_that_lies_is_refused_before_any_allocation():
    honest = PARAMS["version-1"]
    with pytest.raises(ConversionError, match="truncated or damaged"):
        read(honest.replace(struct.pack("<2q", 3, 3), struct.pack("<2q", 2**30, 2**30)))


@settings(max_examples=3000)
@given(
    st.sampled_from(list(PARAMS)),
    st.lists(
        st.tuples(st.integers(0, 2000), st.binary(min_size=1, max_size=4)), min_size=1, max_size=3
    ),
)
def test_damaged_params_are_read_or_refused(file, edits):
    data = bytearray(PARAMS[file])
    for position, junk in edits:
        start = position % len(data)
        data[start : start + len(junk)] = junk
    with suppress(ConversionError):
        assert all(isinstance(array, np.ndarray) for array in read(bytes(data)).values())


def convert_text(text, folder, encoding="utf-8"):
    (folder / "model-symbol.json").write_bytes(text.encode(encoding))
    return symserve.convert(
        folder / "model-symbol.json", DIGITS / "digits-0030.params", {"data": ("N", 1, 8, 8)}
    )


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace('"attrs": {\n', '"attr": {\n'),
        lambda text: text.replace('"attrs": {\n', '"param": {\n'),
        lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n",
        lambda text: text.replace("(3, 3)", "(3L, 3L)").replace('"True"', '"1"'),
        lambda text: text.replace("(3, 3)", "[3,3]").replace('"False"', '"false"'),
        lambda text: text.replace("SoftmaxOutput", "Softmax").replace(", 0, 0]", ", 0]"),
    ],
    ids=["attr", "param", "windows", "python2", "other-bindings", "old-names"],
)
def test_every_spelling_gives_the_same_model(edit, tmp_path):
    assert edit(SYMBOL) != SYMBOL
    assert convert_text(edit(SYMBOL), tmp_path) == convert_text(SYMBOL, tmp_path)


def test_nodes_may_stand_in_any_order_as_after_editing_by_hand(tmp_path):
    graph = json.loads(SYMBOL)
    graph["nodes"].reverse()
    for entry in (*graph["heads"], *(entry for node in graph["nodes"] for entry in node["inputs"])):
        entry[0] = len(graph["nodes"]) - 1 - entry[0]
    assert convert_text(json.dumps(graph), tmp_path) == convert_text(SYMBOL, tmp_path)


def test_old_batch_norm_finds_its_statistics_by_name(tmp_path):
    graph = json.loads(SYMBOL)
    for node in graph["nodes"]:
        del node["inputs"][3:]
    assert convert_text(json.dumps(graph), tmp_path) == convert_text(SYMBOL, tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not an MXNet symbol file"),
        (SYMBOL[:500], "truncated"),
        ('{"inputs": []}', "`nodes`"),
        ('{"a":' * 100_000, "not an MXNet symbol file"),
        ('{"nodes": [], "heads": []}', "no outputs"),
        ('{"nodes": [], "heads": [[3, 0]]}', "no node's output"),
        (
            '{"nodes": [{"op": "relu", "name": "a", "inputs": [[0, 0]]}], "heads": [[0, 0]]}',
            "cycle",
        ),
    ],
    ids=range(7),
)
def test_a_bad_symbol_file_is_named_with_the_cause(text, message, tmp_path):
    with pytest.raises(ConversionError, match=f"model-symbol.json: .*{message}"):
        convert_text(text, tmp_path)


def test_utf_16_is_named_as_the_cause(tmp_path):
    with pytest.raises(ConversionError, match="not UTF-8"):
        convert_text(SYMBOL, tmp_path, "utf-16")


@settings(max_examples=400)
@given(st.data())
def test_a_damaged_graph_is_converted_or_refused(tmp_path_factory, data):
    graph = json.loads(SYMBOL)
    node = data.draw(st.sampled_from([node for node in graph["nodes"] if node["op"] != "null"]))
    texts = st.sampled_from(
        ["0", "-1", "()", "(0, 0)", "(1,)", "(9, 9)", "None", "nan", "1e99", str(2**62), "((1))"]
    )
    attrs = node.setdefault("attrs", {})
    match data.draw(st.integers(0, 2)):
        case 0:
            key = data.draw(st.sampled_from([*attrs, "axis", "stride", "dilate", "num_group"]))
            attrs[key] = data.draw(texts | st.text(max_size=4))
        case 1:
            node["inputs"] = data.draw(
                st.lists(st.tuples(st.integers(0, 30), st.integers(0, 1)), max_size=5)
            )
        case 2:
            node["op"] = data.draw(st.sampled_from(sorted(symserve.converter.registry.LOWERINGS)))
    with suppress(ConversionError):
        assert convert_text(json.dumps(graph), tmp_path_factory.getbasetemp()).graph.output


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [
        ("3", Ints, (3,)),
        ("(3L,)", Ints, (3,)),
        ("[]", Ints, ()),
        ("(None, -1)", tuple[int | None, ...], (None, -1)),
        ("((1, 2), (3, 4))", tuple[Ints, ...], ((1, 2), (3, 4))),
        ("None", int | None, None),
        ("TRUE", bool, True),
        ("0", bool, False),
        ("1e-05", float, 1e-5),
        ("-inf", float, -np.inf),
        ("float16", DType, np.float16),
        ("max", Literal["max", "avg"], "max"),
    ],
)
def test_attributes(text, kind, value):
    assert parse_attribute(text, kind) == value


@pytest.mark.parametrize(
    ("text", "kind"), [("1.5", int), ("2", bool), ("(1, 2", Ints), ("1 2", int), ("", int)]
)
def test_attributes_are_never_guessed(text, kind):
    with pytest.raises(ValueError, match="expected"):
        parse_attribute(text, kind)


def test_depth_is_no_limit(tmp_path):
    s = Sketch()
    layer = s.variable()
    for _ in range(3000):
        layer = s.add("_plus_scalar", layer, scalar=1)
    session = symserve.Session(symserve.convert(s.save(tmp_path), shapes={"data": [1]}))
    assert list(session.run({"data": [0]}).values()) == [3000]
