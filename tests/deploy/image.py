"""The Dockerfile, carried out without a container engine.

Bubblewrap isolates each command. This machine's system and Python stand in for the base image, and
the tests' own packages for those that pip would download.
"""

import json
import os
import re
import shlex
import shutil
import sys
import sysconfig
from dataclasses import dataclass, field, replace
from pathlib import Path
from string import Template

import pytest

from tests.deploy.programs import program, run
from tests.support import ROOT

PACKAGES = sysconfig.get_path("purelib")
PYTHON = Path(sys.executable).resolve()
SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/sys", sys.base_prefix, PACKAGES)
OFFLINE_PIP = {
    "PIP_CONFIG_FILE": os.devnull,
    "PIP_NO_INDEX": "1",
    "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one backwards
    "PYTHONPATH": PACKAGES,
}
NOEXEC = """while [ "$1" != -- ]; do mount --bind -o noexec "$1" "$1" || exit; shift; done
shift; exec "$@"
"""


def sandbox(command, environment, user, readable=(), writable=(), noexec=(), options=()):
    """A command that runs as process 1, with no capability, and can write only to `writable`.

    `readable` and `writable` map paths inside to folders outside; `noexec` lists such folders.
    """
    uid, gid = user
    words = [program("unshare"), "--map-root-user", "--mount", "sh", "-c", NOEXEC, "sh", *noexec]
    words += ["--", program("bwrap"), "--unshare-user", "--uid", uid, "--gid", gid]
    words += ["--cap-drop", "ALL", "--unshare-pid", "--as-pid-1", "--die-with-parent", *options]
    words += ["--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev", "--clearenv"]
    mounts = [(str(path), "--ro-bind-try", path) for path in SYSTEM]
    mounts += [(inside, "--ro-bind", folder) for inside, folder in dict(readable).items()]
    mounts += [(inside, "--bind", folder) for inside, folder in dict(writable).items()]
    for inside, flag, folder in sorted(mounts, key=lambda mount: mount[0]):
        words += [flag, folder, inside]
    for name, value in environment.items():
        words += ["--setenv", name, value]
    return [*words, "--symlink", PYTHON, "/base/python", "--remount-ro", "/", "--", *command]


@dataclass
class Image:
    #: Folders outside, by their paths inside.
    files: dict = field(default_factory=dict)
    env: dict = field(default_factory=lambda: {"PATH": "/base:/usr/bin:/bin", "HOME": "/root"})
    user: tuple = (0, 0)
    entrypoint: tuple = ()
    cmd: tuple = ()


def copy_context(folder):
    """What .dockerignore lets through."""
    rules = re.findall(r"^[^#\n].*", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert (rules[0], rules[-1]) == ("*", "**/__pycache__")
    folder.mkdir()
    for name in (rule.removeprefix("!") for rule in rules[1:-1]):
        if (ROOT / name).is_dir():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignore)
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def build(folder):
    """Every stage by name, in order. CUDA's libraries are not here, so that RUN is left out."""
    if (refusal := run(*sandbox(["true"], Image().env, (1, 1)), check=False)).returncode:
        pytest.skip(f"needs user namespaces: {refusal.stderr}")
    context, stages = copy_context(folder / "context"), {}
    (folder / "tmp").mkdir()
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    for verb, rest in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
        match verb, shlex.split(rest):
            case "FROM", [base, "AS", name]:
                image = stages[name] = replace(stages.get(base, Image()))
            case "COPY", [origin, source, target]:
                stage = stages[origin.removeprefix("--from=")]
                image.files = image.files | {target: stage.files[source]}
            case "COPY", [source, target]:
                shutil.copytree(context / source, folder / target[1:], symlinks=True)
                top = "/".join(target.split("/")[:3])
                image.files = image.files | {top: folder / top[1:]}
            case "RUN", _ if "[cuda]" not in rest:
                writable = image.files | {"/tmp": folder / "tmp"}
                run(*sandbox(["sh", "-c", rest], image.env | OFFLINE_PIP, image.user, (), writable))
            case "ENV", pairs:
                values = (Template(pair).substitute(image.env).split("=", 1) for pair in pairs)
                image.env = image.env | dict(values)
            case "USER", [user]:
                image.user = tuple(map(int, user.split(":")))
            case "ENTRYPOINT" | "CMD", _:
                setattr(image, verb.lower(), tuple(json.loads(rest)))
            case _:
                assert verb in ("RUN", "LABEL", "EXPOSE"), f"{verb} {rest} is not understood"
    # After the image's own packages, so that Symserve itself is the one that was just installed.
    (installed,) = folder.glob("opt/symserve/lib/*/site-packages")
    (installed / "dependencies.pth").write_text(PACKAGES)
    return stages
