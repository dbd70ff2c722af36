"""What the user says about a conversion. `symserve.convert` documents each option."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Literal, get_args

from numpy.typing import DTypeLike

from symserve.converter.inputs import ShapeSpec
from symserve.converter.passes import Layout
from symserve.errors import ConversionError

Precision = Literal["float32", "float16", "int8"]


@dataclass(frozen=True)
class Options:
    params: Path | None = None
    shapes: Mapping[str, ShapeSpec] = field(default_factory=dict)
    dtypes: Mapping[str, DTypeLike] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    static: bool = False
    optimize: bool = True
    tune: bool = True
    layout: Layout = "auto"
    precision: Precision = "float32"
    calibration: Path | None = None
    max_error: float | None = None
    preprocessing: Mapping[str, object] = field(default_factory=dict)
    labels: str | PathLike[str] | Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name, choices in (("layout", get_args(Layout)), ("precision", get_args(Precision))):
            if getattr(self, name) not in choices:
                raise ConversionError(f"{name} must be one of {', '.join(choices)}")
        if self.precision == "int8" and self.calibration is None:
            raise ConversionError("int8 needs sample inputs: give them with --calibration")
        if self.precision == "float32" and (self.calibration or self.max_error is not None):
            raise ConversionError("--calibration and --max-error need a lower --precision")
