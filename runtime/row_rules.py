"""For each ONNX operator: which inputs may carry request data, and along which axes it mixes them.

An operator that is not listed is taken to mix everything, and to take unpredictable time.
"""

from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import NodeProto, helper

from symserve.arrays import Array
from symserve.ops.custom.definition import DOMAIN, OPERATORS
from symserve.ops.standard import ELEMENTWISE, REDUCTIONS, SPATIAL


@dataclass(frozen=True)
class Use:
    """One input of a node, as seen in a run."""

    node: NodeProto
    position: int
    rank: int
    opset: int
    #: The contents of the node's inputs that are settings, such as `axes`.
    settings: Sequence[Array | None]

    def attribute(self, name: str, default: Any = None) -> Any:
        found = (helper.get_attribute_value(a) for a in self.node.attribute if a.name == name)
        return next(found, default)

    def setting(self, position: int, attribute: str) -> list[int] | None:
        """Later opsets moved many attributes into inputs."""
        value = self.settings[position] if position < len(self.settings) else None
        return self.attribute(attribute) if value is None else list(value.flat)

    def all_but(self, *axes: int) -> list[int]:
        return [axis for axis in range(self.rank) if axis not in axes]


@dataclass(frozen=True)
class Rule:
    #: The axes of an input along which the operator combines, reorders or counts elements.
    mixes: Callable[[Use], Collection[int]]
    #: The inputs that hold data. The others are weights or settings.
    data: Container[int] = (0,)
    #: The input that gives the result's shape, and so may hold the batch size.
    shape: int | None = None
    #: Whether `mixes` reads the inputs that are settings.
    reads_settings: bool = False


RULES: dict[str, Rule] = {}
_EVERY = range(1 << 31)


def _register(ops: str | Iterable[str], rule: Rule, domain: str = "") -> None:
    for op in ops.split() if isinstance(ops, str) else ops:
        if RULES.setdefault(f"{domain}:{op}", rule) is not rule:
            raise ValueError(f"{op} already has a row rule")


def rule_for(node: NodeProto) -> Rule | None:
    if node.domain == DOMAIN:
        operator = OPERATORS.get(node.op_type)
        return Rule(_all_but_first, operator.batched) if operator and operator.batched else None
    return RULES.get(f"{'' if node.domain == 'ai.onnx' else node.domain}:{node.op_type}")


def _nothing(use: Use) -> Collection[int]:
    return ()


def _all_but_first(use: Use) -> Collection[int]:
    return use.all_but(0)


def _its_axis(default: int) -> Callable[[Use], Collection[int]]:
    return lambda use: [use.attribute("axis", default)]


def _from_axis(default: int) -> Callable[[Use], Collection[int]]:
    return lambda use: range(use.attribute("axis", default) % use.rank, use.rank)


def _softmax(use: Use) -> Collection[int]:
    return _its_axis(-1)(use) if use.opset >= 13 else _from_axis(1)(use)


def _reduction(use: Use) -> Collection[int]:
    return use.setting(1, "axes") or (
        () if use.attribute("noop_with_empty_axes") else use.all_but()
    )


def _one_result(use: Use) -> Collection[int]:
    """Further results are statistics of the batch, or indices that count its rows."""
    return use.all_but() if any(use.node.output[1:]) else use.all_but(0)


def _convolution(use: Use) -> Collection[int]:
    sizes = {*use.attribute("kernel_shape", [0]), *use.attribute("strides", ())}
    pointwise = sizes == {1} and not any(use.attribute("pads", ()))
    return [1] if pointwise else use.all_but(0)


def _matmul(use: Use) -> Collection[int]:
    return [-1 if use.position == 0 or use.rank == 1 else -2]


def _gemm(use: Use) -> Collection[int]:
    contracted = [1 - use.attribute("transA", 0), use.attribute("transB", 0)]
    return contracted[use.position : use.position + 1]


def _slice(use: Use) -> Collection[int]:
    return use.setting(3, "axes") or range(len(use.setting(1, "starts") or use.all_but()))


