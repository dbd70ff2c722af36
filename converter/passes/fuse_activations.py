"""Write activations that were spelled out as the single operators that onnxruntime has for them.

x * 0.5 * (1 + Erf(x / sqrt(2)))      becomes      Gelu(x)
Clip(x + 3, 0, 6) / 6                 becomes      HardSigmoid(x)
"""

import math
from typing import Any

import onnx_ir as ir

from symserve.converter.passes.editor import Editor, dims
from symserve.converter.passes.patterns import Pattern, match

_ROOT_2 = math.sqrt(2)
_CUBES: list[Pattern] = [("Pow", "x", 3), ("Mul", "x", ("Mul", "x", "x"))]
_RAMP: Pattern = ("Clip", ("Add", "x", 3), 0, 6)


def _gelu_forms(gate: Pattern) -> list[Pattern]:
    shifted: Pattern = ("Add", gate, 1)
    return [
        ("Mul", ("Mul", "x", 0.5), shifted),
        ("Mul", ("Mul", "x", shifted), 0.5),
        ("Mul", ("Mul", shifted, 0.5), "x"),
    ]


def _tanh_gate(cube: Pattern) -> Pattern:
    return ("Tanh", ("Mul", ("Add", "x", ("Mul", cube, 0.044715)), math.sqrt(2 / math.pi)))


_FORMS: list[tuple[Pattern, str, dict[str, Any]]] = [
    *((form, "Gelu", {}) for form in _gelu_forms(("Erf", ("Div", "x", _ROOT_2)))),
    *((form, "Gelu", {}) for form in _gelu_forms(("Erf", ("Mul", "x", 1 / _ROOT_2)))),
    *(
        (form, "Gelu", {"approximate": "tanh"})
        for c in _CUBES
        for form in _gelu_forms(_tanh_gate(c))
    ),
    (("Div", _RAMP, 6), "HardSigmoid", {"alpha": 1 / 6}),
    (("Mul", _RAMP, 1 / 6), "HardSigmoid", {"alpha": 1 / 6}),
]


def fuse_activations(edit: Editor) -> int:
    present = {node.op_type for node in edit.nodes()}
    forms = [form for form in _FORMS if _operators(form[0]) <= present]
    changes = 0
    for node in edit.nodes("Div", "Mul") if forms else ():
        result = node.outputs[0]
        for pattern, op, attributes in forms if result.dtype == ir.DataType.FLOAT else ():
            if (found := match(pattern, result)) and dims(found["x"]):
                edit.replace(
                    result, edit.add(op, [found["x"]], before=node, like=result, **attributes)
                )
                changes += 1
                break
    return changes


def _operators(pattern: Pattern) -> set[str]:
    if not isinstance(pattern, tuple):
        return set()
    return {pattern[0]}.union(*map(_operators, pattern[1:]))
