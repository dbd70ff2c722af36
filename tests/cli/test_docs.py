"""The manual's examples work as written, from a checkout."""

import re
import shlex
import subprocess
import sys

import pytest

from tests.support import ROOT, symserve_command

PAGES = "".join(path.read_text("utf-8") for path in sorted(ROOT.glob("docs/*.md")))


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES, re.DOTALL | re.MULTILINE)


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


@pytest.mark.parametrize("line", re.findall(r"^symserve (.*)", "".join(blocks("sh")), re.MULTILINE))
def test_commands(line, checkout):
    result = symserve_command(*shlex.split(line), cwd=checkout)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: code[:30])
def test_python(code, checkout):
    subprocess.run([sys.executable, "-c", code], cwd=checkout, check=True)
