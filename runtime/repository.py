"""The models that a server holds, kept in step with their files."""

import asyncio
import logging
import math
import weakref
from collections import Counter
from collections.abc import Callable
from time import monotonic
from typing import Literal, NamedTuple, Protocol

from symserve.config import Config, ModelSettings
from symserve.errors import ModelError, NotFoundError, SymserveError, UnavailableError
from symserve.runtime.discovery import Finder, Versions
from symserve.runtime.files import Reading, stamps_of
from symserve.runtime.memory import Reaper, trim
from symserve.runtime.model import Converter, Model, load_model
from symserve.runtime.slots import Entry

__all__ = ["Listener", "Model", "Repository", "Status"]

log = logging.getLogger("symserve")

#: After a failure of the system, such as a full disk, which no change to the files would mend.
RETRY_SECONDS = 30
#: Of the time. A huge folder is scanned less often.
_MAX_SCANNING_SHARE = 0.05


class Listener(Protocol):
    """Called on the event loop. In a swap, the new model comes before the old one goes."""

    def added(self, model: Model) -> None: ...

    def removed(self, model: Model) -> None: ...


class Status(NamedTuple):
    name: str
    version: str
    state: Literal["READY", "LOADING", "UNAVAILABLE"]
    #: Fit for clients. A READY version has one if its newer files did not load.
    reason: str


