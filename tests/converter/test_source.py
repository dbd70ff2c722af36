import pytest

from symserve.cli import commands
from symserve.errors import ModelError
from symserve.runtime import session
from tests.support import DIGITS


@pytest.mark.parametrize(
    "words", [("convert",), ("verify", "--expected", str(DIGITS / "expected.npz"))]
)
def test_a_conversion_that_does_not_load_is_named_after_its_model(words, monkeypatch, tmp_path):
    def refuse(*arguments, **options):
        raise ModelError("no kernel")

    monkeypatch.setattr(session, "open_session", refuse)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError) as caught:
        commands([*words, str(DIGITS)], standalone_mode=False)
    assert str(caught.value) == f"{DIGITS}: its conversion: no kernel"
