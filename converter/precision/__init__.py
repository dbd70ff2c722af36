"""Lower a model's precision as far as its results allow, and report what that cost and gained."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

import onnx
import onnx_ir as ir

from symserve.converter.agreement import Agreement, Runner, speed_up
from symserve.converter.options import Options
from symserve.converter.passes.editor import contents, op_of
from symserve.converter.precision.float16 import Float16
from symserve.converter.precision.int8 import Int8
from symserve.converter.samples import Feed, read_samples, split
from symserve.converter.writer import fits_one_file
from symserve.errors import ConversionError
from symserve.features import is_enabled

#: The search for sensitive layers takes them in at most this many groups, on this many samples.
_MAX_GROUPS, _RANKING_SAMPLES = 32, 16
WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class Limit(NamedTuple):
    relative_error: float
    top1_agreement: float


LIMITS = {"float16": Limit(0.01, 0.99), "int8": Limit(0.15, 0.95)}


class Method(Protocol):
    def apply(self, nodes: Collection[str]) -> onnx.ModelProto:
        """The model with those nodes in the lower precision, as far as they can be."""


def lower_precision(
    model: ir.Model, options: Options, progress: Callable[[str], None]
) -> tuple[ir.Model, list[str]]:
    if not fits_one_file(model):
        raise ConversionError("a model over 2 GB cannot be given a lower precision")
    groups = _groups(model.graph)
    samples, origin = read_samples(model, options.calibration)
    calibration, held_out = split(samples) if options.precision == "int8" else (samples, samples)
    limit = LIMITS[options.precision]
    if options.max_error is not None:
        allowed_misses = (1 - limit.top1_agreement) * options.max_error / limit.relative_error
        limit = Limit(options.max_error, 1 - allowed_misses)

    progress("calibrating")
    original = ir.to_proto(model)
    reference = Runner(original)
    expected = reference.run(held_out)
    method: Method = (
        Int8(original, calibration) if options.precision == "int8" else Float16(original)
    )

    def attempt(chosen: Sequence[Sequence[str]]) -> tuple[onnx.ModelProto, Runner, Agreement]:
        progress(f"trying {len(chosen)} of {len(groups)} groups of layers in {options.precision}")
        candidate = method.apply({name for group in chosen for name in group})
        runner = Runner(candidate)
        return candidate, runner, Agreement.between(runner.run(held_out), expected)

    chosen = groups
    result, runner, agreement = attempt(chosen)
    if not agreement.within(*limit):
        ranked = _least_sensitive_first(groups, method, reference, calibration, progress)
        kept = 0
        while not agreement.within(*limit):
            if len(chosen) == 1:
                raise ConversionError(
                    f"{options.precision} loses too much even in its least sensitive layers "
                    f"({agreement}; the limit is {limit.relative_error:.0%}, see --max-error)"
                )
            kept = min(kept + 1 + kept // 2, len(groups) - 1)
            chosen = ranked[: len(groups) - kept]
            result, runner, agreement = attempt(chosen)

    if len(result.graph.node) == len(original.graph.node):  # not one conversion was added
        raise ConversionError(f"none of its layers can be given {options.precision}")

    progress("timing")
    seen = (
        " that calibration also saw"
        if options.precision == "int8" and held_out is calibration
        else ""
    )
    report = [
        f"{options.precision} against float32, on {len(held_out)} {origin}{seen}: {agreement}",
        f"{speed_up(runner, reference, held_out[0]):.2f}x the speed of float32, on one CPU thread",
    ]
    if options.precision == "int8" and is_enabled("CPU_AVX2") and not is_enabled("CPU_VNNI"):
        report.append("this processor lacks VNNI; the file will gain more on one that has it")
    if floats := [group[0] for group in groups if group not in chosen]:
        report.append(f"kept in float32, from: {', '.join(floats)}")
    return ir.from_proto(result), report


def _groups(graph: ir.Graph) -> list[list[str]]:
    """The nodes in order, cut before layers with weights."""
    nodes = list(graph)
    weights = (contents(node.inputs[1]) if op_of(node) in WEIGHTED else None for node in nodes)
    starts = [i for i, array in enumerate(weights) if array is not None and array.dtype == "f4"]
    if not starts:
        raise ConversionError("it has no convolution or dense layer with float32 weights to round")
    starts = starts[:: -(-len(starts) // _MAX_GROUPS)]
    ends = [*starts[1:], len(nodes)]
    return [[node.name or "" for node in nodes[a:b]] for a, b in zip(starts, ends, strict=True)]


def _least_sensitive_first(
    groups: list[list[str]],
    method: Method,
    reference: Runner,
    samples: Sequence[Feed],
    progress: Callable[[str], None],
) -> list[list[str]]:
    few = samples[:: -(-len(samples) // _RANKING_SAMPLES)]
    expected = reference.run(few)

    def harm(group: list[str]) -> float:
        progress(f"measuring the sensitivity of {group[0]}")
        return Agreement.between(Runner(method.apply(group)).run(few), expected).relative_error

    return sorted(groups, key=harm)
