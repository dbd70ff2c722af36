"""Give an unloaded model's memory back to the system."""

import asyncio
import ctypes
import gc
import os
import sys
import weakref

_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.1, 30
_M_ARENA_MAX = -8


def use_one_heap() -> None:
    """Call it before any thread starts: `trim` cannot shrink the heaps that glibc gives threads."""
    if "MALLOC_ARENA_MAX" not in os.environ:
        _call_glibc("mallopt", _M_ARENA_MAX, 1)


def trim() -> None:
    """glibc keeps freed memory for the process unless it is asked for it."""
    _call_glibc("malloc_trim", 0)


def _call_glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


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
