import os

import pytest

from symserve.cli.config_reader import read_config
from symserve.runtime.discovery import Finder
from tests.repository.files import put

CHECKPOINT = "net-symbol.json net-0000.params"


def finder_for(*paths, **settings):
    return Finder(read_config(flags={"paths": paths, **settings}, environment={}))


def lay_out(root, names):
    for name in names.split():
        put(root / name, b"")


def summary(finder, root):
    return {
        f"{name}/{version}": (source.fault and "fault") or str(source.path.relative_to(root))
        for name, versions in finder.scan().items()
        for version, source in versions.items()
    }


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("", {}),
        ("a.onnx README.md", {"models/1": "a.onnx"}),
        ("a.tar.gz", {"models/1": "a.tar.gz"}),
        (f"{CHECKPOINT} code/inference.py", {"models/1": "net-symbol.json"}),
        (f"{CHECKPOINT} net.onnx", {"models/1": "net.onnx"}),
        ("a-symbol.json b-symbol.json MAR-INF/MANIFEST.json", {"models/1": "a-symbol.json"}),
        ("a.onnx B.ONNX c.mar", {"a/1": "a.onnx", "B/1": "B.ONNX", "c/1": "c.mar"}),
        (f"a.onnx {CHECKPOINT}", {"a/1": "a.onnx", "net/1": "net-symbol.json"}),
        ("a/x.onnx", {"a/1": "a/x.onnx"}),
        ("a/model.onnx a/model_int8.onnx", {"a/1": "a/model.onnx"}),
        ("a/x.onnx a/y.onnx", {"a/1": "fault"}),
        ("a.onnx a/x.onnx b.onnx", {"a/1": "fault", "b/1": "b.onnx"}),
        (
            "a/config.pbtxt a/2/model.onnx a/010/m-symbol.json a/3/notes a/old/model.onnx",
            {"a/2": "a/2/model.onnx", "a/10": "a/010/m-symbol.json"},
        ),
        ("1/model.onnx 2/model.onnx", {"models/1": "1/model.onnx", "models/2": "2/model.onnx"}),
        ("7/1/model.onnx", {"7/1": "7/1/model.onnx"}),
        (
            "a.onnx .a.onnx.Xq3 ._a.onnx b.onnx.part .git/x.onnx lost+found/x.onnx __MACOSX/a.onnx",
            {"models/1": "a.onnx"},
        ),
    ],
)
def test_layouts(files, expected, root):
    lay_out(root, files)
    assert summary(finder_for(root), root) == expected


@pytest.mark.parametrize("given", ["net", "net-symbol.json", "net-0000.params"])
def test_a_checkpoint_by_any_of_its_names(given, root):
    own = f"{CHECKPOINT} synset.txt"
    lay_out(root, f"{own} other-0000.params server.log train.py")
    files = finder_for(root / given).scan()["net"]["1"].files
    assert {file.name for file in files} == set(own.split())


def test_told_how_to_convert_it_takes_the_checkpoint(root):
    lay_out(root, f"{CHECKPOINT} net.onnx")
    finder = finder_for(root, models={"net": {"outputs": "fc"}})
    assert summary(finder, root) == {"models/1": "net-symbol.json"}


def test_names_hold_while_neighbours_come_and_go(root):
    lay_out(root, "a.onnx")
    finder = finder_for(root)
    finder.scan()
    (root / "a.onnx").rename(root / "a2.onnx")
    assert summary(finder, root) == {"models/1": "a2.onnx"}
    lay_out(root, "b.onnx")
    assert summary(finder, root) == {"models/1": "a2.onnx", "b/1": "b.onnx"}
    (root / "a2.onnx").unlink()
    assert summary(finder, root) == {"b/1": "b.onnx"}


def test_a_lone_file_lends_its_name_only_if_that_is_free(root):
    lay_out(root, "a/model.onnx b/model.onnx c/a.onnx d/e.onnx")
    finder = finder_for(*(root / name for name in "abcd"))
    finder.scan()
    assert finder.aliases == {"e": "d"}


def test_an_empty_folder_is_a_repository(root):
    finder = finder_for(root)
    finder.scan()
    lay_out(root, "a.onnx")
    assert summary(finder, root) == {"a/1": "a.onnx"}


def test_what_is_no_file_is_passed_over(root):
    lay_out(root, "a.onnx b.onnx")
    os.mkfifo(root / "pipe.onnx")
    (root / "loop.onnx").symlink_to("loop.onnx")
    (root / "dangling.onnx").symlink_to("nowhere")
    assert finder_for(root).scan().keys() == {"a", "b"}


def test_a_path_that_cannot_be_read_keeps_its_models(root):
    lay_out(root, "a.onnx b.onnx")
    finder = finder_for(root)
    before = finder.scan()
    root.rename(root.with_name("elsewhere"))
    assert finder.scan() == before
    assert finder.unreadable.keys() == {root}
