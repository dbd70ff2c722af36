"""Every feature through every interface, on small and large inputs, beside a floor or a peer.

A ratio under 1 says that Symserve is the slower.
`python -m benchmarks.interfaces http` runs a part.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import symserve
from benchmarks import commands, formats, pytorch
from benchmarks.models import milliseconds, on_cores, plain_session, timed
from benchmarks.networks import RANDOM, answer, cnn, mlp
from benchmarks.tables import figure, print_head, print_row

ROUNDS = 3


def session_cases(folder):
    """A title, an ONNX file, its inputs, and the right outputs."""
    for title, network, rows in (
        ("MLP", mlp, 1),
        ("MLP, 10,000 rows", mlp, 10_000),
        ("CNN", cnn, 1),
    ):
        model, shape = network()
        onnx.save(model, file := folder / "model.onnx")
        x = RANDOM.normal(size=(rows, *shape[1:])).astype(np.float32)
        yield title, file, {"x": x}, [answer(model, x)]
    for name in pytorch.NAMES:
        yield f"{name} from PyTorch", *pytorch.exported(name), pytorch.answers(name)


def sessions(folder, rounds):
    def timer(run, expected):
        results = run()
        results = results.values() if isinstance(results, dict) else results
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-3 * np.abs(wanted).max())
        return partial(timed, run)

    titles = "onnxruntime", "Session", "Ratio", "Converted, onnxruntime", "Converted, Session"
    print_head("One run, ms", *titles, "Ratio")
    ratios = {}
    for title, file, inputs, expected in session_cases(folder):
        onnx.save(symserve.convert(file), converted := folder / "converted.onnx")
        with on_cores(1):
            timers = [
                timer(run, expected)
                for each in (file, converted)
                for run in (
                    partial(plain_session(each, 1).run, None, inputs),
                    partial(symserve.Session(each, threads=1).run, inputs),
                )
            ]
            bare, ours, *after = milliseconds(timers, 2 * rounds)
        gains = [f"{bare / each:.2f}x" for each in (ours, after[1])]
        print_row(title, figure(bare), figure(ours), gains[0], *map(figure, after), gains[1])
        if file.parent != folder:
            ratios[f"{title}, converted (onnxruntime)"] = bare / after[1]
    return ratios


PARTS = {
    "commands": commands.commands,
    "start": commands.start_up,
    "sessions": sessions,
    "http": formats.requests,
    "many": formats.many_models,
}


def main(parts=(), rounds=ROUNDS):
    ratios = {}
    for name in parts or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            ratios |= PARTS[name](Path(folder), rounds) or {}
    return ratios


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    main(**vars(arguments))
