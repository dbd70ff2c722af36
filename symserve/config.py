"""What a server is told. docs/configuration.md explains each key."""

from pathlib import Path
from typing import Annotated, Any, Literal, NewType

from msgspec import Meta, Struct

from symserve.device import Device
from symserve.errors import ModelError
from symserve.limits import Limits
from symserve.monitor_settings import MonitorSettings
from symserve.preprocessing import Preprocessing

#: A path, where msgspec does not allow `Path` in a union.
FileName = NewType("FileName", str)


class Inherited(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """Set for the whole server, and for one model where it differs."""

    device: str = "auto"
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    accelerate: bool = True
    #: Which of a model's numbered folders are served.
    versions: Literal["latest", "all"] = "latest"
    monitor: MonitorSettings = MonitorSettings()

    def __post_init__(self) -> None:
        try:
            Device.parse(self.device)
        except ModelError as error:
            raise ValueError(str(error)) from None


class ModelSettings(Inherited, frozen=True, kw_only=True):
    params: Path | None = None
    shapes: dict[str, tuple[int | str | None, ...]] = {}
    dtypes: dict[str, str] = {}
    outputs: tuple[str, ...] = ()
    static: bool = False
    #: The class names, or a file with one on each line.
    labels: tuple[str, ...] | FileName | None = None
    preprocessing: Preprocessing | None = None

    def conversion_options(self) -> dict[str, Any]:
        """Those that are set, by their names in `symserve.convert`."""
        names = ("params", "shapes", "dtypes", "outputs", "static")
        return {name: value for name in names if (value := getattr(self, name))}


class Config(Inherited, frozen=True, kw_only=True):
    paths: tuple[Path, ...] = ()
    host: Annotated[str, Meta(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8080
    plugins: tuple[Path, ...] = ()
    watch: bool = True
    watch_seconds: Annotated[float, Meta(ge=0.01, le=86400)] = 1.0
    cache_bytes: Annotated[int, Meta(ge=0)] = 10 << 30
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    #: Every key that is accepted, those of `api_keys_file` included. None means an open server.
    api_keys: tuple[str, ...] = ()
    api_keys_file: Path | None = None
    model_control: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    limits: Limits = Limits()
    models: dict[str, ModelSettings] = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model_control and not self.api_keys:
            raise ValueError("model_control needs a key: set api_keys_file or SYMSERVE_API_KEYS")
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key needs tls_cert")

    def settings_for(self, *names: str) -> ModelSettings:
        """Those of the first of a model's names that has any, or else the server's own."""
        for name in names:
            if name in self.models:
                return self.models[name]
        return ModelSettings(**{key: getattr(self, key) for key in Inherited.__struct_fields__})
