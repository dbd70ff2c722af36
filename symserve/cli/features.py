"""symserve features"""

import json

import click

from symserve.cli.terminal import printable, table


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of a table.")
def features(as_json: bool) -> None:
    """Show this machine's instruction sets, libraries and providers."""
    from symserve.features import probe
    from symserve.ops.gpu import cuda_obstacle
    from symserve.ops.loading import OUR_CPU

    if as_json:
        click.echo(json.dumps(probe(), indent=2))
        return
    table([(name, "yes" if present else "no") for name, present in probe().items()], indent="")
    for name, obstacle in (("CUDA", cuda_obstacle()), (OUR_CPU.name, OUR_CPU.obstacle())):
        if obstacle:
            click.echo(printable(f"{name} cannot be used: {obstacle}"))
