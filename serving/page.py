"""The status page. It holds no data, and fetches what it shows from /status."""

import hashlib
import time
from base64 import b64encode
from importlib.resources import files
from string import Template
from typing import Any

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import symserve
from symserve.runtime.monitoring.sampler import Sampler
from symserve.runtime.repository import Model, Repository, Status
from symserve.runtime.statistics import SECONDS
from symserve.serving.codec import Headers
from symserve.serving.datatypes import DATATYPES

_HTML, _STYLE, _SCRIPT = (
    files("symserve.serving").joinpath(f"page.{kind}").read_text("utf-8")
    for kind in ("html", "css", "js")
)


def _source(text: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_POLICY = (
    f"default-src 'none'; script-src {_source(_SCRIPT)}; style-src {_source(_STYLE)}; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'"
)
BODY = Template(_HTML).substitute(style=_STYLE, script=_SCRIPT).encode()
HEADERS: Headers = (
    (b"content-type", b"text/html; charset=utf-8"),
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
)


def routes(repository: Repository) -> list[Route]:
    async def page(request: Request) -> Response:
        return Response(BODY, headers={name.decode(): value.decode() for name, value in HEADERS})

    async def status(request: Request) -> Response:
        """Every model's counts, and the details of the one that `?model=` and `&version=` name."""
        asked = request.query_params
        model = repository.models.get(asked.get("model", ""), {}).get(asked.get("version", ""))
        content = {
            "version": symserve.__version__,
            "time": time.monotonic(),
            "latency_bounds": SECONDS,
            "models": [_row(repository, each) for each in repository.index()],
            "details": model and _details(model),
        }
        headers = {"cache-control": "no-store"}
        return Response(orjson.dumps(content), headers=headers, media_type="application/json")

    return [Route("/", page), Route("/status", status)]


def _row(repository: Repository, status: Status) -> dict[str, Any]:
    row = status._asdict()
    if model := repository.models.get(status.name, {}).get(status.version):
        counts = model.batcher.statistics
        row |= {
            "device": str(model.session.device),
            "requests": sum(counts.requests.values()),
            "errors": sum(count for code, count in counts.requests.items() if code != 200),
            "latency_counts": counts.request_seconds.counts,
        }
    return row


def _details(model: Model) -> dict[str, Any]:
    session = model.session
    shapes = session.example_shapes or session.shapes_with(1)
    return {
        "inputs": [
            {"name": name, "datatype": DATATYPES[spec.dtype], "shape": shapes[name]}
            for name, spec in session.inputs.items()
        ],
        "monitor": model.sampler and _monitor(model.sampler),
    }


def _monitor(sampler: Sampler) -> dict[str, Any]:
    found, now = sampler.findings, time.time()
    faults = [
        {"tensor": tensor, "age": now - when, "position": found.fault_position}
        for tensor, when in found.faults.items()
    ]
    return {
        "samples": found.samples,
        "age": now - found.sampled_at,
        "fault": faults[-1] if faults else None,
        "tensors": [
            {
                "name": name,
                "nonfinite": found.nonfinite[name],
                "statistics": statistics
                | ({"drift": found.drift[name]} if name in found.drift else {}),
            }
            for name, statistics in found.statistics.items()
        ],
    }
