"""Run the HTTP server."""

import asyncio
import gc
import logging
import os
import signal
import socket
import ssl
import sys
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, NoReturn

from symserve.config import Config
from symserve.errors import SymserveError
from symserve.runtime.repository import Repository
from symserve.serving.connection import Connection
from symserve.serving.endpoint import spawn
from symserve.serving.gate import Gate
from symserve.serving.models import Models

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    import resource

    from uvloop import new_event_loop

log = logging.getLogger("symserve")

_BACKLOG = 2048
_CHECK_SECONDS = 0.2
#: At shutdown, how long a quiet connection is kept for a request that may be on its way.
_LAST_CALL_SECONDS = 1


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


def url_of(listener: socket.socket, tls: bool = False) -> str:
    host, port = listener.getsockname()[:2]
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


class Server:
    """Accepts connections from the moment it is made, and answers them once it runs."""

    def __init__(self, config: Config, repository: Repository, listener: socket.socket) -> None:
        self._limits, self._listener, self._models = config.limits, listener, Models(repository)
        self._gate = Gate(config.api_keys, self._models)
        self._connect, self._tls = partial(Connection, self._gate), _tls_options(config)
        self._loop, self._told_to_stop = new_event_loop(), asyncio.Event()
        _allow_connections(config.limits.connections)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        try:
            listener.listen(_BACKLOG)
            listener.setblocking(False)
        except OSError as error:
            raise SymserveError(f"cannot listen on {url_of(listener)}: {error.strerror}") from None

    def run(self) -> None:
        """Until SIGINT or SIGTERM. Requests that have been accepted are still answered."""
        gc.collect()
        gc.freeze()  # or full collections would walk every imported module, mid-request
        # The loop needs the GIL for each event, and by default a busy thread keeps it for 5 ms.
        sys.setswitchinterval(0.001)
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    def _on_signal(self, number: int, frame: object) -> None:
        if self._models.stopping and number == signal.SIGINT:
            _exit_now(130)
        self._models.stopping = True
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._told_to_stop.set)

    async def _serve(self) -> None:
        server = await self._loop.create_server(
            self._connect, sock=self._listener.dup(), backlog=_BACKLOG, **self._tls
        )
        async with asyncio.TaskGroup() as tasks:
            loading = tasks.create_task(self._models.repository.run())
            checking = tasks.create_task(self._check_regularly())
            await self._told_to_stop.wait()
            loading.cancel()
            await asyncio.sleep(self._limits.shutdown_delay_seconds)
            server.close()
            self._accept_all()  # closing would reset the connections that the kernel has accepted
            self._listener.close()
            await self._drain()
            checking.cancel()

    async def _check_regularly(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            self._gate.check(monotonic())
            self._accept_all()  # uvloop takes one a turn, which in a flood holds up health checks

    def _accept_all(self) -> None:
        with suppress(OSError):
            for _ in range(_BACKLOG):
                spawn(self._adopt(self._listener.accept()[0]))

    async def _adopt(self, accepted: socket.socket) -> None:
        with suppress(OSError):
            await self._loop.connect_accepted_socket(self._connect, accepted, **self._tls)

    async def _drain(self) -> None:
        gate, deadline = self._gate, monotonic() + self._limits.shutdown_seconds
        gate.idle_seconds = min(gate.idle_seconds, _LAST_CALL_SECONDS)
        for connection in gate.connections:
            connection.last_call()
        while monotonic() < deadline:
            await asyncio.sleep(0.02)
            if not (gate.connections or any(each.busy for each in self._models.batchers)):
                return
        log.warning("stopping with work unfinished, and %d connections", len(gate.connections))
        _exit_now(int(bool(gate.connections)))


def _allow_connections(count: int) -> None:
    """Under the usual soft limit of 1,024 open files, connections would leave none for models."""
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = count + _BACKLOG if hard < 0 else min(count + _BACKLOG, hard)
        if 0 <= soft < wanted:
            with suppress(OSError, ValueError):  # macOS has a lower limit than it states
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _exit_now(status: int) -> NoReturn:
    """An ordinary exit would wait for a model's run, which cannot be interrupted."""
    logging.shutdown()
    os._exit(status)


def _tls_options(config: Config) -> dict[str, Any]:
    if not config.tls_cert:
        return {}
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # With a password, an encrypted key is an error and not a prompt.
        context.load_cert_chain(config.tls_cert, config.tls_key, password="")
    except OSError as error:
        unfit = "they must be a PEM certificate and its unencrypted key"
        cause = unfit if isinstance(error, ssl.SSLError) else error.strerror
        names = " and ".join(str(path) for path in (config.tls_cert, config.tls_key) if path)
        raise SymserveError(f"cannot use {names} for TLS: {cause}") from None
    seconds = config.limits.stall_seconds
    return {"ssl": context, "ssl_handshake_timeout": seconds, "ssl_shutdown_timeout": 2}
