"""Latency at a fixed arrival rate, which wrk cannot measure: it slows down with the server.

Requests fall due at random, as those of many independent clients do. Each is timed from when it
was due, so that a stall counts against every request that it held up.
"""

import gc
import select
import socket
import time
from collections import deque
from contextlib import ExitStack
from urllib.parse import urlsplit

import httptools
import numpy as np

from benchmarks.load import CLIENT_CORE, pinned

CONNECTIONS, WARM_UP_SECONDS, PATIENCE_SECONDS = 128, 0.5, 30


class _Client:
    def __init__(self, connection, idle, latencies):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection, self.idle, self.latencies = connection, idle, latencies
        self.parser, self.due = httptools.HttpResponseParser(self), None
        idle.append(self)

    def read(self):
        if not (data := self.connection.recv(1 << 16)):
            raise ConnectionError("the server closed a connection")
        self.parser.feed_data(data)

    def on_message_complete(self):
        if (status := self.parser.get_status_code()) != 200:
            raise ConnectionError(f"the server answered {status}")
        self.latencies.append(time.perf_counter() - self.due)
        self.idle.append(self)


def latencies(url, body, headers, per_second, seconds):
    """In seconds, of each request after the warm-up. The body must fit in a socket's buffer."""
    target = urlsplit(url)
    fields = {"Host": target.netloc, "Content-Length": len(body), **headers}
    head = "".join(f"{key}: {value}\r\n" for key, value in fields.items())
    request = f"POST {target.path} HTTP/1.1\r\n{head}\r\n".encode() + body
    total = round(per_second * (WARM_UP_SECONDS + seconds))
    schedule = np.random.default_rng(0).exponential(1 / per_second, total).cumsum()
    idle, found, clients = deque(), [], {}
    with ExitStack() as stack, pinned(CLIENT_CORE), select.epoll() as replies:
        for _ in range(CONNECTIONS):
            connection = socket.create_connection((target.hostname, target.port))
            clients[connection.fileno()] = _Client(stack.enter_context(connection), idle, found)
            replies.register(connection, select.EPOLLIN)
        gc.disable()
        stack.callback(gc.enable)
        waiting = deque((schedule + time.perf_counter()).tolist())
        deadline = waiting[-1] + PATIENCE_SECONDS
        while len(found) < total:  # it spins, because a sleep is longer than a request
            if (now := time.perf_counter()) > deadline:
                raise TimeoutError(f"{url} fell too far behind")
            while idle and waiting and waiting[0] <= now:
                client = idle.popleft()
                client.due = waiting.popleft()
                client.connection.sendall(request)
            for descriptor, _ in replies.poll(0):
                clients[descriptor].read()
    return np.array(found[round(per_second * WARM_UP_SECONDS) :])
