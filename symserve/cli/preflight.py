"""Stop at start-up for the mistakes that no change to the model files could mend."""

import logging

import click
from msgspec.structs import replace

from symserve.cli.config_reader import closest
from symserve.cli.source import Recipe
from symserve.config import Config
from symserve.device import Device
from symserve.errors import ModelError, SymserveError
from symserve.runtime.discovery import Finder

log = logging.getLogger("symserve")


def with_model_settings(config: Config, recipe: Recipe) -> Config:
    """Match the settings to the models that are there, and add the options for converting."""
    finder = Finder(config)
    found = finder.scan()
    finder.check_readable()
    for source in (source for versions in found.values() for source in versions.values()):
        if source.fault and source.root not in config.paths:  # a file that was named by itself
            raise ModelError(source.fault)
    if not found:
        log.warning("there is no model in %s yet", ", ".join(map(str, config.paths)))
    names = {*found, *finder.aliases}
    for name in sorted(config.models.keys() - names):
        if meant := closest(name, names - config.models.keys(), cutoff=0.8):
            raise SymserveError(f"there is no model {name!r} to configure; did you mean {meant!r}?")
        log.warning("%r is configured, but there is no such model yet", name)
    if not recipe:
        return config
    if len(found) != 1:
        raise click.UsageError("the options for converting apply to a single checkpoint")
    (name,) = found
    given = {key: value for key, value in vars(recipe).items() if value}
    settings = replace(config.settings_for(name, *finder.aliases), **given)
    config = replace(config, models=config.models | {name: settings})
    for source in Finder(config).scan()[name].values():
        if source.is_onnx:
            raise SymserveError(
                f"{source.path} is ONNX already, so the options for converting do not apply"
            )
    return config


def check_devices(config: Config) -> None:
    devices = {Device.parse(settings.device) for settings in (config, *config.models.values())}
    for device in sorted(device for device in devices if device.kind == "cuda"):
        import onnx.parser

        from symserve.runtime.session import Session

        header = '<ir_version: 10, opset_import: ["" : 21]>'
        probe = onnx.parser.parse_model(header + "probe (float x) => (float y) { y = Neg(x) }")
        try:
            Session(probe, device, threads=1)
        except ModelError as error:
            raise ModelError(str(error).removeprefix("the model: ")) from None
