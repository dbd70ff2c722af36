"""How Symserve sets up onnxruntime, and how it reads onnxruntime's errors."""

import re

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as binding

#: onnxruntime's exceptions share no base class but Exception.
ENGINE_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    *(c for c in vars(binding).values() if isinstance(c, type) and issubclass(c, Exception)),
)

#: How Ctrl-C reads once it has passed through onnxruntime as a status.
INTERRUPTED = "KeyboardInterrupt:"

_FATAL_ONLY = 4
_STATUS_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_NODE_PREFIX = re.compile(
    r"Non-zero status code returned while running (\w+) node\. Name:('.*?') Status Message:"
)
# The names of our fused nodes are made up, and mean nothing to the reader.
_OUR_NODE_PREFIX = re.compile(
    r"Non-zero status code returned while running Symserve\w+ node\. Name:'\w*' Status Message: "
)
# A place in onnxruntime's source, then often a C++ signature and the condition that failed.
_SOURCE_PLACE = re.compile(
    r"\S+\.(?:cc|cpp|cu|h):\d+ (?:.{0,600}? was false\. ?|.{0,200}?\(.{0,600}?\)(?: const)? |\w+ )?"
)


def session_options(threads: int, *, optimize: bool = True) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    # Otherwise an idle model's threads spin on, and use up a container's quota.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = _FATAL_ONLY  # what matters arrives as an exception
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def engine_message(error: Exception) -> str:
    """The cause alone, on one line. If that was Ctrl-C in one of our nodes, it is raised again."""
    text = _SOURCE_PLACE.sub("", _STATUS_PREFIX.sub("", " ".join(str(error).split())))
    if text.endswith(f"' Status Message: {INTERRUPTED}"):
        raise KeyboardInterrupt from None
    return _NODE_PREFIX.sub(r"\1 \2:", _OUR_NODE_PREFIX.sub("", text))
