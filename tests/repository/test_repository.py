import asyncio
import os
import shutil
import sys
import threading
import weakref
from contextlib import asynccontextmanager

import numpy as np
import onnx
import pytest

from symserve.cli.config_reader import read_config
from symserve.errors import ModelError, NotFoundError, UnavailableError
from symserve.runtime import model as loading
from symserve.runtime import repository as module
from symserve.runtime.batching import Job
from symserve.runtime.cpus import usable_cpus
from symserve.runtime.repository import Repository
from tests.repository.files import adder, put, put_external
from tests.support import model

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def running(*paths, wait=True, **settings):
    flags = {"paths": paths, "watch_seconds": 0.01, "threads": 1, **settings}
    repository = Repository(read_config(flags=flags, environment={}))
    task = asyncio.create_task(repository.run())
    try:
        await until(lambda: not wait or repository.started.is_set())
        yield repository
    finally:
        assert not task.done(), task.exception()
        task.cancel()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


def added(repository, name, version=None):
    return repository.find(name, version).session.run({"x": [0.0]})["y"][0]


def states(repository):
    return {f"{s.name}/{s.version}": s.state for s in repository.index()}


@pytest.fixture
def gate(monkeypatch):
    """A model named `slow` loads only once this is set."""
    event, examine = threading.Event(), loading.examine

    def waiting(session):
        assert session.path.stem != "slow" or event.wait(60)
        return examine(session)

    monkeypatch.setattr(loading, "examine", waiting)
    yield event
    event.set()


