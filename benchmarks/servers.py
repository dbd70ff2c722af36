"""Symserve and its peers. Each serves one ONNX file, from `x` to `y`, on 127.0.0.1 and one core.

The peers run it under onnxruntime through the code in wrappers/, with logs and metrics off.
"""

import json
import os
import shutil
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnx
import onnxruntime

from benchmarks import multi_model_server
from benchmarks.load import ON_SERVER_CORE, fetch, started
from benchmarks.peers import peer_python

WRAPPERS = Path(__file__).resolve().with_name("wrappers")
INFER = "/v2/models/model/infer"


class Server(NamedTuple):
    name: str
    #: Returns its Python.
    install: Callable
    #: Of that Python, the model's file and the largest batch: a context that yields the URL.
    start: Callable
    #: The settings to try for the largest batch. A batch waits at most 1 ms to fill.
    batches: tuple = (1, 16)
    takes_binary: bool = True
    warm_up_seconds: int = 1


def environment(name, *packages):
    return partial(
        peer_python, name, *packages, f"onnxruntime=={onnxruntime.__version__}", "orjson"
    )


def start_symserve(python, file, batch):
    return started([python, "-m", "symserve", "serve", file], "--host", INFER)


def start_wrapper(script, python, file, batch, *, flags=(), host_flag="--host", path=INFER):
    command = [python, WRAPPERS / script, *flags]
    # What they leave behind then goes with the model's folder.
    names = "TMPDIR", "MLSERVER_METRICS_DIR", "MLSERVER_ENVIRONMENTS_DIR"
    folders = dict.fromkeys(names, file.parent)
    return started(command, host_flag, path, MODEL=file, BATCH=batch, **folders)


@contextmanager
def start_triton(python, file, batch):
    """The server that comes inside PyTriton, without PyTriton's own hop to another process."""
    (home,) = python.parents[1].glob("lib/python*/site-packages/pytriton/tritonserver")
    packages, graph = home.parents[1], onnx.load(file).graph
    if not (stub := home / "backends/python/triton_python_backend_stub").exists():
        shutil.copy(
            home / "python_backend_stubs" / sysconfig.get_python_version() / stub.name, stub
        )
    config = ['backend: "python"', f"max_batch_size: {batch}"]
    for kind, (value,) in (("input", graph.input), ("output", graph.output)):
        dims = [dim.dim_value for dim in value.type.tensor_type.shape.dim[1:]]
        config.append(f'{kind} {{ name: "{value.name}", data_type: TYPE_FP32, dims: {dims} }}')
    if batch > 1:
        config.append("dynamic_batching { max_queue_delay_microseconds: 1000 }")
    with tempfile.TemporaryDirectory() as repository:
        (model := Path(repository, "model/1")).mkdir(parents=True)
        (model.parent / "config.pbtxt").write_text("\n".join(config))
        shutil.copy(WRAPPERS / "for_triton.py", model / "model.py")
        shutil.copy(WRAPPERS / "inference.py", model)
        command = [home / "bin/tritonserver", f"--model-repository={repository}"]
        command += [f"--backend-directory={home}/backends", "--log-info=false"]
        command += ["--log-warning=false", "--pinned-memory-pool-byte-size=0"]
        command += ["--allow-grpc=false", "--allow-metrics=false", "--http-thread-count=2"]
        command += ["--allow-sagemaker=false", "--allow-vertex-ai=false"]
        paths = {
            "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib:{packages}/nvidia_pytriton.libs",
            "PATH": f"{python.parent}:{os.environ['PATH']}",  # how it finds the environment
        }
        with started(
            command, "--http-address", INFER, "--http-port", MODEL=file, BATCH=batch, **paths
        ) as url:
            yield url


def install_mms():
    multi_model_server.install()
    return peer_python("mms", "onnxruntime", "orjson")  # the newest for its older Python


@contextmanager
def start_mms(python, file, batch):
    manifest = {"runtime": "python", "model": {"modelName": "model", "handler": "for_mms:handle"}}
    with zipfile.ZipFile(archive := file.with_suffix(".mar"), "w") as contents:
        contents.writestr("MAR-INF/MANIFEST.json", json.dumps(manifest))
        for name in ("for_mms.py", "inference.py"):
            contents.write(WRAPPERS / name, name)
    management = next(multi_model_server.free_addresses())
    with multi_model_server.running(
        python, archive, *ON_SERVER_CORE, management=management, MODEL=str(file), BATCH=str(batch)
    ) as url:
        # Only its management API can set a batch.
        query = f"url={archive.name}&model_name=tuned&batch_size={batch}&max_batch_delay=1"
        register = f"{management}/models?{query}&initial_workers=1&synchronous=true"
        fetch(register, b"")
        yield url.removesuffix("model") + "tuned"


SYMSERVE = Server("Symserve", lambda: sys.executable, start_symserve, batches=(1,))
MOSEC = Server(
    "mosec",
    environment("mosec", "mosec==0.9.8"),
    partial(
        start_wrapper,
        "for_mosec.py",
        flags=["--log-level", "error"],
        host_flag="--address",
        path="/inference",
    ),
)
#: By the names that the command line takes.
PEERS = {
    "mosec": MOSEC,
    "triton": Server(
        "Triton's Python backend", environment("triton", "nvidia-pytriton==0.7.0"), start_triton
    ),
    "mms": Server("Multi Model Server", install_mms, start_mms, warm_up_seconds=8),  # for Java
    "mlserver": Server(
        "MLServer",
        environment("mlserver", "mlserver==1.7.1", "uvloop==0.21.0", "httptools"),
        partial(start_wrapper, "for_mlserver.py"),
        takes_binary=False,
    ),
    "kserve": Server(
        "KServe",
        environment("kserve", "kserve==0.21.0"),
        partial(start_wrapper, "for_kserve.py"),
        batches=(1,),  # its batcher is a Kubernetes sidecar
    ),
}
