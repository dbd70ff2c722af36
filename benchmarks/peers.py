"""Each peer gets an environment of its own, made on first use."""

import subprocess
import sys
from functools import cache
from pathlib import Path

#: Git ignores it.
CACHE = Path(__file__).resolve().parent / ".peers"


@cache
def peer_python(name, *requirements, base=sys.executable):
    python = CACHE / name / "bin/python"
    if not python.exists():
        # The pip that comes with Python 3.11 cannot resolve MLServer.
        subprocess.run(
            [base, "-m", "venv", "--upgrade-deps", CACHE / name], stdout=sys.stderr, check=True
        )
    subprocess.run([python, "-I", "-m", "pip", "install", "-qq", *requirements], check=True)
    return python