async def test_a_half_written_file_leaves_the_old_model_serving(root):
    file, new = put(root / "a.onnx", 1), adder(2).SerializeToString()
    async with running(file) as repository:
        put(file, new[: len(new) // 2])
        await until(lambda: repository.failed("a"))
        assert (added(repository, "a"), repository.ready) == (1, True)
        assert repository.index() == [("a", "1", "READY", "a.onnx is not a complete ONNX file")]
        with file.open("ab") as stream:
            stream.write(new[len(new) // 2 :])
        await until(lambda: added(repository, "a") == 2)
        assert not repository.failed("a")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("reserve", [os.ftruncate, lambda fd, n: os.posix_fallocate(fd, 0, n)])
async def test_a_download_that_stalls_with_a_gap_replaces_nothing(root, reserve):
    file, new = put(root / "a.onnx", 1), adder(2, size=1 << 18).SerializeToString()
    async with running(file) as repository:
        with file.open("wb", buffering=0) as stream:
            reserve(stream.fileno(), len(new))
            for start, end in [(0, 4096), (len(new) - 4096, None)]:
                os.pwrite(stream.fileno(), new[start:end], start)
            if stream.seek(0, os.SEEK_HOLE) == len(new):
                pytest.skip("needs a file system that shows gaps")
            await until(lambda: repository.failed("a") or added(repository, "a") != 1)
            assert repository.index() == [("a", "1", "READY", "a.onnx is still being written")]
            os.pwrite(stream.fileno(), new, 0)
        await until(lambda: added(repository, "a") == 2)


async def test_a_whole_file_may_be_sparse(root):
    with (root / "a.onnx").open("wb") as stream:
        content = adder(0, size=1 << 18).SerializeToString()
        for start in (0, len(content) - 4096):
            stream.seek(start)
            stream.write(content[start : start + 4096])
    async with running(root) as repository:
        assert repository.ready


async def test_a_model_that_loads_but_cannot_run_replaces_nothing(root):
    async with running(put(root / "a.onnx", 1)) as repository:
        text = "(float[N] x) => (float[N] y) <int64[1] i = {5000}> { y = Gather(x, i) }"
        put(root / "a.onnx", model(text))
        await until(lambda: "fails on inputs that the served" in repository.index()[0].reason)
        assert added(repository, "a") == 1


async def test_a_broken_model_at_the_start_holds_readiness_until_mended(root):
    put(root / "a.onnx", 1)
    put(root / "b.onnx", adder(2).SerializeToString()[:40])
    async with running(root) as repository:
        assert repository.unready_reason == "'b': b.onnx is not a complete ONNX file"
        with pytest.raises(UnavailableError, match="not a complete"):
            repository.find("b")
        put(root / "b.onnx", 2)
        await until(lambda: repository.ready)
        assert added(repository, "b") == 2


async def test_not_ready_while_loading_at_the_start(root, gate):
    async with running(put(root / "slow.onnx", 1), wait=False) as repository:
        assert states(repository) == {"slow/1": "LOADING"}
        assert repository.unready_reason == "'slow': loading"
        gate.set()
        await until(lambda: repository.ready)


async def test_an_empty_server_is_not_ready_and_later_models_never_spoil_it(root, gate):
    async with running(root) as repository:
        assert repository.unready_reason == "no model is loaded"
        put(root / "a.onnx", 1)
        await until(lambda: repository.ready)
        put(root / "broken.onnx", b"?")
        put(root / "slow.onnx", 2)
        await until(lambda: repository.failed("broken") and "slow" in repository.loads)
        assert (repository.ready, added(repository, "a")) == (True, 1)
        gate.set()


async def test_versions_go_forward_and_back_with_no_gap(root):
    put(root / "a/9/model.onnx", 9)
    async with running(root) as repository:
        put(root / "a/10/model.onnx", 10)
        await until(lambda: added(repository, "a") == 10)
        await until(lambda: states(repository) == {"a/9": "UNAVAILABLE", "a/10": "READY"})
        shutil.rmtree(root / "a/10")
        await until(lambda: added(repository, "a") == 9)
        put(root / "a/11/model.onnx", b"?")
        shutil.rmtree(root / "a/9")
        await until(lambda: repository._entries["a"].slots["9"].missed_scans > 10)
        assert added(repository, "a") == 9
        shutil.rmtree(root / "a")
        await until(lambda: not repository.index())
        assert repository.models == repository.loads == {}


async def test_a_restart_falls_back_to_the_highest_version_that_loads(root):
    for version, content in ((1, 1), (2, 2), (3, b"?")):
        put(root / f"a/{version}/model.onnx", content)
    async with running(root) as repository:
        assert (repository.ready, repository.failed("a")) == (True, True)
        assert list(repository.models["a"]) == ["2"]
    async with running(root, versions="all") as repository:
        assert [added(repository, "a", version) for version in ("1", "2", None)] == [1, 2, 2]
        with pytest.raises(NotFoundError, match="only version 1, 2"):
            repository.find("a", "4")


async def test_a_config_map_is_updated_by_its_link(root):
    def publish(revision, amount):
        for name in ("a.onnx", "b.onnx"):
            os.utime(put(root / revision / name, amount), (0, 0))  # the same size and time
        (root / "..data_tmp").symlink_to(revision)
        (root / "..data_tmp").replace(root / "..data")

    publish("..2024_01", 1)
    for name in ("a.onnx", "b.onnx"):
        (root / name).symlink_to(f"..data/{name}")
    async with running(root) as repository:
        assert states(repository) == {"a/1": "READY", "b/1": "READY"}
        publish("..2024_02", 2)
        shutil.rmtree(root / "..2024_01")
        await until(lambda: added(repository, "a") == added(repository, "b") == 2)


async def test_load_and_unload_on_request(root):
    put(root / "a.onnx", 1)
    async with running(root, watch_seconds=3600) as repository:
        await repository.unload("a")
        assert repository.index() == [("models", "1", "UNAVAILABLE", "unloaded")]
        put(root / "a.onnx", 2)
        await repository.load("models")
        put(root / "a.onnx", b"?")
        with pytest.raises(ModelError, match="did not load"):
            await repository.load("models")
        assert added(repository, "a") == 2
        outside = put(root.parent / "outside.onnx", 3)
        for name in ("../outside", "../outside.onnx", str(outside), "", ".", "..", "a\0"):
            with pytest.raises(NotFoundError):
                await repository.load(name)


async def test_an_unloaded_model_answers_its_queue_and_is_then_freed(root):
    class Request(Job):
        def finish(self, outcome):
            answers.append(outcome[0][0])

    answers = []
    async with running(put(root / "a.onnx", 1)) as repository:
        session = weakref.ref(repository.find("a").session)
        for number in range(200):
            job = Request()
            job.inputs, job.outputs = {"x": np.full(1, number, "f4")}, ("y",)
            repository.find("a").batcher.submit(job)
        await repository.unload("a")
        await until(lambda: session() is None)
        assert answers == list(range(1, 201))
        assert states(repository) == {"a/1": "UNAVAILABLE"}


async def test_a_failure_of_the_system_is_tried_again(root, monkeypatch):
    failures, examine = [OSError(28, "No space left on device", "/var/tmp/x")], loading.examine

    def failing_once(session):
        if failures:
            raise failures.pop()
        return examine(session)

    monkeypatch.setattr(loading, "examine", failing_once)
    monkeypatch.setattr(module, "RETRY_SECONDS", 0)
    async with running(put(root / "a.onnx", 1)) as repository:
        await until(lambda: repository.ready)
        assert repository.loads["a"] == {"failure": 1, "success": 1}


async def test_each_model_sizes_its_threads_from_the_quota(root, tmp_path, monkeypatch):
    put(tmp_path / "sys/fs/cgroup/cpu.max", b"200000 100000\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(usable_cpus, "__defaults__", (tmp_path,))
    paths = [put(root / f"{name}.onnx", 1) for name in "abc"]
    async with running(*paths, threads=None) as repository:
        assert [repository.find(name).session.threads for name in "abc"] == [2, 2, 2]


async def test_labels_are_followed_and_checked(root):
    put(root / "a.onnx", model("(float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }"))
    labels = put(root.parent / "private labels/names.txt", b"cat\r\ndog\r\n")
    async with running(root, models={"a": {"labels": str(labels)}}) as repository:
        assert repository.find("a").metadata.labels == ("cat", "dog")
        put(labels, b"cat\ndog\nowl\n")
        await until(lambda: "3 labels for 2" in repository.index()[0].reason)
        labels.unlink()
        await until(lambda: "No such file" in repository.index()[0].reason)
        assert repository.index()[0].reason == "names.txt: No such file or directory"


async def test_external_data_can_be_rewritten_under_a_served_model(root):
    put(root / "sub/weights.bin", put_external(root / "a.onnx", 1, "sub/weights.bin"))
    async with running(root / "a.onnx") as repository:
        copy = repository.find("a").session.path
        put(root / "sub/weights.bin", np.full(100, 7, "f4").tobytes())
        await until(lambda: repository.failed("a"))
        assert added(repository, "a") == 1
        assert "symserve-" not in repository.index()[0].reason
        put(root / "sub/weights.bin", np.full(4096, 2, "f4").tobytes())
        await until(lambda: added(repository, "a") == 2 and not copy.exists())


@pytest.mark.parametrize(
    "location", ["../private.bin", "{outside}/private.bin", "link.bin", "up/private.bin", ".key"]
)
@pytest.mark.parametrize("holder", ["initializer", "attribute"])
async def test_external_data_stays_inside_the_repository(location, holder, root):
    data = put_external(root / "a.onnx", 1, location.format(outside=root.parent))
    put(root / ".key", data)
    (root / "link.bin").symlink_to(put(root.parent / "private.bin", data))
    (root / "up").symlink_to("..")
    if holder == "attribute":
        built = onnx.load(root / "a.onnx", load_external_data=False)
        weight = built.graph.initializer.pop()
        built.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=weight))
        put(root / "a.onnx", built)
    async with running(root / "a.onnx") as repository:
        (status,) = repository.index()
        assert status.state == "UNAVAILABLE"
        assert "outside the repository" in status.reason or "beside it" in status.reason
        assert str(root.parent) not in status.reason


async def test_a_linked_model_finds_its_data_where_it_really_lies(root):
    """As in Hugging Face's cache."""
    blobs = root.parent / "blobs"
    put(blobs / "b2", put_external(blobs / "b1", 5))
    (root / "a.onnx").symlink_to(blobs / "b1")
    (root / "weights.bin").symlink_to(blobs / "b2")
    async with running(root) as repository:
        assert added(repository, "a") == 5
