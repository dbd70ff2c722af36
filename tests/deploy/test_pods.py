"""The image and the rendered pods start a real server: not as root, and on a read-only root."""

import json
import re
import shlex
import shutil
import tarfile
import threading
import tomllib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnx
import pytest

from tests.deploy.chart import CHART, helm, profile, render
from tests.deploy.pods import started
from tests.deploy.programs import free_port, listens, program, run, running, wait_for
from tests.support import DIGITS, ROOT, model, tensor

pytestmark = pytest.mark.xdist_group("image")

NEGATE = model("(float[N,2] x) => (float[N,2] y) { y = Neg(x) }")
PAIR = {"inputs": [tensor("x", "FP32", [1, 2], [1, 2])]}


def follow_the_notes(server, *options, key=""):
    """The reply to the request that `helm install` prints."""
    notes = helm("install", "demo", CHART, "--dry-run=client", profile("default"), *options).stdout
    line = re.search(r"^ +curl (.*)", notes.partition("\nNOTES:")[2], re.MULTILINE)[1]
    words = shlex.split(line.replace(":8080/", f":{server.port}/").replace("$KEY", key))
    return json.loads(run(program("curl"), "--fail", "--noproxy", "*", *words, cwd=ROOT).stdout)


def helm_test(pod, objects, server, check=True, **namespace):
    tester = pod(objects, objects["Pod"]["spec"], **namespace)
    name, (port,) = objects["Service"]["metadata"]["name"], objects["Service"]["spec"]["ports"]
    arguments = tester.main["args"]
    arguments[arguments.index(f"http://{name}:{port['port']}")] = f"http://127.0.0.1:{server.port}"
    return tester.complete(tester.main, check)


def test_the_image_meets_sagemakers_contract(images, tmp_path):
    *_, image = images.values()
    assert image.user[0] != 0
    assert image.env["SYMSERVE_HOST"] == "0.0.0.0"
    unpacked, scratch, port = tmp_path / "model", tmp_path / "tmp", free_port()
    unpacked.mkdir()
    scratch.mkdir()
    shutil.copy(DIGITS / "digits-symbol.json", unpacked / "model-symbol.json")
    shutil.copy(DIGITS / "digits-0030.params", unpacked / "model-0000.params")
    (unpacked / "model-shapes.json").write_text('[{"name": "data", "shape": [1, 1, 8, 8]}]')
    environment = image.env | {"SAGEMAKER_BIND_TO_PORT": port, "SYMSERVE_HOST": "127.0.0.1"}
    mounts = {"readable": image.files | {"/opt/ml/model": unpacked}, "writable": {"/tmp": scratch}}
    command = [*image.entrypoint, "serve"]
    with started(tmp_path, port, command, environment, image.user, **mounts) as server:
        server.wait_until("/ping")
        with np.load(DIGITS / "expected.npz") as mxnet:
            body, expected = json.dumps(mxnet["in:data"].tolist()), mxnet["out:0"]
        reply = server.request("POST", "/invocations", body, {"Content-Type": "application/json"})
        np.testing.assert_allclose(json.loads(reply[2]), expected, atol=1e-5)
        server.stop(30)


