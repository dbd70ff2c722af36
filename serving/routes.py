"""The HTTP API. openapi.py describes it."""

import asyncio
from collections.abc import Callable

import msgspec
import orjson
from prometheus_client.exposition import choose_encoder
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from symserve.errors import InputError, ModelError, TooLargeError, UnavailableError
from symserve.runtime.model import Model
from symserve.serving import dropin, openapi, page, triton
from symserve.serving.asgi import Reply, infer
from symserve.serving.budget import UNCOUNTED_BYTES
from symserve.serving.codec import HttpError, failure, plain_error
from symserve.serving.endpoint import CLIENT_GONE, Endpoint
from symserve.serving.metrics import ServerMetrics
from symserve.serving.models import Models
from symserve.serving.open_inference import OpenInference
from symserve.serving.wire import Head


def create_routes(
    models: Models, metrics: ServerMetrics, has_key: Callable[[Head], bool]
) -> list[Route]:
    api = _Api(models, metrics, has_key)
    return [
        Route("/v2/health/live", api.live),
        Route("/v2/health/ready", api.ready),
        Route("/v2", api.server),
        Route("/v2/", api.server),
        Route("/v2/models/stats", api.statistics),
        *(
            route
            for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
            for route in (
                Route(model, api.model),
                Route(f"{model}/ready", api.model_ready),
                Route(f"{model}/config", api.configuration),
                Route(f"{model}/stats", api.statistics),
                Route(f"{model}/infer", api.infer, methods=["POST"]),
            )
        ),
        Route("/v2/repository/index", api.index, methods=["POST"]),
        Route("/v2/repository/models/{name}/load", api.load, methods=["POST"]),
        Route("/v2/repository/models/{name}/unload", api.unload, methods=["POST"]),
        Route("/metrics", api.metrics),
        Route("/openapi.json", api.openapi),
        *page.routes(models.repository),
        *dropin.routes(models),
    ]


def refusal(models: Models, head: Head, error: Exception) -> Reply:
    """The reply to a request that reached no endpoint, in the shape that its protocol has."""
    is_dropin = head.path.startswith((b"/predictions/", b"/invocations", b"/models/"))
    is_dropin |= head.path.endswith(b"/predict")
    reply = failure(error, dropin.error_body if is_dropin else plain_error)
    if head.path == b"/" and reply[0] == 401:  # a browser has no key yet; the page asks for one
        return 401, (*page.HEADERS, *reply[1][1:]), page.BODY
    if is_dropin or head.path.endswith(b"/infer"):
        models.count_refusal(head, reply[0])
    return reply


class _RepositoryRequest(msgspec.Struct):
    ready: bool = False
    parameters: dict[str, msgspec.Raw] = {}


class _Api:
    def __init__(
        self, models: Models, metrics: ServerMetrics, has_key: Callable[[Head], bool]
    ) -> None:
        self._models, self._repository, self._metrics = models, models.repository, metrics
        self._has_key = has_key
        #: One at a time, or a flood of scrapes would each keep a copy of every series.
        self._scraping = asyncio.Lock()

    async def live(self, request: Request) -> Response:
        return _json({"live": True, "ready": self._models.ready})

    async def ready(self, request: Request) -> Response:
        # The protocol asks for "live" here too, and KServe's client for "ready".
        if reason := self._models.unready_reason:
            return _json({"live": True, "ready": False, "error": reason}, 503)
        return _json({"live": True, "ready": True})

    async def server(self, request: Request) -> Response:
        return _json(triton.server_metadata())

    async def model(self, request: Request) -> Response:
        model = self._find(request).model
        return _json(triton.model_metadata(model, list(self._repository.models[model.name])))

    async def model_ready(self, request: Request) -> Response:
        reply = {"name": request.path_params["name"], "ready": False}
        try:
            self._find(request)
        except UnavailableError as error:
            return _json(reply | {"error": str(error)}, 503)
        return _json(reply | {"ready": True})

    async def configuration(self, request: Request) -> Response:
        return _json(
            triton.model_configuration(self._find(request).model, self._models.limits.rows)
        )

    async def statistics(self, request: Request) -> Response:
        chosen: list[Model] = [each.model for each in self._models.endpoints.values()]
        if request.path_params:
            model, one_version = self._find(request).model, "version" in request.path_params
            chosen = [model] if one_version else [m for m in chosen if m.name == model.name]
        return _json({"model_stats": list(map(triton.model_statistics, chosen))})

    async def infer(self, request: Request) -> Response:
        endpoint = self._find(request)
        return infer(request, endpoint, endpoint.codec(OpenInference), shortcut=self._models)

    async def index(self, request: Request) -> Response:
        only_ready = (await _repository_request(request)).ready
        shown = [s for s in self._repository.index() if s.state == "READY" or not only_ready]
        return _json([status._asdict() for status in shown])

    async def load(self, request: Request) -> Response:
        self._check_control()
        if (await _repository_request(request)).parameters:
            raise InputError("a model is loaded only from the server's own files and configuration")
        try:
            await self._repository.load(request.path_params["name"])
        except ModelError as error:
            raise InputError(str(error)) from None
        return _json({})

    async def unload(self, request: Request) -> Response:
        self._check_control()
        await _repository_request(request)
        await self._repository.unload(request.path_params["name"])
        return _json({})

    async def metrics(self, request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        head, _, client = request.scope["symserve"]
        async with self._scraping:
            if client.gone:
                return Response(status_code=CLIENT_GONE)
            # The counts are read on the loop, which owns them. Writing them out takes far longer.
            snapshot = await self._metrics.snapshot(with_values=self._has_key(head))
            text = await asyncio.to_thread(encode, snapshot)
        return Response(text, headers={"content-type": content_type})

    async def openapi(self, request: Request) -> Response:
        needs_key = bool(self._repository.config.api_keys)
        return _json(openapi.document(self._models.names, needs_key))

    def _find(self, request: Request) -> Endpoint:
        return self._models.find(request.path_params["name"], request.path_params.get("version"))

    def _check_control(self) -> None:
        if not self._repository.config.model_control:
            raise HttpError(403, "loading and unloading are off; set model_control and a key")


async def _repository_request(request: Request) -> _RepositoryRequest:
    if len(body := await request.body()) > UNCOUNTED_BYTES:
        raise TooLargeError(f"the body is over this route's limit of {UNCOUNTED_BYTES} bytes")
    try:
        return msgspec.json.decode(body or b"{}", type=_RepositoryRequest)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise InputError(f"the body is not a repository request: {error}") from None


def _json(content: object, status: int = 200) -> Response:
    return Response(orjson.dumps(content), status, media_type="application/json")
