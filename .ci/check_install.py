"""Install Symserve outside the checkout, and see that it converts and serves.

python .ci/check_install.py                  from a wheel, built here by way of an sdist
python .ci/check_install.py git+file://$PWD  from anything else that pip takes
"""

import json
import shutil
import subprocess
import sys
import tempfile
import urllib.request
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PARTS = ("converter", "ops", "runtime", "serving")


def build_wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "-qq", "--outdir", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    sources = [
        path.relative_to(ROOT).as_posix() for part in PARTS for path in (ROOT / part).rglob("*.py")
    ]
    with zipfile.ZipFile(wheel) as archive:
        if missing := {f"symserve/{name}" for name in sources} - set(archive.namelist()):
            sys.exit(f"the wheel lacks {sorted(missing)}; see `packages` in pyproject.toml")
    return wheel


def try_out(command, folder):
    example = shutil.copytree(ROOT / "examples/digits", folder / "digits")
    subprocess.run([command, "convert", "digits"], cwd=folder, check=True)
    subprocess.run(
        [command, "verify", "digits.onnx", "--expected", example / "expected.npz"],
        cwd=folder,
        check=True,
    )
    with subprocess.Popen(
        [command, "serve", "digits.onnx", "--port", "0"],
        cwd=folder,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            url = server.stdout.readline().split()[-1] + "/v2/models/digits/infer"
            next(line for line in server.stdout if "curl" in line)  # printed once it is loaded
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            reply = json.load(opener.open(url, (example / "request.json").read_bytes(), timeout=30))
        finally:
            server.terminate()
    scores = reply["outputs"][0]["data"]
    if scores.index(max(scores)) != 7:
        sys.exit(f"the sample is a seven, but the scores are {scores}")


with tempfile.TemporaryDirectory() as scratch:
    place = Path(scratch)
    source = sys.argv[1] if len(sys.argv) > 1 else build_wheel(place)
    venv.create(place / "env", with_pip=True)
    subprocess.run([place / "env/bin/pip", "install", "-qq", source], check=True)
    try_out(place / "env/bin/symserve", place)
    print("The installed package converts and serves")
