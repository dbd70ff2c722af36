"""Outside programs, which .ci/tools installs."""

import os
import random
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest

from tests.support import ROOT

# Below the ports that the system hands out, so that no other test is given one meanwhile.
_PORTS = iter(random.Random(os.getpid()).sample(range(20000, 32000), 1000))


def program(name):
    path = shutil.which(name, path=ROOT / ".tools/bin") or shutil.which(name)
    return path or pytest.skip(f"needs {name}; see .ci/tools")


def run(*command, check=True, **options):
    command = list(map(str, command))
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


@contextmanager
def running(log, *command, **options):
    with log.open("w") as output:
        options |= {"stdout": output, "stderr": subprocess.STDOUT, "start_new_session": True}
        with subprocess.Popen(list(map(str, command)), **options) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)


def free_port():
    for port in _PORTS:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no free port")


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_for(condition, explain=str):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.05)
    return value
