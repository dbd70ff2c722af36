from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from symserve.errors import ModelError
from symserve.outline import read_outline
from tests.repository.files import adder, put

WHOLE = adder(1, size=8).SerializeToString()


def test_only_the_values_of_large_weights_are_left_out(root):
    small, large = adder(1, size=2000), adder(1, size=100_000)
    assert read_outline(put(root / "small.onnx", small)) == small
    outline = read_outline(put(root / "large.onnx", large))
    large.graph.initializer[-1].ClearField("raw_data")
    assert outline == large


@given(st.integers(0, len(WHOLE)), st.integers(0, len(WHOLE)), st.binary(max_size=12))
def test_damage_is_refused_or_read(tmp_path_factory, start, end, inserted):
    file = put(tmp_path_factory.getbasetemp() / "damaged", WHOLE[:start] + inserted + WHOLE[end:])
    with suppress(ModelError):
        outline = read_outline(file)
        expected = type(outline).FromString(file.read_bytes())
        assert outline.graph.initializer == expected.graph.initializer
        assert outline.graph.node == expected.graph.node
