"""Before a model's kernels are trusted to a GPU, one whose results are known runs there."""

from collections.abc import Callable
from typing import Any

import numpy as np

from symserve.errors import ModelError
from symserve.ops.custom.definition import DOMAIN, TensorType, operator
from symserve.ops.engine import ENGINE_ERRORS, engine_message

_MODEL = f"""<ir_version: 10, opset_import: ["" : 21, "{DOMAIN}" : 1]>
check (float[N] table, int64[R, C] places) => (float[R, C] y) <float[R, C] found> {{
    negated = Neg(table)
    found = {DOMAIN}.symserve_self_check<scale = 0.5>(negated, places)
    y = Neg(found)
}}"""


@operator("symserve_self_check")
def look_up(table: TensorType, places: TensorType, *, scale: float) -> TensorType:
    return TensorType(places.shape, table.dtype)


@look_up.kernel
def _look_up(index: Any, table: Any, places: Any, found: Any, scale: float) -> None:
    found[index] += scale * table[places[index]]


def self_check(open_on_gpu: Callable[[bytes], Any]) -> None:
    """It stands between standard operators, on enough data for a wrong stream to show."""
    import onnx.parser

    session = open_on_gpu(onnx.parser.parse_model(_MODEL).SerializeToString())
    random = np.random.default_rng(0)
    table = random.random(1 << 22, np.float32)
    places = random.integers(len(table), size=(7, 143))
    try:
        (found,) = session.run(None, {"table": table, "places": places})
    except ENGINE_ERRORS as error:
        raise ModelError(f"a trial kernel failed: {engine_message(error)}") from None
    if not np.array_equal(found, table[places] / 2):
        raise ModelError("a trial kernel gave wrong results")
    places[3, 5] = len(table)
    try:
        session.run(None, {"table": table, "places": places})
    except ENGINE_ERRORS as error:
        if "IndexError" in str(error):
            return
    raise ModelError("a trial kernel did not report an index out of bounds")
