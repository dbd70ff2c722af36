"""Give an unloaded model's memory back to the system."""

import asyncio
import ctypes
import gc
import sys
import weakref

_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.1, 30


def trim() -> None:
    """glibc keeps freed memory for the process unless it is asked for it."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


class Reaper:
    """A retired model is never freed by force: it goes once its last request has let go."""

    def __init__(self) -> None:
        self._retired: weakref.WeakSet[object] = weakref.WeakSet()
        self._task: asyncio.Task[None] | None = None

    def watch(self, retired: object) -> None:
        self._retired.add(retired)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._reap())

    async def _reap(self) -> None:
        wait = _FIRST_WAIT_SECONDS
        while True:
            await asyncio.sleep(wait)
            if self._retired:
                gc.collect()
            all_freed = not self._retired
            await asyncio.to_thread(trim)
            if all_freed and not self._retired:
                return
            wait = _FIRST_WAIT_SECONDS if all_freed else min(2 * wait, _LONGEST_WAIT_SECONDS)
