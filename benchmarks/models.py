"""Milliseconds a run: MXNet, its own exporter's file under onnxruntime, OpenVINO, and Symserve.

The models are conformance cases, from the folder that SYMSERVE_CONFORMANCE names. MXNET_PYTHON
names a Python 3.10, which MXNet needs.
"""

import os
import runpy
import shutil
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import symserve
from benchmarks.load import pinned
from benchmarks.peers import peer_python
from benchmarks.tables import print_head, print_row

CONFORMANCE = Path(
    os.environ.get("SYMSERVE_CONFORMANCE", Path(__file__).parents[2] / "shared/conformance")
)
INT8 = ["gluon_resnet50_v1", "gluon_resnet50_v2", "gluon_mobilenetv2"]
OTHERS = ["gallery_resnet18", "arcface_r100", "retinaface_mnet25", "gluonnlp_bert_base"]
BATCHED = ["gluon_resnet50_v1", "gallery_resnet18", "arcface_r100"]
#: A model, its batch and its threads.
RUNS = [
    *((name, 1, 1) for name in INT8 + OTHERS),
    *((name, 8, 1) for name in BATCHED),
    ("arcface_r100", 1, 2),
    *((name, 8, 2) for name in BATCHED),
]
ROUNDS, SECONDS_A_TURN = 7, 0.1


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


def timed(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def milliseconds(timers, rounds=ROUNDS, seconds=SECONDS_A_TURN):
    """They take turns, each for a few runs, so that it is timed with its own weights in cache."""

    def turn(timer):
        time.sleep(seconds / 4)  # the last one's threads may still be spinning
        times = [timer()]
        while sum(times) < seconds:
            times.append(timer())
        return statistics.median(times)

    turns = [list(map(turn, timers)) for _ in range(rounds)]
    return [1000 * statistics.median(column) for column in zip(*turns, strict=True)]


def on_cores(count):
    return pinned(*sorted(os.sched_getaffinity(0))[:count])


@contextmanager
def peer(name, python, folder, threads):
    """Its results, and its timer."""
    command = [python, Path(__file__).with_name("model_worker.py"), name, folder, str(threads)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as worker:
        if "ready\n" not in worker.stdout:
            raise SystemExit(f"{name} failed")

        def seconds():
            print(file=worker.stdin, flush=True)
            return float(worker.stdout.readline())

        yield list(np.load(folder / f"{name}.npz").values()), seconds


def plain_session(file, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])


def measure(name, batch, threads, folder, pythons):
    single = stage(name, folder)
    inputs = {key: np.concatenate([array] * batch) for key, array in single.items()}
    np.savez(folder / "inputs.npz", **inputs)
    convert = partial(symserve.convert, folder, shapes={k: a.shape for k, a in inputs.items()})
    onnx.save(convert(static=True, tune=False), folder / "portable.onnx")
    with ExitStack() as stack:
        (expected, mxnet), (results, openvino) = (
            stack.enter_context(peer(*each, folder, threads)) for each in pythons.items()
        )

        def check(results, tolerance):
            for actual, wanted in zip(results, expected, strict=True):
                np.testing.assert_allclose(actual, wanted, atol=tolerance * np.abs(wanted).max())

        def ours(tolerance, **options):
            session = symserve.Session(convert(**options), threads=threads)
            check(session.run(inputs).values(), tolerance)
            return partial(timed, partial(session.run, inputs))

        exported = partial(plain_session(folder / "exported.onnx", threads).run, None, inputs)
        check(exported(), 1e-3)
        check(results, 1e-3)
        timers = [mxnet, partial(timed, exported), openvino, ours(1e-3)]
        if name in INT8 and batch == 1:
            noise = np.random.default_rng(0).normal(0, 0.1, (16, *single["data"].shape[1:]))
            np.save(folder / "samples.npy", single["data"] + noise)
            timers.append(ours(0.2, precision="int8", calibration=folder / "samples.npy"))
        return milliseconds(timers)


def require_models():
    if not CONFORMANCE.is_dir():
        raise SystemExit(
            f"this benchmark needs the conformance cases, which are not in {CONFORMANCE}"
        )


def main(runs=RUNS):
    require_models()
    base = os.environ.get("MXNET_PYTHON", "python3.10")
    pythons = {
        "mxnet": peer_python("mxnet", "mxnet==1.9.1", "numpy==1.23.5", "onnx==1.12.0", base=base),
        # Without its dependencies, one of which reports usage.
        "openvino": peer_python("openvino", "--no-deps", "openvino", "numpy"),
    }
    rivals, charted = ("MXNet", "MXNet's exporter", "OpenVINO"), {}
    print_head(
        "Model", "Batch", "Threads", *rivals, "Symserve", "Over MXNet", "Over the best", "int8"
    )
    for name, batch, threads in runs:
        with tempfile.TemporaryDirectory() as folder, on_cores(threads):
            times = measure(name, batch, threads, Path(folder), pythons)
        *peers, ours = times[:4]
        ratios = [f"{best / ours:.2f}x" for best in (peers[0], min(peers))]
        floats, int8 = ([f"{t:.2f}" for t in part] for part in (times[:4], times[4:]))
        print_row(name, batch, threads, *floats, *ratios, "".join(int8))
        if batch == threads == 1:
            charted[f"{name} ({rivals[np.argmin(peers)]})"] = min(peers) / ours
    return charted
