"""Runs `samestep conform` on one configuration, and holds docs/conformance.md to the result.

With UPDATE_DOCS=1 it rewrites that configuration's column instead.
`python -m tests.conformance.support_matrix first-run.json` adds the column of a first run.
"""

import json
import os
import re
import sys
from pathlib import Path

from samestep.compat_tests.runner.reports import markdown_table, worded
from samestep.compat_tests.runner.results import BACKEND_ROW
from tests.support import ROOT, samestep_json

PAGE = ROOT / "docs" / "conformance.md"
TABLE = re.compile(r"(?<=<!-- support matrix -->\n).*?(?=\n<!-- end -->)", re.DOTALL)
FACTS = ["evidence", "lacks"]


def assert_conforms(backend, ranks=1, sample=""):
    """With a `sample`, which is an expression for -k, only the rows that it reaches are held."""
    chosen = ["-k", sample] if sample and not os.environ.get("UPDATE_DOCS") else []
    flags = ["--backend", backend, "--ranks", ranks, *chosen]
    results = samestep_json("conform", *flags, timeout=1500)
    title = backend if ranks == 1 else f"{backend} ×{ranks}"
    column, columns = column_of(results), read_columns()
    if os.environ.get("UPDATE_DOCS"):
        write_columns(columns | {title: column})
    elif sample:
        column.pop("lacks", None)
        assert column.items() <= columns[title].items()
    else:
        assert columns[title] == column, f"Rerun this test with UPDATE_DOCS=1 to update {PAGE}."


def column_of(results):
    lacking = sorted({name for test in results["tests"] for name in test["lacking"]})
    column = {"evidence": results["evidence"], "lacks": ", ".join(lacking) or "-"}
    matrix = dict(results["matrix"])
    for check, verdict in matrix.pop(BACKEND_ROW).items():
        column[f"*{check}*"] = verdict.rstrip("*")
    for optimizer, cells in matrix.items():
        ran = {verdict.rstrip("*") for verdict in cells.values()} - {"skip"}
        column[optimizer] = "/".join(sorted(ran)) or "skip"
    return {row: worded(cell, results["evidence"]) for row, cell in column.items() if cell != "-"}


def read_columns():
    heading, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in TABLE.search(PAGE.read_text())[0].splitlines()
    )
    return {
        title: {row[0]: row[index] for row in rows if row[index] != "-"}
        for index, title in enumerate(heading[1:], start=1)
    }


def write_columns(columns):
    names = FACTS + sorted({name for column in columns.values() for name in column} - set(FACTS))
    rows = [[name, *(column.get(name, "-") for column in columns.values())] for name in names]
    PAGE.write_text(TABLE.sub(markdown_table([["", *columns], *rows]), PAGE.read_text()))


def add_first_run(report):
    suite = report["parts"].get("suite", {})
    if "conform" not in suite or report["options"]["quick"]:
        sys.exit("The report has no whole run of the suite. Make one without --quick or --only.")
    results = suite["conform"]
    title = f"{results['backend']} on {results['device']}, torch {results['versions'].get('torch')}"
    plain = re.sub(r"[^\w .,:+()-]", " ", title)  # it comes from someone else's machine
    write_columns(read_columns() | {plain: column_of(results)})


if __name__ == "__main__":
    add_first_run(json.loads(Path(sys.argv[1]).read_text()))
