"""A case's files and results, and how they are stored."""

from __future__ import annotations

import io
import json
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Recording:
    files: dict[str, bytes]
    inputs: dict[str, np.ndarray]
    outputs: list[np.ndarray]
    names: list[str]

    def tolerance(self) -> tuple[float, float]:
        if all(array.dtype.kind != "f" for array in self.outputs):
            return 0, 0
        half = any(array.dtype == np.float16 for array in (*self.inputs.values(), *self.outputs))
        return (1e-2, 1e-2) if half else (1e-4, 2e-5)

    def agrees(self, other: object) -> bool:
        rtol, atol = self.tolerance()
        return isinstance(other, Recording) and all(
            a.shape == b.shape and a.dtype == b.dtype and np.allclose(a, b, rtol, atol)
            for a, b in zip(self.outputs, other.outputs, strict=False)
        )


def write_case(archive: zipfile.ZipFile, name: str, op: str, case: Recording) -> None:
    rtol, atol = case.tolerance()
    inputs = {n: {"shape": a.shape, "dtype": a.dtype.name} for n, a in case.inputs.items()}
    description = {
        "op": op,
        "inputs": inputs,
        "outputs": case.names,
        "rtol": rtol,
        "atol": atol,
        "compare": "allclose",
    }
    tensors = io.BytesIO()
    named: dict[str, Any] = {f"in:{n}": a for n, a in case.inputs.items()} | {
        f"out:{i}": a for i, a in enumerate(case.outputs)
    }
    np.savez(tensors, **named)
    for file, data in {
        **case.files,
        "case.json": json.dumps(description).encode(),
        "io.npz": tensors.getvalue(),
    }.items():
        archive.writestr(zipfile.ZipInfo(f"{name}/{file}"), data, zipfile.ZIP_DEFLATED)