class Repository:
    """Use it from one event loop. Files are read, and models loaded, in threads."""

    def __init__(self, config: Config, converter: Converter | None = None) -> None:
        self.config, self._converter = config, converter
        #: The loaded models by name, then by version, lowest first.
        self.models: dict[str, dict[str, Model]] = {}
        #: By name, how many loads ended in "success" and in "failure".
        self.loads: dict[str, Counter[str]] = {}
        self.listeners: list[Listener] = []
        #: Set once each model that was there at the start has been tried.
        self.started = asyncio.Event()
        self._finder = Finder(config)
        self._entries: dict[str, Entry] = {}
        self._take(self._finder.scan())
        self._finder.check_readable()
        self._awaited = set(self._entries)
        self._lock, self._reaper = asyncio.Lock(), Reaper()

    def find(self, name: str, version: str | None = None) -> Model:
        """By default the highest version that is loaded."""
        name = self._known(name)
        loaded, slots = self.models.get(name, {}), self._entries[name].slots
        if model := loaded.get(next(reversed(loaded), "") if version is None else version):
            return model
        if version is not None and version not in slots:
            raise NotFoundError(f"{name!r} has only version {', '.join(loaded or slots)}")
        status = self._status(name, version or next(reversed(slots)))
        raise UnavailableError(f"{name!r} is not ready: {status.reason}")

    def index(self) -> list[Status]:
        return [self._status(name, v) for name, entry in self._entries.items() for v in entry.slots]

    def failed(self, name: str) -> bool:
        """Whether any of its files that should be served did not load."""
        entry = self._entries.get(name) or Entry()
        wanted = (slot for v, slot in entry.slots.items() if not self._is_superseded(name, v))
        return not entry.held and any(slot.reason for slot in wanted)

    @property
    def ready(self) -> bool:
        return self.unready_reason is None

    @property
    def unready_reason(self) -> str | None:
        """Only the models that were there at the start count: a later one cannot stop traffic."""
        reasons = []
        for name in sorted(self._awaited):
            status = self._status(name, next(reversed(self._entries[name].slots)))
            reasons.append(f"{name!r}: {status.reason}")
        if reasons:
            return "; ".join(reasons)
        # Whoever has unloaded every model must still be able to reach the server to load one.
        return None if self.models or self.config.model_control else "no model is loaded"

    async def run(self) -> None:
        """Load every model, and then follow the files until cancelled."""
        try:
            await self._look()
            await self._follow(at_once=True)
            self.started.set()
            while self.config.watch:
                thrifty = self._finder.scan_seconds / _MAX_SCANNING_SHARE
                await asyncio.sleep(max(self.config.watch_seconds, thrifty))
                await self._look()
                await self._follow()
            await asyncio.Future()
        except asyncio.CancelledError:
            if self._converter:
                self._converter.stop()
            raise

    async def load(self, name: str) -> None:
        """Load or reload from the files as they are. On a `ModelError`, the old one serves on."""
        # Shielded, as a client that hangs up must not leave a load half done.
        await asyncio.shield(self._load_on_request(name))

    async def unload(self, name: str) -> None:
        """Requests that have been accepted are still answered."""
        async with self._lock:
            name = self._known(name)
            self._entries[name].held = True
            for version in list(self.models.get(name, ())):
                self._retire(name, version)
            self._forget(name)

    async def _load_on_request(self, name: str) -> None:
        await self._look()
        async with self._lock:
            entry = self._entries[name := self._known(name)]
            entry.start_over()
            await self._update(name, at_once=True)
            self._known(name)  # its files may have gone
            if reasons := [slot.reason for slot in entry.slots.values() if slot.reason]:
                raise ModelError(f"{name!r} did not load: {reasons[-1]}")

    def _known(self, name: str) -> str:
        known = name if name in self._entries else self._finder.aliases.get(name)
        if known is None or known not in self._entries:
            names = ", ".join(map(repr, self._entries)) or "none"
            raise NotFoundError(f"there is no model {name!r:.80}; the models are {names:.2000}")
        return known

    def _status(self, name: str, version: str) -> Status:
        entry = self._entries[name]
        slot, loaded = entry.slots[version], self.models.get(name, {})
        if version in loaded:
            return Status(name, version, "READY", slot.reason)
        if entry.held:
            return Status(name, version, "UNAVAILABLE", "unloaded")
        if slot.reason and not slot.loading:
            return Status(name, version, "UNAVAILABLE", slot.reason)
        if self._is_superseded(name, version):
            return Status(name, version, "UNAVAILABLE", "a higher version is served")
        if slot.loading or self.config.watch or not self.started.is_set():
            return Status(name, version, "LOADING", "loading")
        return Status(name, version, "UNAVAILABLE", "not loaded")

    def _is_superseded(self, name: str, version: str) -> bool:
        slots = self._entries[name].slots
        staying = (v for v in self.models.get(name, ()) if not slots[v].is_gone)
        latest_only = self._settings(name).versions == "latest"
        return latest_only and any(int(other) > int(version) for other in staying)

    def _settings(self, name: str) -> ModelSettings:
        aliases = (own for own, served in self._finder.aliases.items() if served == name)
        return self.config.settings_for(name, *aliases)

    async def _look(self) -> None:
        async with self._lock:
            unreadable = self._finder.unreadable
            self._take(await asyncio.to_thread(self._finder.scan))
            for path, cause in self._finder.unreadable.items() - unreadable.items():
                log.error("%s: %s; what was loaded from it is still served", path, cause)
            slots = [slot for entry in self._entries.values() for slot in entry.slots.values()]
            stamps = await asyncio.to_thread(lambda: [stamps_of(slot.files) for slot in slots])
            for slot, now in zip(slots, stamps, strict=True):
                slot.see(now)

    def _take(self, found: dict[str, Versions]) -> None:
        names = sorted(found.keys() | self._entries.keys())
        self._entries = {name: self._entries.get(name) or Entry() for name in names}
        for name, entry in self._entries.items():
            entry.see(found.get(name, {}))

    async def _follow(self, *, at_once: bool = False) -> None:
        for name in list(self._entries):
            async with self._lock:
                if name in self._entries:
                    await self._update(name, at_once=at_once)

    async def _update(self, name: str, *, at_once: bool) -> None:
        """Load what is wanted, highest first, and only then unload what is not."""
        entry = self._entries[name]
        for version, slot in reversed(entry.slots.items()):
            settled = at_once or slot.still_seconds >= self.config.watch_seconds / 2
            wanted = not entry.held and not self._is_superseded(name, version)
            if wanted and settled and slot.is_due:
                reading = Reading(slot.source, {} if at_once else slot.stamps)
                await self._load(name, version, reading)
        loaded = set(self.models.get(name, ()))
        staying = {version for version, slot in entry.slots.items() if not slot.is_gone}
        for version, slot in list(entry.slots.items()):
            if version in loaded and staying and not staying & loaded:
                continue  # its files have gone, but those that replace them do not load
            if version in loaded and (slot.is_gone or self._is_superseded(name, version)):
                self._retire(name, version)
            if slot.is_gone:
                del entry.slots[version]
        if not entry.slots:
            del self._entries[name]
            self._forget(name)

    async def _load(self, name: str, version: str, reading: Reading) -> None:
        slot, settings = self._entries[name].slots[version], self._settings(name)
        counts = self.loads.setdefault(name, Counter())
        slot.loading, slot.retry_at = True, math.inf
        try:
            model = await asyncio.to_thread(
                load_model, name, version, reading, settings, self.config.limits, self._converter
            )
            if serving := self.models.get(name):
                model.check_can_replace(serving.get(version) or self.find(name))
        except Exception as error:
            slot.reason = self._report(name, version, reading, error)
            counts["failure"] += 1
            if isinstance(error, OSError | MemoryError):
                slot.retry_at = monotonic() + RETRY_SECONDS
        else:
            weakref.finalize(model.session, reading.discard)
            slot.reason = ""
            counts["success"] += 1
            self._install(model)
        finally:
            slot.tried, slot.stamps, slot.loading = reading, reading.stamps, False
        if slot.reason:
            await asyncio.to_thread(reading.discard)
        await asyncio.to_thread(trim)

    def _report(self, name: str, version: str, reading: Reading, error: Exception) -> str:
        expected = isinstance(error, SymserveError | OSError)
        serving = "; the one that is loaded serves on" if name in self.models else ""
        trace = None if expected else error
        log.error("%r version %s did not load: %s%s", name, version, error, serving, exc_info=trace)
        return reading.without_paths(str(error))[:2000] if expected else "see the server's log"

    def _install(self, model: Model) -> None:
        loaded = self.models.get(model.name, {})
        old, versions = loaded.get(model.version), loaded | {model.version: model}
        self.models[model.name] = {v: versions[v] for v in sorted(versions, key=int)}
        self._awaited.discard(model.name)
        self._tell(lambda listener: listener.added(model))
        if old:
            self._release(old)

    def _retire(self, name: str, version: str) -> None:
        model = self.models[name].pop(version)
        if not self.models[name]:
            del self.models[name]
        self._entries[name].slots[version].tried = None
        self._release(model)

    def _release(self, model: Model) -> None:
        self._tell(lambda listener: listener.removed(model))
        model.close()
        self._reaper.watch(model.session)

    def _tell(self, news: Callable[[Listener], None]) -> None:
        for listener in self.listeners:
            try:
                news(listener)
            except Exception:
                log.exception("a change of models was not taken up everywhere")

    def _forget(self, name: str) -> None:
        self.loads.pop(name, None)
        self._awaited.discard(name)
