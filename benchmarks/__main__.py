"""Run the benchmarks: `python -m benchmarks [SUITE]...`. They need Linux and two idle cores."""

import argparse
import os
from importlib import import_module

SUITES = ("serving", "conversion", "models")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suites", nargs="*", default=SUITES, help=", ".join(SUITES))
for suite in parser.parse_args().suites:
    if suite not in SUITES:
        parser.error(f"there is no suite {suite!r}")
    import_module(f"benchmarks.{suite}").main()
