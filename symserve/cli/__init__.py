"""The command line. A command imports what it needs when it runs, so that `--help` is instant."""

import gc
import logging
import sys
from importlib.resources import files

import click

import symserve
from symserve.cli.baseline import baseline
from symserve.cli.convert import convert
from symserve.cli.features import features
from symserve.cli.inspect import inspect
from symserve.cli.run import run
from symserve.cli.serve import serve
from symserve.cli.terminal import printable
from symserve.cli.verify import verify
from symserve.errors import SymserveError


@click.command()
def recorder() -> None:
    """Print a script that records MXNet's outputs, for `verify`."""
    click.echo(files(__name__).joinpath("record_outputs.py").read_text("utf-8"), nl=False)


@click.group(
    commands=[baseline, convert, features, inspect, recorder, run, serve, verify],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(symserve.__version__, prog_name="symserve")
def commands() -> None:
    """Convert MXNet models to ONNX without MXNet, and serve ONNX models over HTTP."""


def main() -> None:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    gc.set_threshold(20_000)  # imports and graphs are many small objects that all stay alive
    try:
        commands(prog_name="symserve")
    except SymserveError as error:
        sys.exit(f"error: {printable(error)}")
    except OSError as error:
        sys.exit(f"error: {printable(error.filename or 'the system refused')}: {error.strerror}")
