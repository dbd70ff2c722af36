"""Where work that is costly to repeat is kept between runs."""

import os
from pathlib import Path

import platformdirs


def cache_folder(kind: str) -> Path:
    """It may not exist yet, or be writable; whoever uses it must also work without it."""
    return Path(
        os.environ.get("SYMSERVE_CACHE_DIR") or platformdirs.user_cache_dir("symserve"), kind
    )
