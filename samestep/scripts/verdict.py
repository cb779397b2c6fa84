"""Puts each finding at the script's own line, and makes findings of errors with a known cause."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from samestep._errors import CollectiveError
from samestep.quirks.findings import Finding, PortabilityError, distinct
from samestep.scripts.cuda import NeedsCuda
from samestep.scripts.state import INSTALLED, ScriptRun, script_site
from samestep.utils import callers
from samestep.utils.callers import Site


class ScriptLines:
    """Remembers from which of the script's lines each line of a package was first reached."""

    def __init__(self) -> None:
        self._outer: dict[Site, Site] = {}
        callers.site_listeners.append(self._note)

    def _note(self, site: Site) -> None:
        if site not in self._outer and INSTALLED in site.file:
            self._outer[site] = script_site()

    def relocated(self, findings: Iterable[Finding]) -> list[Finding]:
        return distinct(map(self._relocated, findings))

    def _relocated(self, finding: Finding) -> Finding:
        inner = Site(finding.file, finding.line)
        if (outer := self._outer.get(inner, inner)) == inner:
            return finding
        where = f"In {inner.file.rpartition(INSTALLED)[2]}:{inner.line}: "
        return dataclasses.replace(
            finding, file=outer.file, line=outer.line, reason=where + finding.reason
        )


def explain(run: ScriptRun, error: BaseException) -> bool:
    """Add the findings behind an uncaught error. Returns whether they say it all."""
    site = script_site(error)
    if isinstance(error, PortabilityError):
        run.findings += error.findings
    elif isinstance(error, NeedsCuda):
        fix = 'Make tensors on the host and move them with `.to("cuda")`, or leave the call out.'
        run.add_finding("device", str(error), fix, site)
    else:
        if _is_from_splitting(run, error):
            reason = "This line ran with the whole batch, and fails with one rank's rows of it."
            fix = "Take the number of examples from the batch, as in `len(x)`, not from a setting."
            run.add_finding("ranks", reason, fix, site)
        return False
    return True


def _is_from_splitting(run: ScriptRun, error: BaseException) -> bool:
    """The rehearsal has come through all that precedes the first update."""
    is_new = isinstance(error, RuntimeError | ValueError) and not isinstance(error, CollectiveError)
    return is_new and run.shares is not None and run.shares.has_split and not run.updates
