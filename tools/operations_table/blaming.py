"""Turns verdicts on whole probes into rows: the fewest features that tell a fault from a pass."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from samestep.quirks.forms import Form
from tools.operations_table.replaying import Replay

Features = frozenset[str]
Row = tuple[str, str, Features]  # an operator, a verdict and what earns it
_WORST_FIRST = ("wrong", "failing", "dynamic", "slow")


def rows_from(replays: Sequence[Replay]) -> Iterator[Row]:
    """The rows of one vendor."""
    passed: dict[str, set[Form]] = defaultdict(set)
    for form in (form for replay in replays if replay.verdict == "ok" for form in replay.forms):
        passed[form.operator].add(form)
    failed = [replay for replay in replays if replay.verdict != "ok" and not replay.is_explained]
    alone: dict[str, list[tuple[Form, str]]] = defaultdict(list)
    for replay in failed:
        if len(calls := _calls(replay)) == 1:
            alone[calls[0].operator].append((calls[0], replay.verdict))
    rows = [row for name in sorted(alone) for row in _rows_of(alone[name], passed.get(name, set()))]
    options = {name: frozenset().union(*(f.options for f, _ in alone[name])) for name in alone}
    fragile = {name for name, _, cause in rows if not cause & options[name]}
    for replay in sorted(failed, key=lambda replay: len(replay.forms)):
        calls = _calls(replay)
        if not any(
            c.operator == name and cause <= c.features for c in calls for name, _, cause in rows
        ):
            rows += _rows_among_others(calls, replay.verdict, passed)
    yield from rows
    for name, forms in sorted(passed.items()):
        tried = (form.options | form.details if name in fragile else form.options for form in forms)
        yield name, "fragile" if name in fragile else "ok", frozenset().union(*tried)


def _calls(replay: Replay) -> list[Form]:
    """Without the clone that a probe makes of what it writes to."""
    calls = [form for form in replay.forms if form.operator != "clone"] or list(replay.forms)
    return sorted(calls, key=lambda form: (form.operator, sorted(form.features)))


def _rows_of(faults: list[tuple[Form, str]], passed: set[Form]) -> Iterator[Row]:
    """From the failed probes that call one operator and no other."""
    operator = faults[0][0].operator
    if not passed:
        verdicts = Counter(verdict for _, verdict in faults)
        yield operator, max(verdicts, key=lambda verdict: (verdicts[verdict], verdict)), frozenset()
        return
    options = frozenset().union(*(form.options for form, _ in faults))
    details = frozenset().union(*(form.details for form, _ in faults))
    left = [(set(_causes(form, verdict, passed)), verdict) for form, verdict in faults]
    while left:
        counts = Counter(cause for causes, _ in left for cause in causes)
        # Of those that explain the most, an option is likelier than a name, and that than a detail.
        cause = min(
            counts, key=lambda c: (-counts[c], len(c - options), len(c & details), sorted(c))
        )
        found = {verdict for causes, verdict in left if cause in causes}
        yield operator, min(found, key=_WORST_FIRST.index), cause
        left = [(causes, verdict) for causes, verdict in left if cause not in causes]


def _causes(form: Form, verdict: str, passed: set[Form]) -> Iterator[Features]:
    """The smallest sets of its features that no passing call has."""
    if verdict == "wrong" and form.options:  # that can hang on values, so a pass clears nothing
        yield form.options
        return
    cleared = [other.features for other in passed]
    for size in range(1, 4):
        sets = map(frozenset, itertools.combinations(form.features, size))
        if causes := [cause for cause in sets if not any(cause <= seen for seen in cleared)]:
            yield from causes
            return
    yield form.features


def _rows_among_others(calls: list[Form], verdict: str, passed: dict[str, set[Form]]) -> list[Row]:
    """From a failed probe of several calls, most of which are innocent."""
    if unknown := {call.operator for call in calls} - passed.keys():
        return [(operator, verdict, frozenset()) for operator in sorted(unknown)]

    def new_options(call: Form) -> Features:
        return call.options.difference(*(form.options for form in passed[call.operator]))

    def suspicion(call: Form) -> tuple[bool, bool, int]:
        seen = passed[call.operator]
        return bool(new_options(call)), call not in seen, -len(seen)

    if not calls:
        return []
    call = max(calls, key=suspicion)
    name = call.features - call.options - call.details
    return [
        (call.operator, verdict, new_options(call) | name if new_options(call) else call.features)
    ]
