"""What all connections share, and what is decided about a request from its head alone."""

import hashlib
import hmac
import re
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from symserve.errors import TooLargeError
from symserve.serving.asgi import Application
from symserve.serving.budget import UNCOUNTED_BYTES
from symserve.serving.codec import HttpError
from symserve.serving.metrics import ServerMetrics
from symserve.serving.models import Models
from symserve.serving.routes import create_routes, refusal
from symserve.serving.wire import Head, renew_date

if TYPE_CHECKING:
    from symserve.serving.connection import Connection

#: Probes and scrapes need no key, unless they bring a body that would take room from others.
OPEN_PATHS = frozenset([b"/v2/health/live", b"/v2/health/ready", b"/ping", b"/metrics"])
_REMEMBERED_HEADS, _LONGEST_REMEMBERED = 1024, 4096
#: Well-formed headers of the kinds that proxies make up for each request, which no route reads.
_TRACING = re.compile(rb"\r\n(?:[Xx]-|[Tt]race)[-\w]+:[ -~]*+(?=\r\n\w|\Z)")


class Verdict(NamedTuple):
    head: Head
    #: The length of a body that needs no more checks. -1 if it does.
    ready_length: int
    has_key: bool


class Gate:
    def __init__(self, keys: Sequence[str], models: Models) -> None:
        self.models, self.limits, self.budget = models, models.limits, models.budget
        self.connections: set[Connection] = set()
        routes = create_routes(models, ServerMetrics(models, self.connections), self._has_key)
        self.application = Application(routes, partial(refusal, models))
        #: Shortened once the server has stopped listening.
        self.idle_seconds = self.limits.idle_seconds
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]
        self._quick_bytes = min(UNCOUNTED_BYTES, self.limits.body_bytes)
        #: A client sends the same head again and again. The look-up is by a secret hash of the
        #: whole text, so its time says nothing of how close a guessed key is.
        self.known: dict[bytes, Verdict] = {}

    def judge(self, text: bytes) -> Verdict:
        """For a head that is not `known`."""
        essence = _TRACING.sub(b"", text)
        verdict = self.known.get(essence) or self._read(essence)
        if len(self.known) >= _REMEMBERED_HEADS:
            self.known.clear()
        if len(text) <= _LONGEST_REMEMBERED:
            self.known[text] = self.known[essence] = verdict
        return verdict

    def _read(self, text: bytes) -> Verdict:
        head = Head(text)
        length = -1 if head.length is None or head.length > self._quick_bytes else head.length
        has_key = (head.path in OPEN_PATHS and length >= 0) or self._has_key(head)
        return Verdict(head, length if has_key else -1, has_key)

    def admit(self, connection: "Connection", head: Head, has_key: bool, size: int) -> None:
        """Reserve room for `size` bytes of body, or raise the reason why not."""
        if not has_key:
            raise HttpError(401, "send a valid key, in the header Authorization: Bearer KEY")
        if size > self.limits.body_bytes:
            raise TooLargeError(f"the body is over the limit of {self.limits.body_bytes} bytes")
        if size > UNCOUNTED_BYTES:
            self.budget.hold(connection, self.models.named_in(head), size, admitted=False)

    def check(self, now: float) -> None:
        """Enforce every deadline. With one timer for this, a request needs none of its own."""
        renew_date()
        for connection in list(self.connections):
            connection.check(now)
        for batcher in self.models.batchers:
            batcher.expire()

    def _has_key(self, head: Head) -> bool:
        if not self._digests:
            return True
        scheme, _, key = head.fields.get(b"authorization", b"").partition(b" ")
        digest = hashlib.sha256(key.strip()).digest()  # digests hide the keys' lengths too
        matches = sum(hmac.compare_digest(digest, known) for known in self._digests)
        return matches > 0 and scheme.lower() == b"bearer"
