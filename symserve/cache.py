"""Where work that is costly to repeat is kept between runs."""

import os
from pathlib import Path

import platformdirs


def cache_folder(kind: str) -> Path:
    """It may not exist yet, or be writable; whoever uses it must also work without it."""
    try:
        root = os.environ.get("SYMSERVE_CACHE_DIR") or platformdirs.user_cache_dir("symserve")
    except RuntimeError:  # a container's user may have no home, and so has no cache
        root = os.devnull
    return Path(root, kind)