def test_the_cuda_target_names_an_extra_that_exists():
    """Of any other, pip only warns."""
    (extra,) = re.findall(r"/src\[(\w+)\]", (ROOT / "Dockerfile").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert extra in project["optional-dependencies"]


def test_the_default_values_serve_the_example(pod):
    objects = render()
    replica = pod(objects)
    with replica.ready() as server:
        assert np.argmax(follow_the_notes(server)["outputs"][0]["data"]) == 7
        assert re.fullmatch(r"digits: \w+ \[1, 10\]\n", helm_test(pod, objects, server).stdout)
        server.stop(30)
    assert list(replica.volumes["cache"].rglob("*.onnx"))
    assert all(map(json.loads, server.log.splitlines()))


def test_a_pod_can_write_to_its_volumes_alone_and_run_nothing_from_them(pod):
    replica = pod(render())
    script = """id -u; python -c 'import symserve; print(symserve.__file__)'
    for folder in / /etc /usr /opt/symserve /etc/symserve/config /dev/shm /tmp /var/cache/symserve
    do cp /bin/true $folder/program && echo wrote $folder && $folder/program && echo ran; done"""
    result = replica.complete(replica.main | {"command": ["sh", "-c"], "args": [script]}, False)
    user, package, *writes = result.stdout.splitlines()
    assert user == "65532"
    assert package.startswith("/opt/symserve/")
    assert writes == ["wrote /tmp", "wrote /var/cache/symserve"]


def test_our_provider_works_and_a_restarted_container_finds_its_caches(pod, tmp_path):
    claim = tmp_path / "claim"
    shutil.copytree(ROOT / "examples/kernel", claim / "custom")
    chain = "(float[N,2] x) => (float[N,2] y) { a = Neg(x) b = Mul(a, x) y = Add(b, x) }"
    onnx.save(model(chain), claim / "chain.onnx")
    plugins = ["/models/claim/models/custom/plugin.py"]
    objects = render({"models": {"claim": {"name": "models"}}, "config": {"plugins": plugins}})
    replica, caches = pod(objects, claims={"models": claim}), []
    for _ in range(2):
        with replica.ready() as server:
            _, reply = server.infer("custom", {"inputs": [tensor("data", "FP32", [1, 2], [3, 4])]})
            assert reply["outputs"][0]["data"] == pytest.approx([0.6, 0.8])
            assert server.infer("chain", PAIR)[1]["outputs"][0]["data"] == [0, -2]
            server.stop(30)
        kernels = (replica.volumes["cache"] / "kernels").iterdir()
        caches.append(({file: file.stat().st_ino for file in kernels}, "converting" in server.log))
    (first, converted), (second, converted_again) = caches
    assert len(first) >= 3  # the provider's dispatch, the fused chain and the custom kernel
    assert second == first
    assert (converted, converted_again) == (True, False)


def test_a_pod_without_its_gpu_exits_and_says_why(pod):
    """The sandbox has no GPU, whatever this machine has."""
    replica = pod(render({}, profile("gpu")))
    with replica.started() as server:
        assert server.process.wait(120) == 1
        assert "cannot use cuda:0" in server.log


@contextmanager
def web_server(content):
    """Redirects to a name without a suffix, as model hubs do. Yields its address and its log."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_response(200 if self.path == "/blob" else 302)
            self.send_header("Location", "/blob")
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", paths
        finally:
            server.shutdown()


@pytest.fixture
def storage(tmp_path):
    """A real S3 server with a SageMaker archive. Yields the Secret that opens it."""
    (tmp_path / "s3/models/faces").mkdir(parents=True)
    with tarfile.open(tmp_path / "s3/models/faces/model.tar.gz", "w:gz") as archive:
        archive.add(DIGITS, ".")
    port = free_port()
    command = [program("rclone"), "serve", "s3", tmp_path / "s3", f"--addr=127.0.0.1:{port}"]
    with running(
        tmp_path / "s3.log", *command, "--auth-key=reader,password", env={"HOME": str(tmp_path)}
    ):
        wait_for(lambda: listens(port), (tmp_path / "s3.log").read_text)
        yield {
            "AWS_ACCESS_KEY_ID": "reader",
            "AWS_SECRET_ACCESS_KEY": "password",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RCLONE_S3_PROVIDER": "Other",
            "RCLONE_S3_ENDPOINT": f"http://127.0.0.1:{port}",
        }


def test_every_source_of_models_behind_a_key(pod, storage, tmp_path):
    (tmp_path / "claim/production/negate/3").mkdir(parents=True)
    onnx.save(NEGATE, tmp_path / "claim/production/negate/3/model.onnx")
    secrets = {"storage": storage, "symserve-keys": {"keys": "\ufeff# ours\r\nsesame\r\n"}}
    path = "/a;b$(HOME)$$.onnx?signature=$(HOME)&x='y'`id`"
    with web_server(NEGATE.SerializeToString()) as (address, requested):
        values = {
            "models": {"downloads": {"scenes": address + path}},
            "config": {"limits": {"body_bytes": 1 << 20}},
            "test": {"requests": {"scenes": PAIR}},
        }
        objects = render(values, profile("everything"))
        replica = pod(objects, secrets=secrets, claims={"models": tmp_path / "claim"})
        # A node that restarts runs init containers again, on the same volumes.
        replica.complete(replica.spec["initContainers"][0])
        with replica.ready() as server:
            assert requested == [path, "/blob"]
            assert server.infer("negate", PAIR)[0] == 401
            assert server.answers(objects["ServiceMonitor"]["spec"]["endpoints"][0]["path"])
            listed = follow_the_notes(server, profile("everything"), key="sesame")
            assert {each["name"] for each in listed} == {"digits", "faces", "negate", "scenes"}
            assert len(helm_test(pod, objects, server, secrets=secrets).stdout.splitlines()) == 4

            wrong = render({"test": {"requests": {"digits": PAIR}}}, profile("everything"))
            failure = helm_test(pod, wrong, server, check=False, secrets=secrets)
            assert failure.returncode == 1
            assert failure.stderr.startswith("/v2/models/digits/infer: 400")

            large = {"Authorization": "Bearer sesame", "Content-Length": (1 << 20) + 1}
            assert server.request("POST", "/v2/models/negate/infer", None, large)[0] == 413
            scraped = server.request("GET", "/metrics")[2].decode()
            _, queue = objects["HorizontalPodAutoscaler"]["spec"]["metrics"]
            assert f"# TYPE {queue['pods']['metric']['name']} gauge" in scraped


def test_a_mistyped_prefix_fails_the_download(pod, storage):
    values = {"models": {"downloads": {"a": "s3://models/fcaes"}}, "downloader": {"secret": "s3"}}
    replica = pod(render(values), secrets={"s3": storage})
    result = replica.complete(replica.spec["initContainers"][0], check=False)
    assert result.returncode == 9, result.stderr  # rclone's "no files transferred"
