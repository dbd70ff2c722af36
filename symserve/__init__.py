"""Convert Apache MXNet models to ONNX without MXNet, and run or serve ONNX models."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from symserve import features
from symserve.device import Device
from symserve.errors import ConversionError, InputError, ModelError, SymserveError

if TYPE_CHECKING:
    from symserve.converter import convert
    from symserve.converter.registry import lowering
    from symserve.ops.custom.definition import TensorType, operator
    from symserve.ops.plugins import load_plugins
    from symserve.ops.selector import Selector, compiles
    from symserve.runtime.monitoring.monitor import Monitor
    from symserve.runtime.monitoring.summary import statistic
    from symserve.runtime.session import Session

__version__ = "0.1.0"
__all__ = [
    "ConversionError",
    "Device",
    "InputError",
    "ModelError",
    "Monitor",
    "Selector",
    "Session",
    "SymserveError",
    "TensorType",
    "compiles",
    "convert",
    "features",
    "load_plugins",
    "lowering",
    "operator",
    "statistic",
]

# onnxruntime reports usage to its makers unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that `--help` loads neither and the server need not load the converter.
_LAZY = {
    "Selector": "symserve.ops.selector",
    "TensorType": "symserve.ops.custom.definition",
    "compiles": "symserve.ops.selector",
    "load_plugins": "symserve.ops.plugins",
    "lowering": "symserve.converter.registry",
    "operator": "symserve.ops.custom.definition",
    "Monitor": "symserve.runtime.monitoring.monitor",
    "statistic": "symserve.runtime.monitoring.summary",
    "convert": "symserve.converter",
    "Session": "symserve.runtime.session",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'symserve' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
