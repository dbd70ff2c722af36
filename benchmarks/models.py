"""Milliseconds a run on one core: MXNet, its own exporter's file, and ours in float32 and int8.

Both ONNX files run under plain onnxruntime. The models are conformance cases, from the folder that
SYMSERVE_CONFORMANCE names. MXNET_PYTHON names a Python 3.10, which MXNet needs.
"""

import os
import runpy
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

import symserve
from benchmarks.peers import peer_python

CONFORMANCE = Path(
    os.environ.get("SYMSERVE_CONFORMANCE", Path(__file__).parents[2] / "shared/conformance")
)
MODELS = [
    "gluon_resnet50_v1",
    "gluon_resnet50_v2",
    "gluon_mobilenetv2",
    "arcface_r100",
    "retinaface_mnet25",
    "gluonnlp_bert_base",
]
INT8 = MODELS[:3]
ROUNDS, RUNS_A_ROUND = 10, 5


def stage(name, folder):
    case = CONFORMANCE / "models" / name
    for file in case.iterdir():
        shutil.copyfile(file, folder / file.name)
    if (case / "weights.json").exists():
        runpy.run_path(CONFORMANCE / "seed_weights.py")["write_params"](
            case, folder / "model-0000.params"
        )
    with np.load(folder / "io.npz") as recording:
        return {key[3:]: recording[key] for key in recording if key.startswith("in:")}


def timer(model, inputs, expected, tolerance):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    for actual, wanted in zip(session.run(None, inputs), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=tolerance * np.abs(wanted).max())

    def seconds():
        started = time.perf_counter()
        session.run(None, inputs)
        return time.perf_counter() - started

    return seconds


def measure(name, folder, python):
    inputs = stage(name, folder)
    command = [python, Path(__file__).with_name("mxnet_worker.py"), folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        command, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True, **pipes
    ) as mxnet:

        def mxnet_seconds():
            print(file=mxnet.stdin, flush=True)
            return float(mxnet.stdout.readline())

        if "ready\n" not in mxnet.stdout:
            raise SystemExit(f"MXNet failed on {name}")
        with np.load(folder / "mxnet.npz") as arrays:
            expected = list(arrays.values())
        shapes = {key: array.shape for key, array in inputs.items()}
        ours = symserve.convert(folder, shapes=shapes).SerializeToString()
        timers = [
            mxnet_seconds,
            *(timer(m, inputs, expected, 1e-3) for m in (folder / "exported.onnx", ours)),
        ]
        if name in INT8:
            noise = np.random.default_rng(0).normal(0, 0.1, (16, *shapes["data"][1:]))
            np.save(folder / "samples.npy", inputs["data"] + noise)
            small = symserve.convert(
                folder, shapes=shapes, precision="int8", calibration=folder / "samples.npy"
            )
            timers.append(timer(small.SerializeToString(), inputs, expected, 0.2))
        # They take turns, each for a few runs, so that it is timed with its own weights in cache.
        rounds = [
            [statistics.median(each() for _ in range(RUNS_A_ROUND)) for each in timers]
            for _ in range(ROUNDS)
        ]
    return [1000 * statistics.median(column) for column in zip(*rounds, strict=True)]


def main():
    if not CONFORMANCE.is_dir():
        raise SystemExit(
            f"the model benchmark needs the conformance cases, and {CONFORMANCE} is not there"
        )
    base = os.environ.get("MXNET_PYTHON", "python3.10")
    python = peer_python("mxnet", "mxnet==1.9.1", "numpy==1.23.5", "onnx==1.12.0", base=base)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    print("| Model | MXNet | Its exporter | Symserve | Over MXNet | int8 | Over MXNet |")
    print("| --- " * 7 + "|")
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            mxnet, exporter, *ours = measure(name, Path(folder), python)
        cells = [cell for time_ in ours for cell in (f"{time_:.2f}", f"{mxnet / time_:.2f}x")]
        print(
            f"| {name} | {mxnet:.2f} | {exporter:.2f} | {' | '.join([*cells, '', ''][:4])} |",
            flush=True,
        )
    os.sched_setaffinity(0, cores)
