"""Each peer gets an environment of its own, made on first use."""

import subprocess
import sys
from pathlib import Path


def peer_python(name, *requirements, base=sys.executable):
    folder = Path(__file__).parent / ".peers" / name
    python = folder / "bin/python"
    if not python.exists():
        subprocess.run([base, "-m", "venv", folder], check=True)
    subprocess.run([python, "-m", "pip", "install", "-qq", *requirements], check=True)
    return python
