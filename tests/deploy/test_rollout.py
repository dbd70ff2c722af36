"""Two replicas behind nginx are restarted in turn, under load, as the chart would have it."""

import http.client
import json
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import onnx
import pytest

from tests.deploy.chart import render
from tests.deploy.programs import free_port, program, run, running, wait_for
from tests.support import SLOW, model, tensor

pytestmark = pytest.mark.xdist_group("image")

#: The TCP proxy is a Service, whose open connections stay with a pod that has left it. The HTTP one
#: is an ingress. Neither tries a request twice.
NGINX = """
load_module {module};
daemon off;
error_log stderr notice;
pid nginx.pid;
user root root;
events {{}}
stream {{
    upstream pods {{ {servers} }}
    server {{ listen 127.0.0.1:{tcp}; proxy_pass pods; proxy_next_upstream off; }}
}}
http {{
    access_log off;
    {temporary_folders}
    upstream pods {{ {servers} keepalive 8; }}
    server {{
        listen 127.0.0.1:{http};
        location / {{
            proxy_pass http://pods;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_next_upstream off;
        }}
    }}
}}
"""


class Proxy:
    def __init__(self, folder):
        self.folder, self.tcp, self.http = folder, free_port(), free_port()
        self.log = folder / "nginx.log"
        built = dict(re.findall(r"--([\w-]+)=(\S+)", run(program("nginx"), "-V").stderr))
        self.module = Path(built["prefix"], built.get("modules-path", ""), "ngx_stream_module.so")
        if not self.module.exists():
            pytest.skip("needs nginx's stream module; see .ci/tools")

    def _configure(self, replicas):
        servers = " ".join(f"server 127.0.0.1:{each.port};" for each in replicas)
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        folders = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
        text = NGINX.format(servers=servers, temporary_folders=folders, **vars(self))
        (self.folder / "nginx.conf").write_text(text)

    @contextmanager
    def started(self, replicas):
        self._configure(replicas)
        flags = ["-p", self.folder, "-c", "nginx.conf", "-e", "stderr"]
        with running(self.log, program("nginx"), *flags) as self.process:
            wait_for(lambda: "start worker process " in self.log.read_text(), self.log.read_text)
            yield self

    def route_to(self, replicas):
        """Returns once the worker that had the old routes takes no more connections."""
        before = self._retired_workers()
        self._configure(replicas)
        self.process.send_signal(signal.SIGHUP)
        wait_for(lambda: self._retired_workers() > before, self.log.read_text)

    def _retired_workers(self):
        return self.log.read_text().count("gracefully shutting down")


def send_until(done, port, turns, headers):
    """One client, which fails at the first request that is not answered. Returns its count."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        count = 0
        while not done.wait(0.002):
            request = {"id": str(count), "inputs": [tensor("turns", "INT64", [1], [turns])]}
            connection.request("POST", "/v2/models/slow/infer", json.dumps(request), headers)
            response = connection.getresponse()
            reply = response.read()
            assert response.status == 200, reply
            assert json.loads(reply)["id"] == str(count)
            count += 1
        return count


def test_a_rolling_update_loses_no_request(pod, tmp_path):
    (tmp_path / "slow").mkdir()
    onnx.save(model(SLOW), tmp_path / "slow/model.onnx")
    objects = render({"models": {"claim": {"name": "slow"}}, "rollout": {"preStopSeconds": 1}})
    strategy = objects["Deployment"]["spec"]["strategy"]["rollingUpdate"]
    assert strategy == {"maxSurge": 1, "maxUnavailable": 0}
    proxy, done = Proxy(tmp_path), threading.Event()
    with ExitStack() as stack:

        def start():
            replica = pod(objects, claims={"slow": tmp_path / "slow"})
            return replica, stack.enter_context(replica.ready())

        old = [start() for _ in range(objects["Deployment"]["spec"]["replicas"])]
        servers = [server for _, server in old]
        stack.enter_context(proxy.started(servers))
        pool = stack.enter_context(ThreadPoolExecutor(6))
        stack.callback(done.set)
        # As nginx reloads, it closes its own idle HTTP clients, so those keep no connection.
        routes = [(proxy.tcp, {}), (proxy.tcp, {}), (proxy.http, {"Connection": "close"})]
        clients = [
            pool.submit(send_until, done, port, turns, headers)
            for turns in (1, 5000)
            for port, headers in routes
        ]
        for replica, server in old:
            servers.append(start()[1])
            proxy.route_to(servers)
            wait_for(partial(server.metric, "symserve_requests_total", code="200"))
            servers.remove(server)
            replica.terminate(server, meanwhile=partial(proxy.route_to, servers))
        for server in servers:
            wait_for(partial(server.metric, "symserve_requests_total", code="200"))
        done.set()
        assert all(client.result() for client in clients)
