"""A run's results as text for people, as Markdown, and as JUnit XML."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from xml.etree import ElementTree

from samestep.compat_tests.runner.results import BACKEND_ROW, CheckOutcome, Results

_LEGEND = {
    "lowers": "the step was traced and lowered as it must be, but nothing was computed",
    "self": "the optimizer has no reference, so it was compared with its own rule in CPU float64",
    "xfail": "it failed, as the backend declares that it does",
}
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def facts(results: Results) -> dict[str, str]:
    """What ran: the backend, its device, versions and evidence."""
    ranks = "1 rank" if results.ranks == 1 else f"{results.ranks} ranks"
    found = {
        "backend": f"{results.backend}, {ranks}{', fused' if results.fused else ''}",
        "device": results.device or "",
        "versions": ", ".join(f"{name} {version}" for name, version in results.versions.items()),
        "evidence": results.evidence,
    }
    return {name: value for name, value in found.items() if value}


def worded(verdict: str, evidence: str) -> str:
    """A verdict as people read it, which claims no more than the evidence shows."""
    return verdict.replace("pass", "lowers") if evidence == "lowered" else verdict


def _matrix(results: Results) -> dict[str, dict[str, str]]:
    return {
        row: {check: worded(verdict, results.evidence) for check, verdict in cells.items()}
        for row, cells in results.matrix().items()
    }


def tables(results: Results) -> list[list[list[str]]]:
    """The backend's own checks, then optimizer by check. Each table's first row is its heading."""
    matrix = _matrix(results)
    own = {results.backend: matrix.pop(BACKEND_ROW)} if BACKEND_ROW in matrix else {}
    found = []
    for corner, rows in [("backend", own), ("optimizer", matrix)]:
        if checks := sorted({check for cells in rows.values() for check in cells}):
            body = [[row, *(cells.get(c, "-") for c in checks)] for row, cells in rows.items()]
            found.append([[corner, *checks], *body])
    return found


def legend(results: Results) -> list[str]:
    """The meaning of each verdict in the tables that is neither pass nor fail."""
    cells = {cell for row in _matrix(results).values() for cell in row.values()}
    lines = [f"{word}: {text}" for word, text in _LEGEND.items() if {word, f"{word}*"} & cells]
    if lacking := sorted({name for test in results.tests for name in test.lacking}):
        lines.append(f"skip, or * for a part: the backend lacks {', '.join(lacking)}")
    reasons = {t.message for t in results.tests if t.status == "skip" and not t.lacking}
    return lines + [f"skip: {reason}" for reason in sorted(reasons)]


def problems(results: Results) -> list[tuple[str, CheckOutcome]]:
    """A heading and an example for the failures, expected or not, of each cell or single cause."""
    by_message: dict[tuple[str, str], list[CheckOutcome]] = defaultdict(list)
    for test in results.tests:
        if test.status in ("fail", "xfail"):
            by_message[test.status, test.message].append(test)
    by_cell: dict[tuple[object, ...], list[CheckOutcome]] = defaultdict(list)
    for tests in by_message.values():
        by_cell[tests[0].status, tests[0].optimizer, tests[0].check] += tests
    return [
        (first.name + (f" and {len(more)} more" if more else ""), first)
        for first, *more in by_cell.values()
    ]


def tally(results: Results) -> str:
    """How many tests ended in each way, as the report's last line."""
    words = {"pass": "passed", "fail": "failed", "skip": "skipped", "xfail": "failed as expected"}
    counts = [f"{count} {words[status]}" for status, count in results.counts().items() if count]
    return f"{', '.join(counts)} in {results.seconds:.0f} s"


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading."""
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown(results: Results) -> str:
    """A page for a pull request or a README."""
    parts = [
        f"## samestep conform: {tally(results)}",
        "\n".join(f"- {name}: {value}" for name, value in facts(results).items()),
        *map(markdown_table, tables(results)),
        *legend(results),
        *(
            f"**{t.status}** `{name}`\n\n````text\n{t.message}\n````"
            for name, t in problems(results)
        ),
    ]
    return "\n\n".join(parts) + "\n"


def junit(results: Results) -> str:
    """The XML that CI systems read. It has expected failures as skips, as pytest's does."""
    counts, root = results.counts(), ElementTree.Element("testsuites")

    def add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
        plain = {key: _NOT_XML.sub("?", str(value)) for key, value in attributes.items()}
        return ElementTree.SubElement(parent, tag, plain)

    suite = add(
        root,
        "testsuite",
        name=f"samestep conform {results.backend}",
        tests=len(results.tests),
        failures=counts["fail"],
        errors=0,
        skipped=counts["skip"] + counts["xfail"],
        time=results.seconds,
    )
    properties = add(suite, "properties")
    for name, value in facts(results).items():
        add(properties, "property", name=name, value=value)
    for test in results.tests:
        case = add(suite, "testcase", classname=test.check, name=test.name, time=test.seconds)
        if test.status != "pass":
            tag = "failure" if test.status == "fail" else "skipped"
            reason = add(case, tag, type=test.status, message=test.message)
            reason.text = _NOT_XML.sub("?", test.details)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode") + "\n"
