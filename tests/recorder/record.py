"""Run drawn cases on MXNet, and keep those whose result can be trusted."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet.symbol import Symbol

from tests.recorder.draw import (
    CASES,
    Builder,
    Draw,
)
from tests.recorder.recording import Recording, write_case

Result = Recording | str  # a string says why there is no recording


def record(name: str, seed: int) -> Recording:
    op, k, dtype, build = CASES[name]
    if op == "RNN" and os.environ["MXNET_MKLDNN_ENABLED"] == "0":
        # Switching MKL-DNN off corrupts the float32 RNN; float64 reaches the native kernel safely.
        exact = run(Draw(op, k, "float64", seed), build)
        return replace(
            run(Draw(op, k, dtype, seed), build, forward=False),
            outputs=[a.astype(dtype) for a in exact.outputs],
        )
    return run(Draw(op, k, dtype, seed), build)


def infer(symbol: Symbol, arrays: dict[str, mx.nd.NDArray]) -> list[mx.nd.NDArray]:
    args, aux = (
        [arrays[n] for n in names]
        for names in (symbol.list_arguments(), symbol.list_auxiliary_states())
    )
    outputs = symbol.bind(mx.cpu(), args, grad_req="null", aux_states=aux).forward(is_train=False)
    if any(
        output.size == 0 for output in outputs
    ):  # the executor loses data-dependent NumPy shapes; Gluon's runner keeps them
        outputs = mx.nd.CachedOp(symbol)(*(arrays[n] for n in symbol.list_inputs()))
    return outputs if isinstance(outputs, list) else [outputs]


def run(g: Draw, build: Builder, forward: bool = True) -> Recording:
    """Build a case, save it, and run what was saved."""
    mx.random.seed(os.getpid())  # an operator that samples must come out differently on each run
    with mx.util.np_shape(g.name.startswith("_np")), tempfile.TemporaryDirectory() as folder:
        text = build(g).tojson(remove_amp_cast=False)
        symbol = mx.sym.load_json(text)
        files, used, aux = (
            {"model-symbol.json": text.encode()},
            symbol.list_inputs(),
            symbol.list_auxiliary_states(),
        )
        runnable = symbol if g.stand_in is None else g.stand_in
        arrays = {
            n: mx.nd.array(a, dtype=a.dtype)
            for n, a in {**g.inputs, **g.weights}.items()
            if n in used or n in runnable.list_inputs()
        }
        if weights := {
            f"{'aux' if n in aux else 'arg'}:{n}": arrays[n] for n in g.weights if n in used
        }:
            mx.nd.save(f"{folder}/params", weights)
            files["model-0000.params"] = Path(folder, "params").read_bytes()
        if labels := [n for n in used if n.endswith("_label")]:
            shapes = dict(
                zip(
                    symbol.list_arguments(),
                    symbol.infer_shape(**{n: a.shape for n, a in arrays.items()})[0],
                    strict=False,
                )
            )
            arrays.update({n: mx.nd.zeros(shapes[n], dtype=g.dtype) for n in labels})
        outputs = [output.asnumpy() for output in infer(runnable, arrays)] if forward else []
    return Recording(
        files, {n: a for n, a in g.inputs.items() if n in used}, outputs, symbol.list_outputs()
    )


def record_isolated(name: str, seed: int) -> Result:
    """Record in a child process, since MXNet can abort."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            sender.send(record(name, seed))
        except Exception as error:
            sender.send(" ".join(str(error).split())[-240:] or repr(error))
        finally:
            os._exit(0)
    sender.close()
    result: Result = "aborted"
    with receiver, contextlib.suppress(EOFError):
        result = receiver.recv()
    os.waitpid(child, 0)
    return result


def record_all(
    family: str, names: list[str], seed: int, mkldnn: int, fill: int
) -> dict[str, Result]:
    """Record with one set of kernels. New memory is filled from `fill`, to expose unset outputs."""
    env = {
        "MXNET_MKLDNN_ENABLED": str(mkldnn),
        "MALLOC_PERTURB_": str(fill),
        "MXNET_ENGINE_TYPE": "NaiveEngine",
        "OMP_NUM_THREADS": "1",
    }
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "recordings")
        subprocess.run(
            [
                sys.executable,
                "-m",
                "tests.recorder",
                family,
                "--worker",
                "--seed",
                str(seed),
                "--out",
                str(out),
            ],
            input="\n".join(names),
            text=True,
            env={**os.environ, **env},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            check=True,
        )
        return pickle.loads(out.read_bytes())


def judge(native: Result, mkldnn: Result, repeat: Result) -> tuple[Recording | None, str]:
    """The recording to keep, if any, and a remark. `repeat` is a second run on a working kernel."""
    case = native if isinstance(native, Recording) else mkldnn
    if isinstance(case, str):
        return None, "fails: " + " | ".join(dict.fromkeys((case, str(native))))
    if any(array.size == 0 or np.isnan(array).any() for array in case.outputs):
        return None, "empty or NaN output"
    if not case.agrees(repeat):
        return None, "not deterministic"
    if isinstance(native, str) or isinstance(mkldnn, str):
        return case, f"runs only {'without' if case is native else 'with'} MKL-DNN"
    return (case, "") if case.agrees(mkldnn) else (None, "native and MKL-DNN kernels disagree")


def record_family(family: str, names: list[str], seed: int, out: Path) -> None:
    with ThreadPoolExecutor() as pool:
        native, mkldnn = pool.map(
            lambda setup: record_all(family, names, seed, *setup), ((0, 128), (1, 63))
        )
    suspects = [
        name
        for name in names
        if not (isinstance(first := native[name], Recording) and first.agrees(mkldnn[name]))
    ]
    repeat = {
        **native,
        **record_all(
            family, [name for name in suspects if isinstance(native[name], Recording)], seed, 0, 63
        ),
        **record_all(
            family, [name for name in suspects if isinstance(native[name], str)], seed, 1, 128
        ),
    }
    with zipfile.ZipFile(out, "w") as archive:
        for name in names:
            case, remark = judge(native[name], mkldnn[name], repeat[name])
            if case:
                write_case(archive, name, CASES[name][0], case)
            if remark:
                print(name, "kept" if case else "dropped", remark, sep="\t")
