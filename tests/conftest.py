from hypothesis import settings

import symserve  # noqa: F401 (switches onnxruntime's telemetry off before any test imports it)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
