"""The errors that Symserve raises on purpose. Each message is complete enough to show a user."""


class SymserveError(Exception):
    """The base of every error that names its cause."""


class ConversionError(SymserveError):
    """A checkpoint is unreadable, or cannot be expressed faithfully in ONNX."""


class ModelError(SymserveError):
    """An ONNX model cannot be loaded, or not on the device that was asked for."""


class InputError(SymserveError):
    """The inputs do not suit the model."""


class TooLargeError(InputError):
    """A request is past a limit, and would be on any other try."""


class MediaTypeError(InputError):
    """A body is in a format or an encoding that is not understood."""


class NotFoundError(SymserveError):
    """There is no such model or version."""


class OverloadError(SymserveError):
    """There is no room for a request now. The same one may succeed later."""


class UnavailableError(SymserveError):
    """A model is not loaded yet, or did not get to a request in time."""
