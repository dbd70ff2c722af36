"""symserve serve"""

from pathlib import Path

import click

from symserve.cli.source import PATH, Recipe, conversion_options, converted, onnx_file
from symserve.cli.terminal import printable, progress, show_ends
from symserve.device import Device


@click.command()
@click.argument("paths", metavar="PATH...", type=PATH, nargs=-1, required=True)
@click.option("--host", default="127.0.0.1", help="0.0.0.0 opens the server to the network.")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, help="0 takes any free one.")
@click.option("--device", default="auto", help="auto, cpu, cuda or cuda:N.")
@click.option(
    "--threads", type=click.IntRange(1, 1024), help="For one run.  [default: the usable CPUs]"
)
@conversion_options
def serve(
    paths: tuple[Path, ...], host: str, port: int, device: str, threads: int | None, recipe: Recipe
) -> None:
    """Serve ONNX files and MXNet checkpoints over the Open Inference Protocol."""
    from symserve.runtime.batching import Batcher
    from symserve.runtime.discovery import model_name
    from symserve.runtime.rows import examine
    from symserve.runtime.session import Session
    from symserve.serving.server import Server, bind, url_of

    if recipe and len(paths) > 1:
        raise click.UsageError("the options for converting apply to a single checkpoint")
    target = Device.parse(device)
    with bind(host, port) as listener:
        with progress("loading") as step:

            def load(path: Path) -> Session:
                step(str(path))
                return Session(onnx_file(path, recipe) or converted(path, recipe), target, threads)

            sessions = {model_name(path): load(path) for path in paths}
            models = {name: Batcher(s, examine(s)) for name, s in sessions.items()}
        click.get_current_context().close()  # removes the converted files, now that they are loaded
        server = Server(models, listener)
        click.echo(f"Serving on {url_of(listener)}")
        for name, batcher in models.items():
            session, obstacle = batcher.session, batcher.behaviour.batching_obstacle
            batching = f"one request a run, as {obstacle}" if obstacle else "batched"
            click.echo(
                printable(f"{name}: {session.device}, threads {session.threads}, {batching}")
            )
            show_ends(session)
        server.run()
