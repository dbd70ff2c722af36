"""Each peer gets an environment of its own, made on first use."""

import subprocess
import venv
from pathlib import Path


def peer_python(name, *requirements):
    folder = Path(__file__).parent / ".peers" / name
    python = folder / "bin/python"
    if not python.exists():
        venv.create(folder, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "-qq", *requirements], check=True)
    return python
