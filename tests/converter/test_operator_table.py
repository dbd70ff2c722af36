"""docs/operators.md ends with a table that is made from the registry.

Run this file as `python -m tests.converter.test_operator_table` to write it.
"""

import sys
from itertools import groupby

from symserve.converter.registry import LOWERINGS
from tests.support import ROOT

PAGE = ROOT / "docs/operators.md"
MARKER = "<!-- Generated from the registry by tests/converter/test_operator_table.py. -->\n"


def page():
    def family(entry):
        return entry.function.__module__

    def code(names):
        return " ".join(f"`{name}`" for name in names if name != "node")

    lines = []
    entries = sorted({id(entry): entry for entry in LOWERINGS.values()}.values(), key=family)
    for module, members in groupby(entries, family):
        summary = sys.modules[module].__doc__.splitlines()[0]
        lines += [
            "",
            f"### {module.rpartition('.')[2].replace('_', ' ').capitalize()}",
            "",
            summary,
            "",
        ]
        lines += ["| Names | Attributes |", "| --- | --- |"]
        rows = {}
        for entry in members:
            rows.setdefault(code(entry.attributes), []).extend(entry.names)
        lines += [f"| {code(names)} | {attributes} |" for attributes, names in rows.items()]
    return PAGE.read_text("utf-8").partition(MARKER)[0] + MARKER + "\n".join(lines) + "\n"


def test_the_table_is_current():
    assert PAGE.read_text("utf-8") == page()


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
