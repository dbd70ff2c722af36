"""The errors that Symserve raises on purpose. Each message is complete enough to show a user."""


class SymserveError(Exception):
    """The base of every error that names its cause."""


class ConversionError(SymserveError):
    """A checkpoint is unreadable, or cannot be expressed faithfully in ONNX."""


class ModelError(SymserveError):
    """An ONNX model cannot be loaded, or not on the device that was asked for."""


class InputError(SymserveError):
    """The inputs do not suit the model."""


class OverloadError(SymserveError):
    """A model's queue is full. The same request may succeed later."""
