"""The real Multi Model Server, with its stock vision handler.

It needs Java, and a Python 3.10, which MXNET_PYTHON names.
"""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import zipfile
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from benchmarks.load import fetch
from benchmarks.peers import peer_python

_NO_LOGS = '<Configuration><Loggers><Root level="off"/></Loggers></Configuration>'


def install():
    if not shutil.which("java"):
        raise SystemExit("Multi Model Server needs Java (Debian: apt-get install default-jre)")
    packages = "multi-model-server==1.1.11", "mxnet==1.9.1", "numpy==1.23.5", "setuptools<80"
    return peer_python("mms", *packages, base=os.environ.get("MXNET_PYTHON", "python3.10"))


def write_archive(python, folder, shape, labels):
    """Pack the folder's checkpoint, `model`, with the handler that the server itself ships."""
    (handler,) = python.parents[1].glob("lib/*/*/mms/model_service/mxnet_vision_service.py")
    parts = {
        "Symbol": "model-symbol.json",
        "Parameters": "model-0000.params",
        "Signature": "signature.json",
        "Service": handler.name,
    }
    manifest = {"Model": {"Model-Name": "model", **parts}, "Engine": {"MXNet": 1.9}}
    signature = {
        "inputs": [{"data_name": "data", "data_shape": shape}],
        "input_type": "image/jpeg",
        "output_type": "application/json",
    }
    with zipfile.ZipFile(path := folder / "model.model", "w") as archive:
        for file in (folder / parts["Symbol"], folder / parts["Parameters"], handler):
            archive.write(file, file.name)
        archive.writestr("MANIFEST.json", json.dumps(manifest))
        archive.writestr("signature.json", json.dumps(signature))
        archive.writestr("synset.txt", "\n".join(labels))
    return path


@contextmanager
def running(python, archive, *launcher, workers=1, management=None, **environment):
    """Yields the URL to post images to. The model may still be loading."""
    inference, spare = islice(free_addresses(), 2)
    with tempfile.TemporaryDirectory() as folder:
        (logs := Path(folder, "logs.xml")).write_text(_NO_LOGS)
        settings = {
            "inference_address": inference,
            "management_address": management or spare,
            "default_workers_per_model": workers,
            "metric_time_interval": 3600,
        }
        (config := Path(folder, "config")).write_text(
            "".join(f"{key}={value}\n" for key, value in settings.items())
        )
        command = [*launcher, python.with_name("multi-model-server"), "--start", "--foreground"]
        command += ["--mms-config", config, "--log-config", logs, "--model-store", archive.parent]
        with subprocess.Popen(
            [*map(str, command), "--models", f"model={archive.name}"],
            cwd=folder,
            env=os.environ | {"TEMP": folder, "TMPDIR": folder, **environment},
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        ) as process:
            try:
                yield f"{inference}/predictions/model"
            finally:
                os.killpg(process.pid, signal.SIGKILL)  # its Java and Python children too


def predict(url, image):
    """Waits for the server to start, too."""
    return json.loads(fetch(url, image, {"Content-Type": "image/jpeg"}))


def free_addresses():
    """The system would pick a port past 32767, which this server refuses."""
    for port in random.sample(range(20_000, 32_768), 100):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield f"http://127.0.0.1:{port}"
