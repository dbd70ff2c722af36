"""Requests as bytes, and a bare socket to send them on."""

import http.client
import json
import socket

from tests.support import tensor

HEALTH = b"GET /v2/health/live HTTP/1.1\r\nHost: test\r\n\r\n"


def body_of(value):
    return json.dumps({"inputs": [tensor("x", "FP32", [1, 1], [value])]}).encode()


def head(*headers, version="1.1", model="FP32"):
    lines = [f"POST /v2/models/{model}/infer HTTP/{version}", "Host: test", *headers, "", ""]
    return "\r\n".join(lines).encode()


def plain(value, *headers, version="1.1"):
    return head(f"Content-Length: {len(body_of(value))}", *headers, version=version) + body_of(
        value
    )


def framed(model, request, *headers):
    body = json.dumps(request).encode()
    return head(f"Content-Length: {len(body)}", *headers, model=model) + body


def chunked(value):
    body = body_of(value)
    chunks = (b"%x\r\n%b\r\n" % (len(part), part) for part in (body[:9], body[9:], b""))
    return head("Transfer-Encoding: chunked") + b"".join(chunks)


def offering_http2(value):
    return plain(value, "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AA")


class Wire:
    def __init__(self, server):
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if server.tls:
            self.socket = server.tls.wrap_socket(self.socket, server_hostname="127.0.0.1")
        self.file, self.send = self.socket.makefile("rb"), self.socket.sendall

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def reply(self):
        status = int(self.file.readline().split()[1])
        self.headers = http.client.parse_headers(self.file)
        return status, self.file.read(int(self.headers.get("content-length", 0)))

    def value(self):
        status, body = self.reply()
        assert status == 200, body
        return json.loads(body)["outputs"][0]["data"][0]

    def is_closed(self):
        return self.file.read(1) == b""
