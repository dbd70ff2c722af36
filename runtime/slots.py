"""What is known of a model's files from one scan to the next, and so when to load them."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

from symserve.runtime.discovery import Versions
from symserve.runtime.files import Reading, Stamps
from symserve.runtime.sources import Source

#: Until then a missing file may be on its way back, as between `rm` and `cp`.
SCANS_BEFORE_GONE = 5


@dataclass
class Slot:
    """One version."""

    source: Source
    #: The last attempt to load it, and why that failed.
    tried: Reading | None = None
    reason: str = ""
    retry_at: float = math.inf
    loading: bool = False
    stamps: Stamps = field(default_factory=dict)
    missed_scans: int = 0
    #: For how long the scans have found the same stamps.
    still_seconds: float = 0
    _changed_at: float = 0

    @property
    def files(self) -> set[Path]:
        return {*self.source.files, *(self.tried.stamps if self.tried else ())}

    @property
    def is_gone(self) -> bool:
        return self.missed_scans >= SCANS_BEFORE_GONE

    @property
    def is_due(self) -> bool:
        """Whether a load might now end otherwise than the last one did."""
        if self.missed_scans:
            return False
        last = self.tried and (self.tried.source, self.tried.stamps)
        return last != (self.source, self.stamps) or monotonic() >= self.retry_at

    def see(self, stamps: Stamps) -> None:
        if stamps != self.stamps:
            self.stamps, self._changed_at = stamps, monotonic()
        self.still_seconds = monotonic() - self._changed_at


@dataclass
class Entry:
    """One name."""

    #: Lowest version first.
    slots: dict[str, Slot] = field(default_factory=dict)
    #: Unloaded on request, and left alone until it is loaded on request.
    held: bool = False

    def see(self, versions: Versions) -> None:
        for version, source in versions.items():
            self.slots.setdefault(version, Slot(source)).source = source
        for version, slot in self.slots.items():
            slot.missed_scans = 0 if version in versions else slot.missed_scans + 1
        self.slots = {version: self.slots[version] for version in sorted(self.slots, key=int)}

    def start_over(self) -> None:
        """Take the files as the last scan found them, whatever came of them before."""
        self.held = False
        for slot in self.slots.values():
            slot.tried, slot.reason = None, ""
            slot.missed_scans *= SCANS_BEFORE_GONE
