"""The HTTP API."""

import asyncio
from collections.abc import Mapping
from urllib.parse import quote

import orjson
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from symserve.serving.endpoint import (
    CLIENT_GONE,
    MAX_BODY_BYTES,
    BodyTooLargeError,
    Endpoint,
    Headers,
)
from symserve.serving.metrics import ServerMetrics
from symserve.serving.open_inference import JSON_LENGTH_HEADER, MODEL_VERSION, server_metadata

_MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")


def inference_urls(name: str) -> list[str]:
    escaped = quote(name, safe="")
    return [f"{path}/infer".format(name=escaped, version=MODEL_VERSION) for path in _MODEL_PATHS]


def create_app(endpoints: Mapping[str, Endpoint]) -> Starlette:
    api = _Api(endpoints)
    routes = [
        Route("/v2", api.server),
        Route("/v2/", api.server),
        Route("/v2/health/live", api.health),
        Route("/v2/health/ready", api.health),
        *(Route(path, api.model) for path in _MODEL_PATHS),
        *(Route(f"{path}/ready", api.model_ready) for path in _MODEL_PATHS),
        *(Route(f"{path}/infer", api.infer, methods=["POST"]) for path in _MODEL_PATHS),
        Route("/metrics", api.metrics),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _error})


class _Api:
    def __init__(self, endpoints: Mapping[str, Endpoint]) -> None:
        self._endpoints = endpoints
        self._metrics = ServerMetrics(endpoints)

    async def server(self, request: Request) -> Response:
        return _json(server_metadata())

    async def health(self, request: Request) -> Response:
        # The port opens once the models are loaded. The protocol asks for "live" on both routes,
        # and KServe's client for "ready".
        return _json({"live": True, "ready": True})

    async def model(self, request: Request) -> Response:
        return _json(self._find(request).codec.metadata())

    async def model_ready(self, request: Request) -> Response:
        return _json({"name": self._find(request).name, "ready": True})

    async def metrics(self, request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._metrics.registry), headers={"content-type": content_type})

    async def infer(self, request: Request) -> Response:
        try:
            endpoint = self._find(request)
        except HTTPException:
            self._metrics.unknown_model_requests += 1
            raise
        client = _AsgiClient()
        json_length = request.headers.get(JSON_LENGTH_HEADER)
        try:
            body = await _read_body(request)
        except BodyTooLargeError as error:
            endpoint.refuse(error, client)
            return client.reply.result()
        except ClientDisconnect:
            return Response(status_code=CLIENT_GONE)
        endpoint.infer(body, None if json_length is None else json_length.encode("latin-1"), client)
        del body
        return await client.wait(request)

    def _find(self, request: Request) -> Endpoint:
        name, version = request.path_params["name"], request.path_params.get("version")
        if name not in self._endpoints:
            served = ", ".join(map(repr, self._endpoints))
            raise HTTPException(404, f"there is no model {name!r:.80}; the models are {served}")
        if version not in (None, MODEL_VERSION):
            raise HTTPException(404, f"{name!r} has only version {MODEL_VERSION}")
        return self._endpoints[name]


class _AsgiClient:
    def __init__(self) -> None:
        self.reply: asyncio.Future[Response] = asyncio.get_running_loop().create_future()

    def is_gone(self) -> bool:
        return self.reply.done()

    def send(self, status: int, headers: Headers, body: bytes) -> None:
        if not self.reply.done():
            fields = {name.decode(): value.decode() for name, value in headers}
            self.reply.set_result(Response(body, status, fields))

    async def wait(self, request: Request) -> Response:
        # With the body read, all that can still arrive is a disconnect.
        hang_up = asyncio.ensure_future(request.receive())
        hang_up.add_done_callback(lambda _: self.send(CLIENT_GONE, (), b""))
        try:
            return await self.reply
        finally:
            hang_up.cancel()


async def _read_body(request: Request) -> bytes:
    if float(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise BodyTooLargeError
    chunks, size = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        if (size := size + len(chunk)) > MAX_BODY_BYTES:
            raise BodyTooLargeError
    return b"".join(chunks)


def _json(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, media_type="application/json")


async def _error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _json({"error": error.detail}, error.status_code, error.headers)
