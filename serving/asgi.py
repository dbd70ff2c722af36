"""Hand a request that has been read to starlette's routes, and their reply to the connection."""

import asyncio
from collections.abc import Callable, Sequence
from urllib.parse import unquote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send

from symserve.serving.codec import Codec, Headers, HttpError
from symserve.serving.endpoint import Client, Endpoint, spawn
from symserve.serving.models import Models
from symserve.serving.wire import Head

Reply = tuple[int, Headers, bytes]
#: Stands for a model in the budget, for replies such as the metrics. No model can have this name.
_SERVER = "/"


class Application:
    def __init__(
        self, routes: Sequence[Route], failure: Callable[[Head, Exception], Reply]
    ) -> None:
        self._router, self.failure = Router(routes, redirect_slashes=False), failure

    def start(self, head: Head, body: bytes, client: Client) -> None:
        spawn(self._answer(head, body, client))

    async def _answer(self, head: Head, body: bytes, client: Client) -> None:
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.4"},
            "app": self,
            "http_version": head.version,
            "method": head.method.decode(),
            "path": unquote(head.path.decode("latin-1")),
            "query_string": head.query,
            "headers": list(head.fields.items()),
            "symserve": (head, body, client),
        }
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        try:
            await self._router(scope, incoming.get, send)
            if sent:  # or else an endpoint answers
                text = b"".join(part["body"] for part in sent[1:])
                client.hold(_SERVER, len(text))
                headers = tuple(each for each in sent[0]["headers"] if each[0] != b"content-length")
                client.send(sent[0]["status"], headers, text)
        except HTTPException as error:
            status, headers, text = self.failure(head, HttpError(error.status_code, error.detail))
            extra = [(n.lower().encode(), v.encode()) for n, v in (error.headers or {}).items()]
            client.send(status, (*headers, *extra), text)
        except Exception as error:
            client.send(*self.failure(head, error))


class _Answered(Response):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Sends nothing, as the endpoint answers the client itself."""


def infer(
    request: Request, endpoint: Endpoint, codec: Codec, shortcut: Models | None = None
) -> Response:
    """End a route by joining the path that every inference request takes.

    If the URL alone decides the endpoint and the codec, pass the models as `shortcut`: later
    requests to that URL then go there directly, until a model is loaded or unloaded.
    """
    head, body, client = request.scope["symserve"]
    if shortcut and head.method == b"POST":
        shortcut.remember(head.url, endpoint, codec)
    endpoint.infer(codec, body, head.fields, client)
    return _Answered()
