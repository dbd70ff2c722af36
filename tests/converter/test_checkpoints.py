"""Models as users have them: files, prefixes, folders and archives."""

import io
import json
import shutil
import tarfile
import zipfile
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import symserve
from symserve import ConversionError
from symserve.converter import archives
from symserve.converter.checkpoint import read_checkpoint
from tests.support import DIGITS

SYMBOL, PARAMS = (
    (DIGITS / name).read_bytes() for name in ("digits-symbol.json", "digits-0030.params")
)
SIGNATURE = json.dumps(
    {"inputs": [{"data_name": "data", "data_shape": [0, 1, 8, 8]}], "input_type": "image/jpeg"}
)
TRAP = "raise SystemExit('code in an archive ran')"


def write(path, members):
    members = {
        name: data.encode() if isinstance(data, str) else data for name, data in members.items()
    }
    if path.suffix != ".gz":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
        return path
    with tarfile.open(path, "w:gz") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


ARCHIVES = {
    "digits.mar": {
        "MAR-INF/MANIFEST.json": '{"model": {"modelName": "digits", "handler": "service:handle"}}',
        "service.py": TRAP,
        "digits-symbol.json": SYMBOL,
        "digits-0000.params": PARAMS,
        "digits-0005.params": "not the one that Multi Model Server loads",
        "signature.json": SIGNATURE,
    },
    "DIGITS.MODEL": {
        "inner/MANIFEST.json": '{"Model": {"Symbol": "b-symbol.json", "Parameters": "w.params"}}',
        "inner/a-symbol.json": "another model",
        "inner/b-symbol.json": SYMBOL,
        "inner/w.params": PARAMS,
        "inner/signature.json": SIGNATURE,
    },
    "model.tar.gz": {
        "./model-symbol.json": SYMBOL,
        "./._model-symbol.json": "left by macOS",
        "./model-0000.params": PARAMS,
        "./model-shapes.json": '[{"name": "data", "shape": [32, 1, 8, 8]}]',
        "./code/inference.py": TRAP,
    },
}


def shape_of(path):
    return symserve.Session(symserve.convert(path)).inputs["data"].shape


@pytest.mark.parametrize("name", ["", "digits", "digits-symbol.json", "digits-0030.params"])
def test_any_name_for_a_checkpoint(name):
    assert shape_of(DIGITS / name) == ("N", 1, 8, 8)


@pytest.mark.parametrize("name", ARCHIVES)
def test_archives_bring_their_shapes(name, tmp_path):
    assert shape_of(write(tmp_path / name, ARCHIVES[name])) == ("N", 1, 8, 8)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_the_newest_epoch_is_taken_by_number(tmp_path):
    for name in ("m-0009.params", "m-9999.params", "m-10000.params", "other-99999.params"):
        (tmp_path / name).write_bytes(PARAMS)
    (tmp_path / "m-symbol.json").write_bytes(SYMBOL)
    assert read_checkpoint(tmp_path).params_name == "m-10000.params"
    assert read_checkpoint(tmp_path / "m-0009.params").params_name == "m-0009.params"


def test_another_models_weights_are_never_borrowed(tmp_path):
    for name, data in {
        "a-symbol.json": SYMBOL,
        "b-symbol.json": SYMBOL,
        "b-0000.params": PARAMS,
    }.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(ConversionError, match=r"no \.params file"):
        symserve.convert(tmp_path / "a")
    with pytest.raises(ConversionError, match=r"several models \(a-symbol.json, b-symbol.json\)"):
        symserve.convert(tmp_path)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("n01 tench, Tinca\nn02 é\n", ("n01 tench, Tinca", "n02 é")),
        ("\ufeffcat \r\ndog\r\n\r\n", ("cat", "dog")),
        ("cat\n\ndog", ("cat", "", "dog")),
        ("cat\rdog", ("cat", "dog")),
    ],
)
def test_labels_travel_in_the_model(text, labels, tmp_path):
    shutil.copytree(DIGITS, tmp_path, dirs_exist_ok=True)
    (tmp_path / "synset.txt").write_bytes(text.encode())
    assert symserve.Session(symserve.convert(tmp_path)).metadata.labels == labels


def test_members_that_point_outside_are_never_followed(tmp_path):
    (tmp_path / "secret-symbol.json").write_bytes(SYMBOL)
    (inner := tmp_path / "inner").mkdir()
    with tarfile.open(inner / "link.tar.gz", "w:gz") as archive:
        link = tarfile.TarInfo("m-symbol.json")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "secret-symbol.json")
        archive.addfile(link)
    with pytest.raises(ConversionError, match="it is a link"):
        symserve.convert(inner / "link.tar.gz")
    symserve.convert(
        write(inner / "up.mar", {"../m-symbol.json": SYMBOL, "../m-0000.params": PARAMS})
    )
    assert sorted(path.name for path in tmp_path.rglob("*.*")) == [
        "link.tar.gz",
        "secret-symbol.json",
        "up.mar",
    ]


@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archive_past_the_limit_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 10_000)
    with pytest.raises(ConversionError, match="past the limit"):
        symserve.convert(write(tmp_path / name, ARCHIVES[name]))


@pytest.mark.parametrize("name", ARCHIVES)
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.9])
def test_a_truncated_archive_is_refused(name, share, tmp_path):
    whole = write(tmp_path / name, ARCHIVES[name]).read_bytes()
    (tmp_path / name).write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(ConversionError, match=f"{name}: "):
        symserve.convert(tmp_path / name)


@settings(max_examples=500)
@given(
    st.sampled_from(list(ARCHIVES)),
    st.integers(-700, 2000) | st.integers(0, 25_000),
    st.integers(1, 255),
)
def test_a_damaged_archive_never_yields_other_weights(tmp_path_factory, name, position, flip):
    path = write(tmp_path_factory.getbasetemp() / name, ARCHIVES[name])
    expected = read_checkpoint(path).weights
    data = bytearray(path.read_bytes())
    data[position % len(data)] ^= flip
    path.write_bytes(data)
    with suppress(ConversionError):
        for key, array in read_checkpoint(path).weights.items():
            assert array.tobytes() == expected[key].tobytes()
