"""Properties of the request decoder."""

import gzip
import json
import sys
from contextlib import suppress
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from symserve import InputError, Session
from symserve.errors import TooLargeError
from symserve.limits import Limits
from symserve.serving import datatypes, json_limits
from symserve.serving.compression import inflate
from symserve.serving.open_inference import OpenInference
from symserve.serving.wire import Body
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
    session = Session(model(MODELS[name]), threads=1)
    served = SimpleNamespace(name=name, version="1", session=session, metadata=session.metadata)
    return OpenInference(served, Limits())


@given(st.sampled_from([name for name in ONNX_TYPES if name != "BYTES"]), st.booleans(), st.data())
def test_what_pythons_json_writes_and_reads_survives(name, nested, data):
    dtype = name.lower().replace("fp", "float")
    array = data.draw(arrays.arrays(dtype, arrays.array_shapes(min_dims=2, max_dims=2)))
    rows = [[SPELLINGS.get(str(value), value) for value in row] for row in array.tolist()]
    values = rows if nested else [value for row in rows for value in row]
    body = json.dumps({"inputs": [tensor("x", name, array.shape, values)]}).encode()
    with patch.object(datatypes, "PIECE_BYTES", data.draw(st.sampled_from([1, 9, 1 << 16]))):
        inputs, _, wanted = codec(name).decode(body, {})
    np.testing.assert_array_equal(inputs["x"], array, strict=True)
    reply = json.loads(codec(name).encode(wanted, [array])[1])
    np.testing.assert_array_equal(np.array(reply["outputs"][0]["data"], dtype), array.ravel())


@settings(max_examples=600)
@given(st.sampled_from(list(ONNX_TYPES)), st.data())
def test_any_request_is_decoded_or_refused(name, data):
    def field(*usual):
        return data.draw(st.one_of(*map(st.just, usual * 4), JSON))

    entry = tensor(field("x"), field(name), field([1, 2], [2, 1]), data.draw(JSON))
    entry["parameters"] = field(None, {"binary_data_size": data.draw(st.integers(0, 9))})
    request = {"inputs": field([entry]), "outputs": field(None, [{"name": "y"}]), "id": field("a")}
    text, blob = json.dumps(request).encode(), data.draw(st.just(b"") | st.binary(max_size=9))
    with suppress(InputError):
        fields = {b"inference-header-content-length": b"%d" % len(text)} if blob else {}
        inputs, _, _ = codec(name).decode(text + blob, fields)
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
    decoded, _, envelope = codec("pair").decode(body, {})
    assert [array.tolist() for array in decoded.values()] == [[[1, 2]], [[1, 3]]]
    assert envelope.id == request["id"]


@settings(max_examples=400)
@given(st.sampled_from(["[[1,2],[3,4]]", "[1,2,3,4]"]), st.integers(1, 13), st.data())
def test_damaged_data_is_read_as_pythons_json_reads_it(text, piece, data):
    for _ in range(data.draw(st.integers(1, 2))):
        start, cut = data.draw(st.integers(1, len(text))), data.draw(st.integers(0, 2))
        text = text[:start] + data.draw(st.text("[],5 ", max_size=2)) + text[start + cut :]
    try:
        expected = np.array(json.loads(text))
    except ValueError:
        expected = np.array([])
    spec = codec("FP64")._session.inputs["x"]
    with patch.object(datatypes, "PIECE_BYTES", piece):
        if expected.shape in [(4,), (2, 2)]:
            assert (datatypes.from_json(text.encode(), spec, (2, 2)).flat == expected.flat).all()
        else:
            with pytest.raises(InputError):
                datatypes.from_json(text.encode(), spec, (2, 2))


