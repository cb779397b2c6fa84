"""`samestep conform --operations`: prints what a backend does with each of torch's operators."""

from __future__ import annotations

from rich.padding import Padding
from rich.text import Text

from samestep.cli.output import EVIDENCE, Output, label_table
from samestep.compat_tests.operations.census import Census

_COLOURS = {"dynamic": "cyan", "slow": "yellow", "failing": "red", "wrong": "bold red"}


def show(census: Census, output: Output) -> None:
    """Each operator that is not right, the worst last, and then the tally."""
    versions = ", ".join(f"{name} {version}" for name, version in census.versions.items())
    evidence = f"{census.evidence}: {EVIDENCE.get(census.evidence, 'as declared')}"
    output.show(
        label_table({"backend": census.backend, "evidence": evidence, "versions": versions})
    )
    output.show()
    for verdict, colour in _COLOURS.items():
        for result in (result for result in census.results if result.verdict == verdict):
            output.show(Text.assemble((verdict, colour), f" {result.operator}{result.sample}"))
            output.show(Padding(Text(result.reason), (0, 0, 1, 2), expand=False))
    tally = ", ".join(f"{count} {verdict}" for verdict, count in census.tally().items())
    output.show(Text(tally, "green" if census.passed else "bold red"))
