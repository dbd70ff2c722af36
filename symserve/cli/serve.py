"""symserve serve"""

from pathlib import Path
from typing import Any

import click

from symserve.cli.source import PATH, Recipe, conversion_options


@click.command()
@click.argument("paths", metavar="[PATH]...", type=PATH, nargs=-1)
@click.option("--config", "file", type=PATH, help="A YAML file, which these options override.")
@click.option("--host", help="0.0.0.0 opens the server to the network.  [default: 127.0.0.1]")
@click.option(
    "--port", type=click.IntRange(0, 65535), help="0 takes any free one.  [default: 8080]"
)
@click.option("--device", help="auto, cpu, cuda or cuda:N.  [default: auto]")
@click.option(
    "--threads", type=click.IntRange(1, 1024), help="For one run.  [default: the usable CPUs]"
)
@click.option("--no-accelerate", is_flag=True, help="Use onnxruntime's own kernels alone.")
@click.option("--no-watch", is_flag=True, help="Do not reload models whose files change.")
@click.option("--monitor-interval", type=int, metavar="N", help="Sample every Nth batch.")
@click.option("--monitor-pattern", metavar="REGEX", help="The layers to monitor.")
@click.option("--no-monitor", is_flag=True, help="Take no statistics of tensors.")
@click.option("--log-format", type=click.Choice(["text", "json"]), help="[default: text]")
@conversion_options
def serve(file: Path | None, recipe: Recipe, **options: Any) -> None:
    """Serve ONNX files, MXNet checkpoints, and folders of them."""
    from symserve.cli.announcer import Announcer
    from symserve.cli.config_reader import read_config
    from symserve.cli.conversions import Conversions
    from symserve.cli.logs import start_logging
    from symserve.cli.preflight import check_devices, with_model_settings
    from symserve.ops.plugins import load_plugins
    from symserve.runtime.memory import use_one_heap
    from symserve.runtime.repository import Repository
    from symserve.serving.server import Server, bind, url_of

    use_one_heap()
    options["plugins"] = click.get_current_context().meta.get("plugins")
    config = read_config(file, _as_config(options))
    if not config.paths:
        raise click.UsageError("give a PATH, or set `paths` in a --config file or SYMSERVE_PATHS")
    start_logging(config)
    config = with_model_settings(config, recipe)
    load_plugins(config.plugins)
    check_devices(config)
    repository = Repository(config, Conversions(config))
    with bind(config.host, config.port) as listener:
        server = Server(config, repository, listener)
        repository.listeners.append(Announcer(repository, url_of(listener, bool(config.tls_cert))))
        server.run()


def _as_config(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were given, shaped like the configuration file."""
    tree: dict[str, Any] = {}
    for name, value in options.items():
        if value is None or value is False or value == ():
            continue
        if name.startswith("no_"):
            name, value = name.removeprefix("no_").replace("monitor", "monitor_enabled"), False
        if name.startswith("monitor_"):
            tree.setdefault("monitor", {})[name.removeprefix("monitor_")] = value
        else:
            tree[name] = value
    return tree
