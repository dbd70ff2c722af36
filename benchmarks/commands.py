"""The command line's part of `interfaces`: whole commands, and a server's start."""

import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks import pytorch
from benchmarks.conversion import resnet50, seconds_and_megabytes
from benchmarks.load import SERVER_CORE, fetch, launched, megabytes, pinned
from benchmarks.networks import RANDOM, mlp
from benchmarks.tables import figure, print_head, print_row
from symserve import convert
from tests.checkpoints import Sketch

DIGITS = Path(__file__).resolve().parents[1] / "examples/digits"
#: What takes longer than this is not repeated.
LONG_SECONDS = 2

LOAD = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"
QUANTIZE = """import logging, sys, numpy
from onnxruntime.quantization import CalibrationDataReader, quantize_static
logging.disable()
((name, rows),) = numpy.load(sys.argv[2]).items()
feeds = iter({name: row[None].astype("f4")} for row in rows)
class Reader(CalibrationDataReader):
    def get_next(self):
        return next(feeds, None)
quantize_static(sys.argv[1], "theirs.onnx", Reader(), per_channel=True)"""


def compare(title, ours, beside, theirs, rounds):
    """Each of the two returns seconds and megabytes."""
    runs = [(ours(), theirs())]
    while len(runs) < rounds and runs[0][0][0] < LONG_SECONDS:
        runs.append((ours(), theirs()))
    mine, other = np.median(runs, axis=0)
    print_row(title, *map(figure, mine), beside, *map(figure, other), f"{other[0] / mine[0]:.2f}x")


def commands(folder, rounds):
    python = partial(seconds_and_megabytes, cwd=folder)
    symserve = partial(python, "-m", "symserve")
    (bert, _), (resnet, inputs) = map(pytorch.exported, pytorch.NAMES)
    ((name, image),) = inputs.items()
    noise = RANDOM.normal(0, 0.1, (16, *image.shape[1:])).astype(np.float32)
    np.savez(samples := folder / "samples.npz", **{name: image + noise})
    resnet50(sketch := Sketch())
    checkpoint = sketch.save(folder), "--shape", "data=N,3,224,224"
    digits, converted, out = "digits.onnx", "converted.onnx", ("--out", "out.onnx")
    symserve("convert", DIGITS, "--out", digits)
    symserve("convert", *checkpoint, "--out", converted)

    def load(file):
        return "onnxruntime's load", ["-c", LOAD, file]

    def int8(file, data):
        command = ["convert", file, "--precision", "int8", "--calibration", data, *out]
        return command, "onnxruntime's quantizer", ["-c", QUANTIZE, file, data]

    def verify(model, recording, file):
        return ["verify", model, "--expected", recording], *load(file)

    print_head("Command", "Seconds", "Peak MB", "Beside", "Seconds", "Peak MB", "Ratio")
    for title, (ours, beside, theirs) in {
        "--help": (["--help"], "importing click", ["-c", "import click"]),
        "convert, digits": (["convert", DIGITS, *out], *load(digits)),
        "convert, ResNet-50 from MXNet": (["convert", *checkpoint, *out], *load(converted)),
        "convert, ResNet-50 from PyTorch": (["convert", resnet, *out], *load(resnet)),
        "convert, BERT from PyTorch": (["convert", bert, *out], *load(bert)),
        "inspect, digits": (["inspect", DIGITS], *load(digits)),
        "inspect, ResNet-50 from MXNet": (["inspect", *checkpoint], *load(converted)),
        "inspect, BERT from PyTorch": (["inspect", bert], *load(bert)),
        "verify, digits": verify(DIGITS, DIGITS / "expected.npz", digits),
        "verify, ResNet-50 from PyTorch": verify(resnet, pytorch.recording("ResNet-50"), resnet),
        "int8, digits": int8(digits, DIGITS / "samples.npz"),
        "int8, ResNet-50 from PyTorch": int8(resnet, samples),
    }.items():
        compare(title, partial(symserve, *ours), beside, partial(python, *theirs), rounds)


def start_up(folder, rounds):
    settings = {"SYMSERVE_CACHE_DIR": folder / "cache", "SYMSERVE_LOG_LEVEL": "warning"}

    def serve(path):
        began, command = time.perf_counter(), [sys.executable, "-m", "symserve", "serve", path]
        with launched(command, "--host", **settings) as (process, url):
            fetch(f"{url}/v2/health/ready")
            return time.perf_counter() - began, megabytes(process)

    def load(file):
        with pinned(SERVER_CORE):
            return seconds_and_megabytes("-c", LOAD, file)

    onnx.save(mlp()[0], small := folder / "mlp.onnx")
    onnx.save(convert(DIGITS), digits := folder / "digits.onnx")
    cases = [("MLP", small, small), ("digits, an MXNet checkpoint", DIGITS, digits)]
    cases += [(f"{name} from PyTorch", *[pytorch.exported(name)[0]] * 2) for name in pytorch.NAMES]
    print_head("Start to ready", "Seconds", "RSS, MB", "Beside", "Seconds", "Peak MB", "Ratio")
    for title, path, file in cases:
        # The first start fills the caches of conversions and of compiled code.
        for suffix, times in ((", first time", 1), (", again", rounds)):
            compare(
                title + suffix,
                partial(serve, path),
                "onnxruntime's load",
                partial(load, file),
                times,
            )
