"""Triton's extensions of the protocol: configuration, statistics and classification."""

import math
from collections.abc import Sequence

import numpy as np

import symserve
from symserve.arrays import Array
from symserve.runtime.model import Model
from symserve.runtime.tensors import TensorSpec
from symserve.serving.datatypes import DATATYPES

PLATFORM = "onnx_onnxv1"
_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "statistics",
)


def server_metadata() -> dict[str, object]:
    return {"name": "symserve", "version": symserve.__version__, "extensions": _EXTENSIONS}


def model_metadata(model: Model, versions: Sequence[str]) -> dict[str, object]:
    def describe(spec: TensorSpec) -> dict[str, object]:
        return {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": _dims(spec)}

    return {
        "name": model.name,
        "versions": versions,
        "platform": PLATFORM,
        "inputs": list(map(describe, model.session.inputs.values())),
        "outputs": list(map(describe, model.session.outputs.values())),
    }


def model_configuration(model: Model, most_rows: int) -> dict[str, object]:
    session = model.session
    # Triton leaves the batch axis out of `dims`, and an input must keep at least one other.
    batched = (
        model.batcher.behaviour.batching_obstacle is None
        and all(len(_dims(spec)) > 1 for spec in session.inputs.values())
        and all(_dims(s)[:1] == [-1] for s in (*session.inputs.values(), *session.outputs.values()))
    )

    def describe(spec: TensorSpec) -> dict[str, object]:
        datatype = "STRING" if spec.dtype == object else DATATYPES[spec.dtype]
        return {"name": spec.name, "data_type": f"TYPE_{datatype}", "dims": _dims(spec)[batched:]}

    return {
        "name": model.name,
        "platform": PLATFORM,
        "backend": "onnxruntime",
        "max_batch_size": min(most_rows, 2**31 - 1) if batched else 0,
        "input": [describe(spec) | {"format": "FORMAT_NONE"} for spec in session.inputs.values()],
        "output": list(map(describe, session.outputs.values())),
        "instance_group": [
            {"kind": "KIND_CPU" if session.device.kind == "cpu" else "KIND_GPU", "count": 1}
        ],
        **({"dynamic_batching": {"max_queue_delay_microseconds": 0}} if batched else {}),
    }


def model_statistics(model: Model) -> dict[str, object]:
    counts = model.batcher.statistics
    successes, computed = counts.requests[200], int(counts.batch_size.total)
    timed = counts.request_seconds
    return {
        "name": model.name,
        "version": model.version,
        "last_inference": int(counts.last_run * 1000),
        "inference_count": counts.rows,
        "execution_count": counts.run_seconds.count,
        "inference_stats": {
            "success": _duration(successes, timed.total - counts.failed_seconds),
            "fail": _duration(sum(counts.requests.values()) - successes, counts.failed_seconds),
            "queue": _duration(counts.queue_seconds.count, counts.queue_seconds.total),
            **_compute(computed, counts.compute_seconds),
            "cache_hit": _duration(0, 0),
            "cache_miss": _duration(0, 0),
        },
        "batch_stats": [
            {"batch_size": rows, **_compute(*runs)}
            for rows, runs in sorted(counts.runs_by_rows.items())
        ],
    }


def classify(scores: Array, spec: TensorSpec, count: int, labels: Sequence[str]) -> Array:
    """The highest `count` as `value:index[:label]`, for each row if the first axis is free."""
    leading = scores.shape[:1] if scores.ndim > 1 and _dims(spec)[0] == -1 else ()
    classes = math.prod(scores.shape[len(leading) :])
    rows = scores.reshape(math.prod(leading), classes)
    # Reversed twice, so that of equal scores the first comes first, whatever the dtype.
    order = classes - 1 - np.argsort(rows[:, ::-1], kind="stable")[:, : -count - 1 : -1]
    labelled = len(labels) == classes
    texts = [
        f"{row[index]!s}:{index}:{labels[index]}" if labelled else f"{row[index]!s}:{index}"
        for row, best in zip(rows, order, strict=True)
        for index in best
    ]
    return np.array(texts, object).reshape(*leading, order.shape[1])


def _dims(spec: TensorSpec) -> list[int]:
    dims = (-1,) if spec.shape is None else spec.shape
    return [dim if isinstance(dim, int) else -1 for dim in dims]


def _duration(count: int, seconds: float) -> dict[str, int]:
    return {"count": count, "ns": max(0, round(seconds * 1e9))}


def _compute(count: int, seconds: float) -> dict[str, dict[str, int]]:
    """Copying to and from the device is part of onnxruntime's run, and is not timed apart."""
    return {
        "compute_input": _duration(count, 0),
        "compute_infer": _duration(count, seconds),
        "compute_output": _duration(count, 0),
    }
