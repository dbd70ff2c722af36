import shutil
import tarfile
import tempfile

import numpy as np
import pytest

import symserve
from symserve.cli.config_reader import read_config
from symserve.cli.conversions import Conversions
from symserve.errors import SymserveError
from symserve.runtime.discovery import Finder
from symserve.runtime.files import Reading
from symserve.runtime.model import load_model
from tests.repository.files import put, put_digits
from tests.support import DIGITS


@pytest.fixture
def load(cache):
    readings = []

    def loading(path, **settings):
        config = read_config(flags={"paths": [path], **settings}, environment={})
        ((name, versions),) = Finder(config).scan().items()
        readings.append(reading := Reading(versions["1"], {}))
        settings = config.settings_for(name)
        return load_model(name, "1", reading, settings, config.limits, Conversions(config))

    yield loading
    for reading in readings:
        reading.discard()


@pytest.fixture
def children(monkeypatch):
    """Stands in for the converter, where only the caching is of interest."""

    def run_child(self, path, options, folder):
        started.append(path)
        put(folder / "model.onnx", 1)

    started = []
    monkeypatch.setattr(Conversions, "_run_child", run_child)
    return started


def test_gives_mxnets_answers_with_no_cache_to_write_to(load, root, cache):
    put(cache.parent, b"a file, so that no folder can be made, even by root")
    served = load(put_digits(root))
    with np.load(DIGITS / "expected.npz") as recorded:
        (output,) = served.session.run({"data": recorded["in:data"]}).values()
        np.testing.assert_allclose(output, recorded["out:0"], atol=1e-5)
    assert len(served.metadata.labels) == 10


def test_a_link_in_an_archive_is_not_followed(load, root, tmp_path):
    source = put_digits(tmp_path / "source")
    (source / "synset.txt").unlink()
    (source / "synset.txt").symlink_to(DIGITS / "synset.txt")
    with tarfile.open(root / "a.tar.gz", "w:gz") as archive:
        archive.add(source, ".")
    with pytest.raises(SymserveError, match=r"synset\.txt: it is a link"):
        load(root)
    with pytest.raises(SymserveError, match="link to a file outside the repository"):
        load(source)  # as it is once something else has unpacked it


def test_is_found_again_by_content_alone(load, root, children, monkeypatch):
    first = load(put_digits(root / "a")).session.path
    assert load(put_digits(root / "b")).session.path == first
    assert len(children) == 1

    plugin = put(root / "plugin.py", b"")
    changes = [
        lambda: put(root / "a/synset.txt", b"other"),
        lambda: put(root / "a/digits-0031.params", b""),
        lambda: put(root / "a/code/inference.py", b""),
        lambda: put(root / "a/MAR-INF/MANIFEST.json", b"{}"),
        lambda: put(root / "a/handler.py", b""),
        lambda: put(plugin, b"# edited"),
        lambda: monkeypatch.setattr(symserve, "__version__", "99"),
    ]
    paths = [first, load(root / "a", plugins=[plugin]).session.path]
    for change in changes:
        change()
        paths.append(load(root / "a", plugins=[plugin]).session.path)
    paths.append(load(root / "a", plugins=[plugin], models={"a": {"static": True}}).session.path)
    assert len(set(paths)) == len(children) == 10


def test_a_damaged_entry_is_made_again(load, root, children):
    cached = load(put_digits(root)).session.path
    put(cached, 2)
    assert load(root).session.run({"x": [0.0]})["y"] == 1


def test_keeps_the_most_recently_used_within_its_size(load, root, cache, children):
    def use(name):
        put(put_digits(root) / "synset.txt", name)
        return load(root, cache_bytes=2 * size + size // 2).session.path

    size = put(root.parent / "size.onnx", 1).stat().st_size + 64
    a, b, _, c = map(use, (b"a", b"b", b"a", b"c"))
    assert set(cache.iterdir()) == {a.parent, c.parent}
    assert not b.exists()
    shutil.rmtree(cache)
    load(root, cache_bytes=0)
    assert not cache.exists()


def test_a_file_that_changes_during_conversion_is_not_cached(load, root, cache, monkeypatch):
    def run_child(self, path, options, folder):
        put(folder / "model.onnx", 1)
        put(root / "synset.txt", b"changed")

    monkeypatch.setattr(Conversions, "_run_child", run_child)
    with pytest.raises(SymserveError, match="changed while"):
        load(put_digits(root))
    assert not cache.exists()


def test_needs_no_temporary_folder_if_it_has_a_cache(load, root, cache, children, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(root / "missing"))
    assert load(put_digits(root)).session.path.is_relative_to(cache)
