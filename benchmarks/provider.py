"""Every conformance model with the CPU provider's kernels and without, on one core."""

import json
import os
import runpy
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import onnx

import symserve
from benchmarks.models import CONFORMANCE, milliseconds, on_cores, require_models, stage, timed
from benchmarks.tables import print_head, print_row
from symserve.ops.plugins import load_plugins

SOCKEYE = Path(__file__).parents[1] / "examples/sockeye/plugin.py"
START = "import sys, symserve; symserve.Session(sys.argv[1], threads=1, accelerate={})"


def convert(name, folder):
    """As the conformance check does: free on the axes that differ between its recordings."""
    inputs = stage(name, folder)
    sys.path.append(os.fspath(CONFORMANCE))
    check = runpy.run_path(CONFORMANCE / "check.py")
    case = json.loads((folder / "case.json").read_text())
    model = symserve.convert(
        folder / "model-symbol.json",
        shapes=check["input_shapes"](list(map(check["read_recording"], folder.glob("io*.npz")))),
        dtypes={key: spec["dtype"] for key, spec in case["inputs"].items()},
        outputs=case["outputs"] if case.get("cut") else None,
    )
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx", {value.name: inputs[value.name] for value in model.graph.input}


def measure(file, inputs):
    sessions = [symserve.Session(file, threads=1, accelerate=on) for on in (False, True)]
    if not sessions[1].claims:
        return None
    without, with_ = milliseconds(
        [partial(timed, partial(s.run, inputs)) for s in sessions], 7, 0.03
    )
    commands = ([sys.executable, "-c", START.format(on), file] for on in (False, True))
    starts = [partial(timed, partial(subprocess.run, command, check=True)) for command in commands]
    slow, fast = milliseconds(starts, 1, 0)
    return without, with_, (fast - slow) / 1000


def main():
    require_models()
    load_plugins([SOCKEYE])
    print_head("Model", "Without, ms", "With, ms", "Gain", "Start, s more")
    untouched = 0
    for case in sorted((CONFORMANCE / "models").iterdir()):
        with tempfile.TemporaryDirectory() as folder, on_cores(1):
            figures = measure(*convert(case.name, Path(folder)))
        if figures is None:
            untouched += 1
            continue
        without, with_, start = figures
        gain = f"{without / with_:.2f}x"
        print_row(case.name, f"{without:.3g}", f"{with_:.3g}", gain, f"{start:.2f}")
    print(f"\nIt takes no node of the other {untouched}.")
