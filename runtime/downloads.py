"""Notice a download that set its file's length first, and has yet to fill it in.

Such a file can pass for a whole model, with zeros for some of its weights.
"""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

if sys.platform == "linux":
    import fcntl

#: A network file system may report a writer where there is none, so the wait has an end.
LONGEST_STALL_SECONDS = 600


def is_being_filled(path: Path) -> bool:
    """Whether it has a gap, and a program has it open to write. A whole file may have either."""
    if sys.platform == "linux" and path.is_file():
        with suppress(OSError), path.open("rb", buffering=0) as file:
            facts = os.fstat(file.fileno())
            is_recent = time.time() - facts.st_ctime < LONGEST_STALL_SECONDS
            if is_recent and file.seek(0, os.SEEK_HOLE) < facts.st_size:
                # A writer that came while we hold the lease would end this process with SIGIO.
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
                try:
                    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                except BlockingIOError:
                    return True
    return False
