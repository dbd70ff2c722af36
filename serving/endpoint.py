"""The one path of an inference request: decode, check, queue, encode, count."""

import asyncio
import io
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, Protocol, TypeVar

from symserve.arrays import Array
from symserve.errors import OverloadError, UnavailableError
from symserve.limits import Limits
from symserve.runtime.batching import Job, Outcome
from symserve.runtime.cpus import usable_cpus
from symserve.runtime.repository import Model
from symserve.serving.budget import UNCOUNTED_BYTES
from symserve.serving.codec import Codec, Fields, Headers, failure
from symserve.serving.compression import asked_coding, compress, inflate, inflate_small
from symserve.serving.datatypes import TEXT_BYTES

#: As nginx counts a request whose client hung up before the answer.
CLIENT_GONE = 499
#: About a millisecond of writing JSON. Larger outputs are encoded off the event loop.
_QUICK_ELEMENTS = 1 << 15
_MOST_THREADS = 4

_T = TypeVar("_T")
_tasks: set[asyncio.Task[None]] = set()


def spawn(work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)
    _tasks.add(task)  # the loop keeps only a weak reference
    task.add_done_callback(_tasks.discard)


class _HungUpError(Exception):
    """The client went before a thread got to its request."""


class Client(Protocol):
    """Whoever waits for the reply."""

    gone: bool

    def hold(self, model: str, size: int) -> None:
        """Say how many bytes the request takes now. Raises `OverloadError` if they do not fit."""

    def send(self, status: int, headers: Headers, body: bytes) -> None:
        """Ends the request, and its hold. It must be called even if the client is gone."""


class Endpoint:
    """One loaded version of a model."""

    def __init__(self, model: Model, limits: Limits) -> None:
        self.model, self.limits, self.batcher = model, limits, model.batcher
        self.statistics = model.batcher.statistics
        #: The model's own, so that its work delays no other's. They end with the endpoint.
        self.threads = ThreadPoolExecutor(min(usable_cpus(), _MOST_THREADS), "symserve-codec")
        #: Requests that are with those threads, and not yet in the batcher's queue.
        self.decoding = 0
        self._codecs: dict[object, Any] = {}

    @property
    def waiting(self) -> int:
        return self.decoding + len(self.batcher.queue)

    def codec(self, factory: Callable[[Model, Limits], _T]) -> _T:
        if factory not in self._codecs:
            self._codecs[factory] = factory(self.model, self.limits)
        return self._codecs[factory]  # type: ignore[no-any-return]

    def infer(self, codec: Codec, body: bytes, fields: Fields, client: Client) -> None:
        """Sees to it that `client.send` is called once, now or later."""
        request = _Request()  # with no __init__, to save a call
        request.endpoint, request.codec, request.client = self, codec, client
        request.fields, request.received_at = fields, perf_counter()
        try:
            plain: bytes | None = body
            if b"content-encoding" in fields:
                plain = inflate_small(body, fields[b"content-encoding"], self.limits.body_bytes)
            if plain is None or codec.is_slow(plain, fields):
                if self.waiting >= self.limits.queue_length:
                    raise OverloadError(f"{self.waiting} requests are already waiting")
                self.decoding += 1
                spawn(request.decode_in_thread(body))
                return
            request.inputs, request.outputs, request.wanted = codec.decode(plain, fields)
            if len(body) > UNCOUNTED_BYTES:
                request.hold_inputs(len(body))
            self.batcher.submit(request)
        except Exception as error:
            request.fail(error)


class _Request(Job):
    __slots__ = ("client", "codec", "endpoint", "fields", "received_at", "wanted")

    endpoint: Endpoint
    codec: Codec
    client: Client
    fields: Fields
    received_at: float
    wanted: object

    def is_abandoned(self) -> bool:
        return self.client.gone

    def drop(self) -> None:
        self.endpoint.statistics.requests[CLIENT_GONE] += 1
        self.client.send(CLIENT_GONE, (), b"")

    def finish(self, outcome: Outcome) -> None:
        if isinstance(outcome, Exception):
            return self.fail(outcome)
        elements = 0
        for array in outcome:
            elements += array.size
        if elements > _QUICK_ELEMENTS:
            return spawn(self._encode_in_thread(outcome))
        try:
            headers, body = self.codec.encode(self.wanted, outcome)
            coding = (accepted := self.fields.get(b"accept-encoding")) and asked_coding(accepted)
            if len(body) > UNCOUNTED_BYTES:
                if coding:
                    return spawn(self._encode_in_thread(outcome))
                self._hold(len(body))
            elif coding:
                headers, body = compress(headers, body, coding)
        except Exception as error:
            return self.fail(error)
        return self._succeed(headers, body)

    def fail(self, error: Exception) -> None:
        if isinstance(error, _HungUpError):
            error.__traceback__ = None
            self.drop()
            return
        status, headers, body = failure(error, self.codec.error)
        self.endpoint.statistics.count_failure(status, perf_counter() - self.received_at)
        self.client.send(status, headers, body)

    def hold_inputs(self, body_length: int) -> None:
        self._hold(sum(_weight(array, body_length) for array in self.inputs.values()))

    async def decode_in_thread(self, body: bytes) -> None:
        endpoint, coding = self.endpoint, self.fields.get(b"content-encoding", b"")
        try:
            if coding.lower() not in (b"", b"identity"):
                body = await self._inflate(body, coding)
            self.inputs, self.outputs, self.wanted = await self._in_thread(self._decode, body)
            self.hold_inputs(len(body))
            endpoint.batcher.submit(self)
        except Exception as error:
            self.fail(error)
        finally:
            endpoint.decoding -= 1

    async def _inflate(self, body: bytes, coding: bytes) -> bytes:
        pieces, contents = inflate(body, coding, self.endpoint.limits.body_bytes), io.BytesIO()
        while await self._in_thread(lambda: contents.write(next(pieces, b""))):
            self._hold(len(body) + contents.tell())
        return contents.getvalue()

    def _decode(self, body: bytes) -> tuple[dict[str, Array], tuple[str, ...], object]:
        if perf_counter() - self.received_at > (seconds := self.endpoint.limits.queue_seconds):
            raise UnavailableError(f"the model was busy for more than {seconds:g} s")
        return self.codec.decode(body, self.fields)

    async def _encode_in_thread(self, results: Sequence[Array]) -> None:
        self.inputs = {}
        try:
            self._hold(sum(_weight(array, 0) for array in results))
            headers, body = await self._in_thread(self.codec.encode, self.wanted, results)
            if coding := asked_coding(self.fields.get(b"accept-encoding")):
                headers, body = await self._in_thread(compress, headers, body, coding)
            self._hold(len(body))
        except Exception as error:
            self.fail(error)
        else:
            self._succeed(headers, body)

    async def _in_thread(self, function: Callable[..., _T], *arguments: object) -> _T:
        def work() -> _T:
            if self.client.gone:
                raise _HungUpError
            return function(*arguments)

        return await asyncio.get_running_loop().run_in_executor(self.endpoint.threads, work)

    def _hold(self, size: int) -> None:
        self.client.hold(self.endpoint.model.name, size)

    def _succeed(self, headers: Headers, body: bytes) -> None:
        statistics = self.endpoint.statistics
        statistics.requests[200] += 1
        statistics.request_seconds.observe(perf_counter() - self.received_at)
        self.client.send(200, headers, body)


def _weight(array: Array, characters: int) -> int:
    return array.size * TEXT_BYTES + characters if array.dtype == object else array.nbytes
