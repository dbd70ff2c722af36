"""Requests a second and latency beside the peers: servers on one core, the load on another.

`python -m benchmarks.serving --peers mosec --rows json single` runs a part.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from benchmarks.arrivals import latencies
from benchmarks.load import COUNTER, check, fetch, rate
from benchmarks.networks import RANDOM, answer, cnn, mlp, request_for
from benchmarks.servers import MOSEC, PEERS, SYMSERVE, Server
from benchmarks.tables import print_head, print_row

SECONDS, ROUNDS = 2, 3
#: Those of Python's `requests`, behind a proxy. One differs in every request.
CLIENT_HEADERS = {
    "User-Agent": "python-requests/2.32.3",
    "Accept-Encoding": "gzip, deflate",
    "Accept": "*/*",
    "Connection": "keep-alive",
    "X-Forwarded-For": "192.0.2.17",
    "X-Forwarded-Proto": "https",
    "X-Request-Id": f"5f0c2e9a-7b1d-4c63-9e48-a3d1b6f0{COUNTER}",
    "traceparent": "00-8d3f1a6c92b74e05b1c7d94e2f6a0c38-6e2b9f4d1a7c3e50-01",
}


class Row(NamedTuple):
    title: str
    network: object
    binary: bool = False
    connections: int = 32
    headers: tuple = ()
    #: Whether batching may help a peer.
    batched: bool = False
    #: Times the usual duration, for requests of which a second holds few.
    length: int = 1


ROWS = {
    "json": Row("MLP, JSON", mlp, batched=True),
    "binary": Row("MLP, binary", mlp, binary=True, batched=True),
    "single": Row("MLP, JSON, one connection", mlp, connections=1),
    "headers": Row(
        "MLP, JSON, a real client's headers", mlp, headers=(*CLIENT_HEADERS.items(),), batched=True
    ),
    "image-json": Row("CNN, JSON", cnn, length=2),
    "image-binary": Row("CNN, binary", cnn, binary=True),
}
#: It follows the first row, whose result sets its rate.
LATENCY = "latency"


@dataclass
class Entry:
    """One setting of one server, on one row."""

    server: Server
    batch: int
    row: Row
    figures: list = field(default_factory=list)
    fault: str = ""

    @property
    def median(self):
        return 0 if self.fault else statistics.median(self.figures)


@contextmanager
def excused(entries, fault):
    """A peer's failure goes in the table. Ours ends the benchmark."""
    try:
        yield
    except (AssertionError, OSError, subprocess.SubprocessError, SystemExit, ValueError) as error:
        if (server := entries[0].server) is SYMSERVE:
            raise
        print(f"{server.name} {fault}: {error}", file=sys.stderr)
        for entry in entries:
            entry.fault = entry.fault or fault


def take_turns(entries, rounds, measure):
    """Starts the servers of these entries, which share a network, and fills in their figures."""
    model, shape = entries[0].row.network()
    x = RANDOM.normal(size=shape).astype(np.float32)
    expected, requests = answer(model, x), {}
    for row in {entry.row for entry in entries}:
        body, headers = request_for(x, row.binary)
        requests[row] = body, headers | dict(row.headers)
    with ExitStack() as stack:
        onnx.save(
            model, file := Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.onnx")
        )
        urls = {}
        for (server, batch), (*group,) in groupby(entries, lambda each: (each.server, each.batch)):
            python, request = None, requests[group[0].row]
            with excused(group, "did not install"):
                python = server.install()
            if python:
                with excused(group, "did not start"):
                    url = urls[server, batch] = stack.enter_context(
                        server.start(python, file, batch)
                    )
                    fetch(url, *request)
                    rate(url, *request, group[0].row.connections, server.warm_up_seconds)
        for entry in sorted(entries, key=lambda each: each.row.title) * rounds:
            if not entry.fault:
                url, request = urls[entry.server, entry.batch], requests[entry.row]
                with excused([entry], "failed"):
                    check(url, *request, expected)
                    entry.figures.append(measure(url, request, entry.row))
                    check(url, *request, expected)  # it also waits behind what the load left queued


