"""How a weight meets the data that it is applied to."""

import numpy as np

from symserve.converter.value import Value
from symserve.errors import ConversionError


class MixedTypesError(ConversionError):
    """The data's type cannot hold the weights. Narrow inputs then become float32 on entry."""


def weight_for(data: Value, weight: Value) -> Value:
    """The weight in the data's type, which must not change its values."""
    if not np.can_cast(weight.dtype, data.dtype):
        raise MixedTypesError(f"its data is {data.dtype}, but a weight is {weight.dtype}")
    return weight.astype(data.dtype)
