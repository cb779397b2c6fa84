"""The manual shows every patch. `UPDATE_DOCS=1` writes its table again."""

import os
import pkgutil

from samestep.scripts.table import PATCHES
from tests.support import ROOT

PAGE, HEADING = ROOT / "docs" / "running.md", "| What | When | Effect |\n| --- | --- | --- |\n"


def test_the_manual_shows_the_table():
    rows = "".join(f"| {p.subject} | {p.when.words} | {p.effect} |\n" for p in PATCHES)
    if os.environ.get("UPDATE_DOCS"):
        PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + HEADING + rows)
    assert PAGE.read_text().partition(HEADING)[2] == rows


def test_every_path_leads_to_a_function():
    """`install` passes over one that does not, since packages differ between versions."""
    paths = {path for patch in PATCHES for path in patch.handlers}
    assert [path for path in sorted(paths) if not callable(pkgutil.resolve_name(path))] == []
