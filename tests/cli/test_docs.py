"""The manual's examples work as written, from a checkout, and its links lead somewhere."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from contextlib import ExitStack

import pytest

from tests.photos import photo
from tests.support import DIGITS, ROOT, serving, symserve_command

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")])
#: These set up or test the project, or need a cluster; .ci/run and tests/deploy cover them.
ELSEWHERE = (".ci/run", "docker", "helm", "kubectl", "make", "source")
ADDRESS = "http://127.0.0.1:8080"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)


def commands(page):
    recipe = re.search(r"symserve serve [^$]*", (ROOT / "Makefile").read_text("utf-8"))[0]
    text = "".join(blocks(page, "sh")).replace("\\\n", "").replace("make serve", recipe)
    lines = (shlex.split(line, comments=True) for line in text.splitlines())
    return [words for words in lines if words and words[0] not in ELSEWHERE]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """With stand-ins for the files that the reader brings."""
    monkeypatch.chdir(tmp_path)
    for folder in ("configs", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    photo(40, 30).save("photo.jpg")
    (tmp_path / "shapes").write_text(json.dumps([{"name": "data", "shape": [32, 1, 8, 8]}]))
    with tarfile.open("model.tar.gz", "w:gz") as archive:
        archive.add(DIGITS / "digits-symbol.json", "image-classification-symbol.json")
        archive.add(DIGITS / "digits-0030.params", "image-classification-0030.params")
        archive.add("shapes", "model-shapes.json")


def curl(arguments, server):
    assert any(word.startswith(ADDRESS) for word in arguments)
    options = "--silent", "--noproxy", "*", "--write-out", r"\n%{http_code}"
    program = shutil.which("curl") or pytest.skip("needs curl")
    command = [program, *options, *(word.replace(ADDRESS, server.url) for word in arguments)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    assert printed.endswith("\n200"), printed


@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_commands(page):
    """In the page's order. A server runs, on a free port, until the next one starts."""
    with ExitStack() as running:
        for words in commands(page):
            match words:
                case ["symserve", "serve", *arguments]:
                    running.close()
                    server = running.enter_context(serving(*arguments))
                case ["curl", *arguments]:
                    curl(arguments, server)
                case ["symserve", *arguments, ">", _] | ["symserve", *arguments]:
                    result = symserve_command(*arguments)
                    assert (result.returncode, result.stderr) == (0, ""), words
                case _:
                    pytest.fail(f"nothing runs {shlex.join(words)}")


@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "import symserve" in "".join(blocks(page, "python"))],
    ids=lambda page: page.name,
)
def test_python(page):
    """One process a page, since imports take most of the time; each block has its own names."""
    script = "".join(f"exec({code!r}, {{'__name__': 'page'}})\n" for code in blocks(page, "python"))
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]*)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", prose(ROOT / "README.md"), re.M)
    assert {ROOT / name for name in listed} == set(ROOT.glob("docs/*.md"))
