"""Properties of the request decoder."""

import json
from contextlib import suppress
from functools import cache

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from symserve import InputError, Session
from symserve.serving.open_inference import Codec
from tests.serving.conftest import MODELS, ONNX_TYPES
from tests.support import model, tensor

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.just("NaN"),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=8,
)
SPELLINGS = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


@cache
def codec(name):
    return Codec(name, Session(model(MODELS[name]), threads=1))


@given(st.sampled_from([name for name in ONNX_TYPES if name != "BYTES"]), st.booleans(), st.data())
def test_what_pythons_json_writes_and_reads_survives(name, nested, data):
    dtype = name.lower().replace("fp", "float")
    array = data.draw(arrays.arrays(dtype, arrays.array_shapes(min_dims=2, max_dims=2)))
    rows = [[SPELLINGS.get(str(value), value) for value in row] for row in array.tolist()]
    values = rows if nested else [value for row in rows for value in row]
    body = json.dumps({"inputs": [tensor("x", name, array.shape, values)]}).encode()
    inputs, wanted = codec(name).decode(body, None)
    np.testing.assert_array_equal(inputs["x"], array, strict=True)
    reply = json.loads(codec(name).encode(wanted, [array])[0])
    np.testing.assert_array_equal(np.array(reply["outputs"][0]["data"], dtype), array.ravel())


@settings(max_examples=1500)
@given(st.sampled_from(list(ONNX_TYPES)), st.data())
def test_any_request_is_decoded_or_refused(name, data):
    def field(*usual):
        return data.draw(st.one_of(*map(st.just, usual * 4), JSON))

    entry = tensor(field("x"), field(name), field([1, 2], [2, 1]), data.draw(JSON))
    entry["parameters"] = field(None, {"binary_data_size": data.draw(st.integers(0, 9))})
    request = {"inputs": field([entry]), "outputs": field(None, [{"name": "y"}]), "id": field("a")}
    text, blob = json.dumps(request).encode(), data.draw(st.just(b"") | st.binary(max_size=9))
    with suppress(InputError):
        inputs, _ = codec(name).decode(text + blob, b"%d" % len(text) if blob else None)
        assert list(inputs["x"].shape) == entry["shape"]


@given(st.data())
def test_keys_may_stand_in_any_order_among_others(data):
    def shuffled(fields):
        decoy = {"parameters": data.draw(st.sampled_from([None, {"data": [9], '"data': [[8]]}]))}
        return dict(data.draw(st.permutations(list((fields | decoy).items()))))

    a, b = (data.draw(st.sampled_from([[1, n], [[1, n]]])) for n in (2, 3))
    inputs = [shuffled(tensor("b", "INT32", [1, 2], b)), shuffled(tensor("a", "INT32", [1, 2], a))]
    request = shuffled({"inputs": inputs, "id": '"data": [7]'})
    body = json.dumps(request, indent=data.draw(st.sampled_from([None, 1]))).encode()
    decoded, envelope = codec("pair").decode(body, None)
    assert [array.tolist() for array in decoded.values()] == [[[1, 2]], [[1, 3]]]
    assert envelope.id == request["id"]
