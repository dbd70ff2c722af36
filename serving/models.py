"""The repository's models, as the routes see them."""

import re
from collections import Counter
from urllib.parse import unquote
from weakref import WeakSet

from symserve.runtime.batching import Batcher
from symserve.runtime.repository import Model, Repository
from symserve.runtime.statistics import Statistics
from symserve.serving.budget import Budget
from symserve.serving.codec import Codec
from symserve.serving.endpoint import Endpoint
from symserve.serving.wire import Head

_NAMED = re.compile(rb"/(?:(?:v2/)?models/|predictions/|invocations\?model_name=)?([^/?&]*)")
_MOST_SHORTCUTS = 4096


class Models:
    def __init__(self, repository: Repository) -> None:
        self.repository, self.limits = repository, repository.config.limits
        self.budget = Budget(self.limits.in_flight_bytes)
        self.endpoints: dict[Model, Endpoint] = {}
        #: With those of retired models, for as long as requests wait in them.
        self.batchers: WeakSet[Batcher] = WeakSet()
        #: By name and version. They outlast a swap, and go when the name does.
        self.statistics: dict[str, dict[str, Statistics]] = {}
        #: By status. They have no name, since a label taken from a URL could grow without bound.
        self.unnamed_refusals: Counter[int] = Counter()
        #: Where a POST to each URL is known to lead, so that it need not be routed again.
        self.direct: dict[bytes, tuple[Endpoint, Codec]] = {}
        self.stopping = False
        repository.listeners.append(self)

    @property
    def names(self) -> list[str]:
        return sorted(self.repository.models)

    @property
    def unready_reason(self) -> str | None:
        return "the server is shutting down" if self.stopping else self.repository.unready_reason

    @property
    def ready(self) -> bool:
        return self.unready_reason is None

    def find(self, name: str, version: str | None = None) -> Endpoint:
        return self.endpoints[self.repository.find(name, version)]

    def remember(self, url: bytes, endpoint: Endpoint, codec: Codec) -> None:
        if len(self.direct) < _MOST_SHORTCUTS and len(url) < 1024:
            self.direct[url] = endpoint, codec

    def named_in(self, head: Head) -> str:
        """The served model that a request is for, as far as its URL tells, or else ""."""
        if route := self.direct.get(head.url):
            return route[0].model.name
        found = _NAMED.match(head.url)
        name = unquote(found[1].decode("latin-1")) if found else ""
        return name if name in self.statistics else ""

    def count_refusal(self, head: Head, status: int) -> None:
        """For an inference request that did not reach an endpoint."""
        if name := self.named_in(head):
            next(reversed(self.statistics[name].values())).requests[status] += 1
        else:
            self.unnamed_refusals[status] += 1

    def added(self, model: Model) -> None:
        versions = self.statistics.setdefault(model.name, {})
        model.batcher.statistics = versions.setdefault(model.version, model.batcher.statistics)
        self.endpoints[model] = Endpoint(model, self.limits)
        self.batchers.add(model.batcher)
        self.direct.clear()

    def removed(self, model: Model) -> None:
        del self.endpoints[model]
        self.direct.clear()
        if not self.repository.models.get(model.name):
            self.statistics.pop(model.name, None)
