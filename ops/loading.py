"""Hand a model to onnxruntime, whatever the device, and explain a refusal."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import onnxruntime

from symserve.arrays import Array
from symserve.errors import ModelError
from symserve.ops.attachment import Attachment, Claim
from symserve.ops.custom import schemas
from symserve.ops.custom.definition import DOMAIN
from symserve.ops.engine import ENGINE_ERRORS, engine_message
from symserve.ops.execution_provider import Provider
from symserve.ops.plugins import HOW_TO_LOAD, LIBRARIES
from symserve.ops.selector import Claimant

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
OUR_CPU = Provider("SymserveCPUExecutionProvider", domain=schemas.domain)
_UNTYPED = re.compile(r"output arg \((.*?)\) type inference failed")
_UNKNOWN_OPERATOR = re.compile(r"(\S*):(\S+)\(-?\d+\) is not a registered function/op")


class Engine(onnxruntime.InferenceSession):  # type: ignore[misc]
    """A session, with the compiled groups that its runs call."""

    attachments: Sequence[Attachment] = ()
    #: Why `auto` chose its device, if it did the choosing.
    choice: str | None = None

    def run_unchecked(self, outputs: Sequence[str], feed: Mapping[str, Array]) -> list[Array]:
        """`run`, less its checks in Python, which take half as long as a small model does."""
        return self._sess.run(outputs, feed, None)  # type: ignore[no-any-return]

    @property
    def claims(self) -> list[Claim]:
        return [claim for attachment in self.attachments for claim in attachment.claims]


class Request(NamedTuple):
    model: str | bytes
    threads: int
    new_options: Callable[[], onnxruntime.SessionOptions]
    selectors: Sequence[Claimant] = ()


def load(
    model: str | bytes, options: onnxruntime.SessionOptions, providers: list[str] | None = None
) -> Engine:
    try:
        for library in LIBRARIES:
            options.register_custom_ops_library(str(library))
        return Engine(model, options, providers, enable_fallback=False)
    except ENGINE_ERRORS as error:
        cause = engine_message(error)
    if untyped := _UNTYPED.search(cause):
        cause += f" (if {untyped[1]!r} comes from a custom operator, the model must state its type)"
    if not (unknown := _UNKNOWN_OPERATOR.search(cause)):
        raise ModelError(f"onnxruntime cannot load it: {cause}")
    domain, name = unknown.groups()
    if domain == DOMAIN and (obstacle := OUR_CPU.obstacle()):
        raise ModelError(f"it needs the custom operator {name}, but {obstacle}")
    name = name if domain == DOMAIN else f"{domain}:{name}"
    raise ModelError(f"it needs the operator {name}, which is not loaded; {HOW_TO_LOAD}")