def _pad(use: Use) -> Collection[int]:
    pads, axes = use.setting(1, "pads"), use.setting(3, "axes") or use.all_but()
    return [axis for i, axis in enumerate(axes) if not pads or pads[i] or pads[len(axes) + i]]


def _resize(use: Use) -> Collection[int]:
    crops = use.attribute("coordinate_transformation_mode") == b"tf_crop_and_resize"
    scales = use.setting(1 if use.opset < 11 else 2, "scales") or ()
    axes = use.attribute("axes", range(use.rank))
    stretches = any(axis % use.rank == 0 and s != 1 for axis, s in zip(axes, scales, strict=False))
    return use.all_but() if crops or stretches else use.all_but(0)


def _recurrent(use: Use) -> Collection[int]:
    return use.all_but(0 if use.rank == 1 or use.attribute("layout") else 1)


def _einsum(use: Use) -> Collection[int]:
    terms, arrow, result = use.attribute("equation").decode().replace(" ", "").partition("->")
    labels = terms.split(",")[use.position]
    if not arrow or "." in terms:
        return use.all_but()
    return [axis for axis, label in enumerate(labels) if label not in result]


_register({*ELEMENTWISE, "Identity"}, Rule(_nothing, _EVERY))
_register(
    "Constant DequantizeLinear Flatten OneHot QuantizeLinear Shape Size Squeeze Transpose "
    "Unsqueeze",
    Rule(_nothing),
)
_register("Expand Reshape Tile", Rule(_nothing, shape=1))
_register("ConstantOfShape", Rule(_nothing, data=(), shape=0))
_register("Range", Rule(_nothing, data=()))
# With a third input it may be told to sample.
_register(
    "Dropout",
    Rule(lambda use: use.all_but() if any(use.setting(2, "") or ()) else (), reads_settings=True),
)
_register(SPATIAL - {"Conv"}, Rule(_one_result))
_register("Conv", Rule(_convolution))
_register("ConvInteger GroupNormalization QLinearConv", Rule(_all_but_first))
_register("GridSample", Rule(_all_but_first, data=(0, 1)))
_register("Resize Upsample", Rule(_resize, shape=3, reads_settings=True))
_register("Hardmax LogSoftmax Softmax", Rule(_softmax))
_register("LayerNormalization RMSNormalization", Rule(_from_axis(-1)))
_register("LpNormalization TopK", Rule(_its_axis(-1)))
_register("ArgMax ArgMin Split", Rule(_its_axis(0)))
_register("Concat", Rule(_its_axis(0), _EVERY))
_register("Gather", Rule(lambda use: () if use.position else _its_axis(0)(use), data=(0, 1)))
_register({*REDUCTIONS, "CumSum"}, Rule(_reduction, reads_settings=True))
_register("Slice", Rule(_slice, reads_settings=True))
_register("Pad", Rule(_pad, reads_settings=True))
_register("Trilu", Rule(lambda use: (-1, -2)))
_register("MatMul MatMulInteger", Rule(_matmul, data=(0, 1)))
_register("QLinearMatMul", Rule(_matmul))
_register("Gemm", Rule(_gemm, _EVERY))
_register("Einsum", Rule(_einsum, _EVERY))
_register("GRU LSTM RNN", Rule(_recurrent, data=(0, 4, 5, 6)))
_register(
    "LinearClassifier LinearRegressor Normalizer Scaler SVMClassifier SVMRegressor TreeEnsemble "
    "TreeEnsembleClassifier TreeEnsembleRegressor",
    Rule(lambda use: use.all_but(0) if use.rank == 2 else use.all_but()),  # a vector is one row
    domain="ai.onnx.ml",
)
_register(
    "ArrayFeatureExtractor",
    Rule(lambda use: () if use.position else (-1,), data=(0, 1)),
    domain="ai.onnx.ml",
)
_register("BiasGelu FastGelu Gelu QuickGelu", Rule(_nothing), domain="com.microsoft")
_register("FusedConv", Rule(_all_but_first), domain="com.microsoft")
