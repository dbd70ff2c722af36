"""What the server's monitor looks at, and how often."""

import re

import msgspec


class MonitorSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    enabled: bool = True
    #: Sample every Nth batch, whatever that costs. By default the budget decides.
    interval: int | None = None
    #: The share of time that sampling may take. Half is kept for replies that are not finite.
    budget: float = 0.02
    #: A regular expression for the whole name of a layer. Inputs and outputs are always watched.
    pattern: str | None = None
    #: The most tensors of one model that have metrics of their own.
    max_tensors: int = 64
    #: Layers are watched on a second copy of the weights, unless it would be larger than this.
    max_weight_bytes: int = 512 << 20

    def __post_init__(self) -> None:
        for name in ("interval", "max_tensors"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"the monitor's {name} must be at least 1, not {value}")
        if not 0 < self.budget <= 1:
            raise ValueError(f"the monitor's budget must be above 0, up to 1, not {self.budget}")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise ValueError(f"the monitor's pattern {self.pattern!r} is wrong: {error}") from None
