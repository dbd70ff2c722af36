"""How close, and how fast, one version of a model is beside another."""

import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import onnx_ir as ir
import onnxruntime

from symserve.arrays import Array
from symserve.converter.samples import Feed
from symserve.converter.writer import write_model
from symserve.device import Device
from symserve.errors import ConversionError
from symserve.ops.engine import ENGINE_ERRORS, engine_message
from symserve.ops.providers import open_session

#: By sample, then by output.
Results = Sequence[Sequence[Array]]
_TIMING_SECONDS = 0.5


class Runner:
    """as_served: with the providers that a `Session` adds to onnxruntime's own kernels."""

    def __init__(self, model: ir.Model | Path, threads: int = 1, as_served: bool = False) -> None:
        def share_memory(options: onnxruntime.SessionOptions) -> None:
            options.enable_cpu_mem_arena = as_served  # many runners may be open at once

        # Through a file, because a message in memory would be two more copies of the weights.
        with tempfile.TemporaryDirectory(prefix="symserve-", ignore_cleanup_errors=True) as folder:
            file = model if isinstance(model, Path) else Path(folder, "model.onnx")
            if not isinstance(model, Path):
                write_model(model, file)
            self._session, _ = open_session(
                str(file),
                Device("cpu"),
                threads,
                accelerate=as_served,
                selectors=as_served,
                adjust=share_memory,
            )
        self.inputs: list[str] = [end.name for end in self._session.get_inputs()]

    def extend(self, known: Feed) -> Feed:
        """Those values, and the outputs that follow from them."""
        (results,) = self.run([{name: known[name] for name in self.inputs}])
        names = (end.name for end in self._session.get_outputs())
        return {**known, **dict(zip(names, results, strict=True))}

    def run(self, samples: Sequence[Feed]) -> Results:
        try:
            return [self._session.run(None, feed) for feed in samples]
        except ENGINE_ERRORS as error:
            raise ConversionError(f"it fails on a sample: {engine_message(error)}") from None


def speed_up(new: ir.Model, old: ir.Model, sample: Feed) -> float:
    """The two take turns, so that both meet the same machine."""
    runners = [Runner(model, as_served=True) for model in (new, old)]
    for runner in runners:
        runner.run([sample])  # which may compile kernels
    best, deadline, turns = [math.inf, math.inf], time.perf_counter() + _TIMING_SECONDS, 0
    while (turns := turns + 1) <= 3 or time.perf_counter() < deadline:
        for index, runner in enumerate(runners):
            started = time.perf_counter()
            runner.run([sample])
            best[index] = min(best[index], time.perf_counter() - started)
    return best[1] / best[0]


@dataclass(frozen=True)
class Agreement:
    """Each figure is that of the worst output."""

    #: The root mean square of the error, as a share of the output's standard deviation.
    relative_error: float
    cosine: float
    largest_error: float
    #: Rows of class scores whose best class differs, and such rows in all.
    misses: int = 0
    rows: int = 0

    @classmethod
    def between(cls, actual: Results, expected: Results) -> Self:
        outputs = [
            cls._of_output(*pair)
            for pair in zip(zip(*actual, strict=True), zip(*expected, strict=True), strict=True)
        ]
        worst = max(outputs, key=lambda each: (each.misses, each.rows))
        return cls(
            max(each.relative_error for each in outputs),
            min(each.cosine for each in outputs),
            max(each.largest_error for each in outputs),
            worst.misses,
            worst.rows,
        )

    @classmethod
    def _of_output(cls, actual: Sequence[Array], expected: Sequence[Array]) -> Self:
        if not all(
            isinstance(array, np.ndarray) and array.dtype.kind in "biuf" for array in expected
        ):
            return cls(0, 1, 0)  # text, sequences and maps have no distance
        if [array.shape for array in actual] != [array.shape for array in expected]:
            return cls(math.inf, 0, math.inf)
        got, wanted = (
            np.concatenate([a.ravel() for a in side]).astype(float) for side in (actual, expected)
        )
        finite = np.isfinite(wanted)
        if not (
            np.array_equal(got[~finite], wanted[~finite], equal_nan=True)
            and np.isfinite(got[finite]).all()
        ):
            return cls(math.inf, 0, math.inf)
        got, wanted = got[finite], wanted[finite]
        if (got == wanted).all():
            relative, cosine = 0.0, 1.0
        else:
            error = math.sqrt(np.mean((got - wanted) ** 2))
            relative = error / (wanted.std() or abs(wanted[0]) or 1)
            cosine = got @ wanted / (np.linalg.norm(got) * np.linalg.norm(wanted) or 1)
        scores = [
            (a, e)
            for a, e in zip(actual, expected, strict=True)
            if e.ndim == 2 and e.shape[1] > 1 and e.dtype.kind == "f"
        ]
        misses = sum(int((a.argmax(1) != e.argmax(1)).sum()) for a, e in scores)
        largest = float(np.abs(got - wanted).max(initial=0))
        return cls(relative, cosine, largest, misses, sum(len(e) for _, e in scores))

    def within(self, relative_error: float, top1_agreement: float) -> bool:
        # One near tie must not condemn a model that is tried on few samples.
        allowed_misses = max(1, (1 - top1_agreement) * self.rows)
        return self.relative_error <= relative_error and self.misses <= allowed_misses

    def __str__(self) -> str:
        top1 = f"top-1 agreement {1 - self.misses / self.rows:.1%}, " if self.rows else ""
        return (
            f"{top1}cosine {self.cosine:.5f}, relative error {self.relative_error:.2%}, "
            f"largest error {self.largest_error:.3g}"
        )
