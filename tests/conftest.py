import os
import tempfile

from hypothesis import settings

import symserve  # noqa: F401 (switches onnxruntime's telemetry off before any test imports it)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """One cache for the whole run, and never the user's. Parallel workers inherit it."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="symserve-cache-")
        config.add_cleanup(folder.cleanup)
        os.environ["SYMSERVE_CACHE_DIR"] = folder.name
