"""The server's log: one line a record, to be read or to be parsed."""

import logging

from symserve.cli.terminal import printable
from symserve.config import Config


class _Readable(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))  # a file's name cannot forge a line


def start_logging(config: Config) -> None:
    handler = logging.StreamHandler()
    if config.log_format == "json":
        from pythonjsonlogger.orjson import OrjsonFormatter

        names = {"levelname": "level", "name": "logger"}
        fields = ["levelname", "name", "message"]
        handler.setFormatter(OrjsonFormatter(fields, rename_fields=names, timestamp="time"))
    else:
        handler.setFormatter(_Readable("%(asctime)s %(levelname)s %(message)s", "%F %T"))
    level = logging.getLevelNamesMapping()[config.log_level.upper()]
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.getLogger("symserve").setLevel(level)
    logging.captureWarnings(True)
