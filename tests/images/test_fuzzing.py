"""Whatever a client sends is read rightly, or refused with a reason."""

import json
import os
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from urllib3 import encode_multipart_formdata

from symserve import InputError, Session
from symserve.limits import Limits
from symserve.metadata import Metadata
from symserve.preprocessing import Preprocessing
from symserve.runtime.tensors import TensorSpec
from symserve.serving.dropin import Invocations
from symserve.serving.dropin_bodies import Part, read_tensors
from tests.photos import npy, photo, saved
from tests.support import model

EXAMPLES = int(os.environ.get("SYMSERVE_FUZZ_EXAMPLES", 120))
SMALL, ONES = photo(9, 7), np.ones((1, 3, 2, 2))


SEEDS = {
    "jpeg": (saved(SMALL, "JPEG", orientation=6), ""),
    "progressive": (saved(SMALL.convert("CMYK"), "JPEG", progressive=True), ""),
    "png": (saved(SMALL.quantize(4), transparency=1, orientation=3), ""),
    "animation": (saved(SMALL, save_all=True, append_images=[photo(9, 7, 1)]), ""),
    "webp": (saved(SMALL, "WEBP", orientation=8), ""),
    "bmp": (saved(SMALL.quantize(4), "BMP"), ""),
    "npy": (npy(ONES), "application/x-npy"),
    "csv": (b"1,2,3,4,5,6\n7,8,9,10,11,12\n", "text/csv"),
    "json": (json.dumps(ONES.tolist()).encode(), "application/json"),
    "object": (json.dumps({"x": ONES.tolist()}).encode(), "application/json"),
    "form": encode_multipart_formdata({"data": ("a", json.dumps(ONES.tolist())), "b": "1"}, "B"),
}
TOKENS = [
    b"",
    b"\0",
    b"\xff\xff",
    b"\r\n",
    *b"""[ ] { } , " ' ( ) - 1e999 9999999999 O \\""".split(),
]
EDITS = st.tuples(
    st.integers(0, 4000), st.integers(0, 4), st.sampled_from(TOKENS) | st.binary(max_size=4)
)


@pytest.fixture(scope="module")
def codec():
    session = Session(model("(float[N, 3, 2, 2] x) => (float[N, 3, 2, 2] y) { y = Neg(x) }"))
    served = SimpleNamespace(session=session, metadata=Metadata(preprocessing=Preprocessing()))
    return Invocations(served, Limits(image_pixels=100_000))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", SEEDS)
@settings(max_examples=EXAMPLES)
@given(st.lists(EDITS, max_size=4), st.binary(max_size=3))
def test_edited_bodies(codec, kind, edits, header_ending):
    body, content_type = SEEDS[kind]
    for place, length, replacement in edits:
        place %= len(body) + 1
        body = body[:place] + replacement + body[place + length :]
    fields = {b"content-type": content_type.encode() + header_ending[2:]}
    with suppress(InputError if edits or header_ending[2:] else ()):
        tensor = codec.decode(body, fields)[0]["x"]
        assert (tensor.dtype, tensor.shape[1:]) == ("float32", (3, 2, 2))


CELLS = st.sampled_from("1|-2.5|3e-1|.5|+1|01|1.|1e|nan|null|[1]|1]|1],[2|{}|| 7 ".split("|"))  # noqa: SIM905


@settings(max_examples=2 * EXAMPLES)
@given(
    st.lists(st.lists(CELLS | st.integers(0, 9).map(str), min_size=1, max_size=2), max_size=3),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_csv_is_read_as_pythons_float_reads_it(rows, ending):
    lines = list(map(",".join, rows))
    part = Part("text/csv", ending.join(lines).encode())
    specs = {"x": TensorSpec("x", np.dtype(float), None)}
    try:
        expected = np.stack([[float(c) for c in line.split(",")] for line in lines if line])
    except ValueError:
        with pytest.raises(InputError):
            read_tensors(part, specs, 64)
    else:
        np.testing.assert_array_equal(read_tensors(part, specs, 64)["x"], expected, strict=True)


def read_json(value):
    part = Part("application/json", json.dumps(value).encode())
    return read_tensors(part, {"x": TensorSpec("x", np.dtype("int64"), None)}, 64)["x"].tolist()


@given(arrays.arrays("int64", arrays.array_shapes(max_dims=5, max_side=3)))
def test_the_shape_of_json_is_its_nesting(array):
    assert read_json(array.tolist()) == array.tolist()


@settings(max_examples=EXAMPLES)
@given(st.recursive(st.integers(0, 9), lambda inner: st.lists(inner, max_size=3)))
def test_uneven_json_is_never_rearranged(value):
    with suppress(InputError):
        assert read_json(value) == value
