"""Run the HTTP server."""

import gc
import os
import signal
import socket
from collections.abc import Mapping
from functools import partial
from typing import Any

import uvicorn

from symserve.errors import SymserveError
from symserve.runtime.batching import Batcher
from symserve.serving.connection import Connection
from symserve.serving.endpoint import Endpoint
from symserve.serving.routes import create_app, inference_urls

#: Longer than the 60 s of common load balancers, so that they close an idle connection first.
KEEP_ALIVE_SECONDS = 75
SHUTDOWN_SECONDS = 30
_BACKLOG = 2048


def bind(host: str, port: int) -> socket.socket:
    """Claim the address, so that a taken port shows before any model is loaded."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise SymserveError(f"cannot listen on {host}:{port}: {cause}") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server:
    """Accepts connections from the moment it is made, and answers them once it runs."""

    def __init__(self, models: Mapping[str, Batcher], listener: socket.socket) -> None:
        self._models, self._listener = models, listener
        endpoints = {name: Endpoint(name, batcher) for name, batcher in models.items()}
        direct = {url.encode(): e for name, e in endpoints.items() for url in inference_urls(name)}
        connection: Any = partial(Connection, direct)
        config = uvicorn.Config(
            create_app(endpoints),
            http=connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)
        # uvicorn hands a signal on to these after it has drained, which would otherwise be fatal.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._uvicorn.handle_exit)
        try:
            listener.listen(_BACKLOG)
        except OSError as error:
            raise SymserveError(f"cannot listen on {url_of(listener)}: {error.strerror}") from None

    def run(self) -> None:
        """Until SIGINT or SIGTERM. Requests that have been accepted are still answered."""
        gc.collect()
        gc.freeze()  # or full collections would walk every imported module, mid-request
        try:
            self._uvicorn.run([self._listener])
        finally:
            for batcher in self._models.values():
                batcher.close()