def throughput(peers, rows, seconds, rounds):
    def measure(url, request, row):
        return rate(url, *request, row.connections, seconds * row.length)

    close = [SYMSERVE, *(peer for peer in peers if peer is MOSEC)]
    heats = [(close, rounds), *(([peer], 1) for peer in peers if peer not in close)]
    finished = []
    for servers, turns in heats:
        for network in dict.fromkeys(row.network for row in rows):
            entries = [
                Entry(server, batch, row)
                for server in servers
                for batch in server.batches
                for row in rows
                if row.network is network
                and (batch == 1 or row.batched)
                and (server.takes_binary or not row.binary)
            ]
            if entries:
                take_turns(entries, turns, measure)
            finished += entries
    return finished


def fastest(entries, row, servers):
    rivals = [e for e in entries if e.row == row and e.server in servers and e.median]
    return max(rivals, key=lambda entry: entry.median, default=None)


def report_throughput(entries, peers, rows):
    def cell(row, server):
        best = fastest(entries, row, [server])
        faults = {e.fault for e in entries if (e.row, e.server) == (row, server) and e.fault}
        figure = [f"{best.median:,.0f}{'*' * (best.batch > 1)}"] if best else []
        return "; ".join([*figure, *sorted(faults)]) or "not supported"

    ratios, servers = {}, [SYMSERVE, *peers]
    print_head("Requests a second", *(server.name for server in servers), "Over the best")
    for row in rows:
        ratio = ""
        if best := fastest(entries, row, peers):
            ratio = fastest(entries, row, [SYMSERVE]).median / best.median
            ratios[f"{row.title} ({best.server.name})"] = ratio
        print_row(row.title, *(cell(row, server) for server in servers), ratio and f"{ratio:.2f}x")
    print("\n\\* With batching, which was the better setting.")
    return ratios


def report_latency(best, seconds, rounds):
    per_second = best.median / 2
    entries = [Entry(SYMSERVE, 1, best.row), replace(best, figures=[])]

    def measure(url, request, _):
        return 1000 * np.percentile(latencies(url, *request, per_second, seconds), [50, 99, 99.9])

    take_turns(entries, rounds, measure)
    print_head(f"{best.row.title}, {per_second:,.0f} a second", "Median, ms", "p99", "p99.9")
    tails = []
    for entry in entries:
        if entry.fault:
            print_row(entry.server.name, *[entry.fault] * 3)
            return {}
        figures = np.median(entry.figures, axis=0)
        print_row(entry.server.name, *(f"{figure:.2f}" for figure in figures))
        tails.append(figures[1])
    return {f"{best.row.title}, p99 latency ({best.server.name})": tails[1] / tails[0]}


def main(peers=tuple(PEERS), rows=(*ROWS, LATENCY), seconds=SECONDS, rounds=ROUNDS):
    servers = [peer for name, peer in PEERS.items() if name in peers]
    wanted = {*rows, "json"} if LATENCY in rows else rows
    chosen = [row for name, row in ROWS.items() if name in wanted]
    entries = throughput(servers, chosen, seconds, rounds)
    ratios = report_throughput(entries, servers, chosen)
    if LATENCY in rows and (best := fastest(entries, ROWS["json"], servers)):
        ratios |= report_latency(best, seconds, rounds)
    return ratios


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="none leaves Symserve alone")
    parser.add_argument("--rows", nargs="+", choices=[*ROWS, LATENCY])
    parser.add_argument("--seconds", type=int, help=f"of one run, by default {SECONDS}")
    parser.add_argument("--rounds", type=int, help=f"for Symserve and mosec, by default {ROUNDS}")
    main(**vars(parser.parse_args()))
