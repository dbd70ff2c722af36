"""Lower a model's precision as far as its results allow, and report what that cost and gained."""

import gc
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from symserve.converter.agreement import Agreement, Runner, speed_up
from symserve.converter.layers import following_layers
from symserve.converter.options import Options
from symserve.converter.passes.editor import Editor, contents, op_of
from symserve.converter.passes.ends import shield_outputs, unshield_outputs
from symserve.converter.precision.float16 import to_float16
from symserve.converter.precision.int8 import calibrate, to_int8
from symserve.converter.precision.sensitivity import Group, least_sensitive_first
from symserve.converter.samples import read_samples, split
from symserve.converter.writer import fits_one_file
from symserve.errors import ConversionError
from symserve.features import is_enabled

#: The search for sensitive layers takes them in at most this many groups.
_MAX_GROUPS = 32
WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class Limit(NamedTuple):
    relative_error: float
    top1_agreement: float


LIMITS = {"float16": Limit(0.01, 0.99), "int8": Limit(0.15, 0.95)}


def lower_precision(
    model: ir.Model, options: Options, progress: Callable[[str], None]
) -> tuple[ir.Model, list[str]]:
    if not fits_one_file(model):
        raise ConversionError("a model over 2 GB cannot be given a lower precision")
    int8, groups = options.precision == "int8", _groups(model.graph)
    samples, origin = read_samples(model, options.calibration)
    calibration, held_out = split(samples) if int8 else (samples, samples)
    limit = LIMITS[options.precision]
    if options.max_error is not None:
        allowed_misses = (1 - limit.top1_agreement) * options.max_error / limit.relative_error
        limit = Limit(options.max_error, 1 - allowed_misses)

    progress("calibrating")
    expected = Runner(model).run(held_out)
    if int8:
        calibrate(model, calibration)
    method = partial(_copy, to_int8 if int8 else to_float16)

    def attempt(chosen: Sequence[Group]) -> tuple[ir.Model, Agreement]:
        progress(f"trying {len(chosen)} of {len(groups)} groups of layers in {options.precision}")
        gc.collect()  # a graph is full of cycles, which hold the weights of earlier attempts
        candidate = method(model, {name for group in chosen for name in group})
        return candidate, Agreement.between(Runner(candidate).run(held_out), expected)

    chosen = groups
    result, agreement = attempt(chosen)
    if not agreement.within(*limit):
        ranked = least_sensitive_first(model, groups, method, calibration, progress)
        kept = 0
        while not agreement.within(*limit):
            if len(chosen) == 1:
                raise ConversionError(
                    f"{options.precision} loses too much even in its least sensitive layers "
                    f"({agreement}; the limit is {limit.relative_error:.0%}, see --max-error)"
                )
            kept = min(kept + 1 + kept // 2, len(groups) - 1)
            chosen = ranked[: len(groups) - kept]
            result, agreement = attempt(chosen)

    if len(result.graph) == len(model.graph):  # not one conversion was added
        raise ConversionError(f"none of its layers can be given {options.precision}")

    progress("timing")
    seen = " that calibration also saw" if int8 and held_out is calibration else ""
    report = [
        f"{options.precision} against float32, on {len(held_out)} {origin}{seen}: {agreement}",
        f"{speed_up(result, model, held_out[0]):.2f}x the speed of float32, on one CPU thread",
    ]
    if int8 and is_enabled("CPU_AVX2") and not is_enabled("CPU_VNNI"):
        report.append("this processor lacks VNNI; the file will gain more on one that has it")
    if floats := [group[0] for group in groups if group not in chosen]:
        report.append(f"kept in float32, from: {', '.join(floats)}")
    return result, report


def _copy(
    lower: Callable[[Editor, Collection[str]], None], original: ir.Model, nodes: Collection[str]
) -> ir.Model:
    model = original.clone()
    for value in model.graph.inputs:
        value.meta.pop("transposed", None)  # the metadata has followed that already
    with following_layers(model):
        shield_outputs(edit := Editor(model))
        lower(edit, nodes)
        unshield_outputs(edit)
    return model


def _groups(graph: ir.Graph) -> list[Group]:
    """The nodes in order, cut before layers with weights."""
    nodes = list(graph)
    weights = (contents(node.inputs[1]) if op_of(node) in WEIGHTED else None for node in nodes)
    starts = [i for i, array in enumerate(weights) if array is not None and array.dtype == "f4"]
    if not starts:
        raise ConversionError("it has no convolution or dense layer with float32 weights to round")
    starts = starts[:: -(-len(starts) // _MAX_GROUPS)]
    ends = [*starts[1:], len(nodes)]
    return [[node.name or "" for node in nodes[a:b]] for a, b in zip(starts, ends, strict=True)]
