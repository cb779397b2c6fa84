"""Runs `samestep conform` on one configuration, and holds docs/evidence.md to the result.

A configuration's "column" has its verdict on each check and optimizer. The page gives only the
commonest verdict and the exceptions, and joins equal columns. UPDATE_DOCS=1 rewrites the page.
`python -m tests.conformance.support_matrix first-run.json` adds the column of a first run.
"""

import json
import os
import re
import sys
from collections import Counter
from pathlib import Path

from samestep.compat_tests.runner.reports import markdown_table, worded
from samestep.compat_tests.runner.results import BACKEND_ROW
from tests.support import ROOT, samestep_json

PAGE = ROOT / "docs" / "evidence.md"
TABLE = re.compile(r"(?<=<!-- support matrix -->\n).*?(?=\n<!-- end -->)", re.DOTALL)
FACTS = ["evidence", "lacks"]
COVERED = "It covers these backend checks and optimizers: "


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
    covered, _, _, _, *rows = TABLE.search(PAGE.read_text())[0].splitlines()
    names, columns = covered.removeprefix(COVERED).removesuffix(".").split(", "), {}
    for row in rows:
        titles, *facts, result = (cell.strip() for cell in row.split("|")[1:-1])
        commonest, *exceptions = result.split("; ")
        column = dict(zip(FACTS, facts, strict=True)) | dict.fromkeys(names, commonest)
        for verdict, subjects in (exception.split(": ") for exception in exceptions):
            column |= dict.fromkeys(subjects.split(", "), verdict)
        for title in titles.split("; "):
            columns[title] = {name: cell for name, cell in column.items() if cell != "-"}
    return columns


def write_columns(columns):
    names = sorted({name for column in columns.values() for name in column} - set(FACTS))
    titles = {}
    for title, column in columns.items():
        verdicts = {name: column.get(name, "-") for name in names}
        commonest, *others = (verdict for verdict, _ in Counter(verdicts.values()).most_common())
        exceptions = [
            f"{verdict}: {', '.join(name for name in names if verdicts[name] == verdict)}"
            for verdict in others
        ]
        cells = (*(column.get(fact, "-") for fact in FACTS), "; ".join([commonest, *exceptions]))
        titles.setdefault(cells, []).append(title)
    rows = [["; ".join(equal), *cells] for cells, equal in titles.items()]
    table = markdown_table([["Backend", "Evidence", "Lacks", "Result"], *rows])
    PAGE.write_text(TABLE.sub(f"{COVERED}{', '.join(names)}.\n\n{table}", PAGE.read_text()))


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