#: In each, %b stands for an array, or for what a client has put in its place.
BODIES = [
    b'{"inputs":[{"name":"x","datatype":"FP32","shape":[1,2],"data":%b}]}',
    b'{"inputs":[{"name":"x","datatype":"FP32","shape":[2,1],"data":%b}],"id":"a"}',
    b'{"inputs":[{"data": %b ,"name":"x","datatype":"FP32","shape":[1,2]}]}',
    b'{"inputs":[{"name":"x","datatype":"FP32","shape":[1,2],"data":["NaN",1]}],"a":{"data":%b}}',
    b'{"inputs":[{"name":"x","datatype":"FP32","shape":[1,2],"data":[5,6]}],"a":{"data":%b}}',
]
ARRAYS = st.sampled_from(
    [b"[1,2]", b"[3,4]", b"[[1,2]]", b'[1,"NaN"]', b'[1,2],"shape":[2,1]', b"[1]}],[{[2]", b"[}]"]
) | st.text('[]{},1 "', max_size=6).map(str.encode)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from(BODIES), st.lists(ARRAYS, max_size=4)), max_size=4))
@example([(BODIES[3], [b"[1,2]", b"[}]"])])
def test_earlier_requests_have_no_bearing_on_how_one_is_read(series):
    def outcome(reader, body):
        with suppress(InputError):
            inputs, outputs, envelope = reader.decode(body, {})
            return str(inputs["x"].tolist()), outputs, envelope.id

    used = OpenInference(served := codec("FP32")._model, Limits())
    for body in (frame % array for frame, fillings in series for array in fillings):
        assert outcome(used, body) == outcome(OpenInference(served, Limits()), body)


def test_a_request_that_waits_keeps_little_more_than_its_tensors():
    entry = tensor("x", "FP32", [1, 1], None) | {"parameters": {"binary_data_size": 4}}
    body = json.dumps({"inputs": [entry]}).encode().ljust(1 << 20) + np.float32(7).tobytes()
    holders = sys.getrefcount(body)
    inputs, _, _ = codec("FP32").decode(body, {b"inference-header-content-length": b"1048576"})
    assert (inputs["x"].item(), sys.getrefcount(body)) == (7, holders)
    with pytest.raises(InputError, match="4096"):
        codec("FP32").decode(json.dumps({"inputs": [entry], "id": "a" * 4097}).encode(), {})


def depth_of(value):
    items = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, items), default=0) if isinstance(value, dict | list) else 0


@given(JSON, st.text('[{"\\', max_size=9), st.sampled_from([1, 5, 1 << 16]))
def test_depth_is_measured_outside_strings(value, decoy, piece):
    value = [decoy, value, {decoy: decoy}]
    text = json.dumps(value).encode()
    with patch.object(json_limits, "PIECE_BYTES", piece):
        json_limits.check_depth(text, depth_of(value))
        with pytest.raises(TooLargeError):
            json_limits.check_depth(text, depth_of(value) - 1)


@given(st.lists(st.text("\r\n0a", min_size=1, max_size=6), max_size=4), st.integers(1, 40))
def test_a_chunked_body_ends_where_it_should_however_it_arrives(chunks, step):
    stream = "".join(f"{len(c):x}\r\n{c}\r\n" for c in [*chunks, ""]).encode() + b"\r\nGET \r\n\r\n"
    body = Body(None)
    while not body.is_complete:
        stream = body.add(stream[:step]) + stream[step:]
    assert (body.value(), stream) == ("".join(chunks).encode(), b"\r\nGET \r\n\r\n")


@settings(max_examples=20)
@given(st.lists(st.sampled_from([0, 1, 70_000, 4 << 20, 5 << 20]), min_size=1, max_size=3))
def test_inflating_gives_what_gzip_packed_and_stops_at_the_limit(sizes):
    parts = [np.random.default_rng(0).bytes(min(n, 70_000)).ljust(n) for n in sizes]
    packed = b"".join(gzip.compress(part, 1) for part in parts)
    assert b"".join(inflate(packed, b"gzip", sum(sizes))) == b"".join(parts)
    with pytest.raises(TooLargeError):
        list(inflate(packed, b"gzip", sum(sizes) - 1))
