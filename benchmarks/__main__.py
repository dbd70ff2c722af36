"""Print the published tables: `python -m benchmarks [SUITE]...`. It needs Linux and two idle cores.

`chart` draws docs/ratios.svg from the latest run of each suite.
"""

import argparse
import json
import subprocess
import sys
import traceback
from importlib import import_module
from pathlib import Path

from benchmarks.peers import CACHE, peer_python

#: Each has a `main`, which prints Markdown, and may return ratios to the best peer for the chart.
SUITES = "serving", "interfaces", "conversion", "models", "provider", "images", "monitor", "soak"
HERE = Path(__file__).parent
RATIOS, CHART = CACHE / "ratios.json", HERE.parent / "docs/ratios.svg"


def run(suite):
    print(f"\n## {suite.capitalize()}\n", flush=True)
    if ratios := import_module(f"benchmarks.{suite}").main():
        known = (json.loads(RATIOS.read_text()) if RATIOS.exists() else {}) | {suite: ratios}
        CACHE.mkdir(exist_ok=True)
        RATIOS.write_text(json.dumps({name: known[name] for name in SUITES if name in known}))


def draw():
    if not RATIOS.exists():
        raise SystemExit("there is nothing to draw until a suite such as serving has run")
    python = peer_python("chart", "matplotlib")
    subprocess.run([python, HERE / "chart.py", RATIOS, CHART], check=True)


steps = [*SUITES, "chart"]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suites", nargs="*", default=steps, help=", ".join(steps))
chosen, failed = parser.parse_args().suites, []
if unknown := set(chosen) - set(steps):
    parser.error(f"there is no suite {unknown.pop()!r}")
for step in chosen:
    try:
        draw() if step == "chart" else run(step)
    except SystemExit as refusal:
        print(refusal, file=sys.stderr)
        failed.append(step)
    except Exception:  # the other suites can still run
        traceback.print_exc()
        failed.append(step)
sys.exit(f"did not finish: {', '.join(failed)}" if failed else 0)
