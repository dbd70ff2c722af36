"""What default monitoring costs in requests a second, and in memory.

Each round has a fresh server, so that it pays for building the tapped session too. A round is long
enough for the budget to have earned that back.
"""

import re
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import symserve
from benchmarks.conversion import resnet50
from benchmarks.load import fetch, launched, megabytes, rate
from benchmarks.networks import RANDOM, mlp, request_for
from benchmarks.tables import print_head, print_row
from tests.checkpoints import Sketch


def small(folder):
    model, shape = mlp()
    return model, *request_for(RANDOM.normal(size=shape).astype(np.float32), binary=False)


def large(folder):
    resnet50(sketch := Sketch())
    model = symserve.convert(sketch.save(folder), shapes={"data": ("N", 3, 224, 224)})
    image = RANDOM.normal(size=(3, 224, 224)).astype(np.float32)
    return model, image.tobytes(), {"Inference-Header-Content-Length": "0"}


#: The model, the connections, and the seconds of a round.
WORK = {"Small MLP": (small, 32, 5), "ResNet-50": (large, 4, 60)}


def one_round(file, flags, body, headers, connections, seconds):
    """The rate, the resident and the peak memory in MB, and the samples taken."""
    command = [sys.executable, "-m", "symserve", "serve", file, *flags]
    with launched(command, "--host") as (process, address):
        fetch(f"{address}/v2/health/ready")
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # forgets the peak of loading
        found = rate(f"{address}/v2/models/model/infer", body, headers, connections, seconds)
        memory = megabytes(process), megabytes(process, "VmHWM")
        metrics = fetch(f"{address}/metrics").decode()
    samples = re.findall(r"^symserve_monitor_samples_total\S+ (.*)", metrics, re.MULTILINE)
    return found, *memory, sum(map(float, samples))


def main(rounds=3, seconds=None):
    print_head(
        "Model", "Off, per second", "On", "Cost", "Samples", "More memory, MB", "More at the peak"
    )
    for name, (make, connections, usual_seconds) in WORK.items():
        with tempfile.TemporaryDirectory() as folder:
            model, *request = make(Path(folder))
            onnx.save(model, file := Path(folder, "model.onnx"))
            results = [
                one_round(file, flags, *request, connections, seconds or usual_seconds)
                for _ in range(rounds)
                for flags in (["--no-monitor"], [])
            ]
        off, on = (list(map(statistics.median, zip(*results[i::2], strict=True))) for i in (0, 1))
        figures = (f"{n:,.0f}" for n in (on[3], on[1] - off[1], on[2] - off[2]))
        print_row(name, f"{off[0]:,.1f}", f"{on[0]:,.1f}", f"{1 - on[0] / off[0]:.1%}", *figures)
