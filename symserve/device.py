"""Where a model runs."""

import re
from typing import Literal, NamedTuple, Self

from symserve.errors import ModelError


class Device(NamedTuple):
    """A processor, like MXNet's context. `auto` is a GPU if one is usable, and else the CPU."""

    kind: Literal["auto", "cpu", "cuda"] = "cpu"
    id: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `auto`, `cpu`, `cuda` or `cuda:1`. `gpu` is MXNet's word for `cuda`."""
        name = text.strip().lower()
        if name in ("auto", "cpu"):
            return cls("auto" if name == "auto" else "cpu")
        if gpu := re.fullmatch(r"(?:cuda|gpu)(?::([0-9]{1,4}))?", name):
            return cls("cuda", int(gpu[1] or 0))
        raise ModelError(f"unknown device {text!r}; expected auto, cpu, cuda or cuda:N")

    def __str__(self) -> str:
        return f"cuda:{self.id}" if self.kind == "cuda" else self.kind
