"""Tell whoever started the server what it serves, and how to call it."""

import asyncio
import json
import logging
import math
import re
import shlex
from contextlib import suppress
from urllib.parse import quote

import click

from symserve.cli.terminal import printable, show_ends
from symserve.errors import InputError
from symserve.runtime.repository import Model, Repository
from symserve.runtime.session import Session

log = logging.getLogger("symserve")

_MAX_EXAMPLE_ELEMENTS = 256


class Announcer:
    """Start-up goes to standard output, unless the log is JSON. What follows is logged."""

    def __init__(self, repository: Repository, url: str) -> None:
        self._repository, self._url = repository, url
        self._plain = repository.config.log_format == "text"
        self._has_example = False
        self._say(f"Serving on {url}")

    def added(self, model: Model) -> None:
        session, obstacle = model.session, model.batcher.behaviour.batching_obstacle
        chosen = f" (chosen by auto, as {session.device_choice})" if session.device_choice else ""
        batching = f"one request a run, as {obstacle}" if obstacle else "batched"
        facts = f"version {model.version}, {session.device}{chosen}, threads {session.threads}"
        if self._plain and not self._repository.started.is_set():
            self._say(f"{model.name}: {facts}, {batching}")
            with suppress(BrokenPipeError):
                show_ends(session)
        else:
            log.info("loaded %r: %s, %s", model.name, facts, batching)
        if not self._has_example:
            self._has_example = True
            loop = asyncio.get_running_loop()
            example = loop.run_in_executor(None, self._curl_line, model)
            example.add_done_callback(lambda line: self._say(line.result()))

    def removed(self, model: Model) -> None:
        if model.version not in self._repository.models.get(model.name, ()):
            log.info("unloaded %r version %s", model.name, model.version)

    def _say(self, line: str) -> None:
        if self._plain:
            with suppress(BrokenPipeError):
                click.echo(printable(line))
        else:
            log.info("%s", line)

    def _curl_line(self, model: Model) -> str:
        """An inference if its input fits on a line, or else a request for the model's metadata."""
        config = self._repository.config
        url = re.sub(r"//(0\.0\.0\.0|\[::\]):", "//localhost:", self._url)
        url += f"/v2/models/{quote(model.name, safe='')}"
        body = _example_request(model.session)
        words = [f"{url}/infer", "-d", body] if body else [url]
        # A certificate seldom names the address that the server binds.
        line = shlex.join(["curl", *(["--insecure"] if config.tls_cert else []), *words])
        return line + (' -H "Authorization: Bearer $API_KEY"' if config.api_keys else "")


def _example_request(session: Session) -> str | None:
    from symserve.serving.datatypes import DATATYPES

    shapes = session.example_shapes
    if shapes is None or sum(map(math.prod, shapes.values())) > _MAX_EXAMPLE_ELEMENTS:
        return None
    for fill in (1, 0):
        with suppress(InputError):
            session.execute(feed := session.made_up_inputs(shapes, fill), list(session.outputs))
            inputs = [
                {
                    "name": name,
                    "datatype": DATATYPES[array.dtype],
                    "shape": array.shape,
                    "data": [
                        fill if array.dtype.kind == "f" else n for n in array.ravel().tolist()
                    ],
                }
                for name, array in feed.items()
            ]
            return json.dumps({"inputs": inputs}, separators=(",", ":"))
    return None
