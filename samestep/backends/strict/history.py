"""Compares each step with the one before. A wafer replays one trace, and XLA compiles each."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest

from samestep.backends.strict.trace import Operation, StepTrace
from samestep.quirks.findings import CEREBRAS, XLA, Finding
from samestep.quirks.host_tensors import frozen_input

_SETTLING_STEPS = 2  # XLA compiles these whatever the code does
PATIENCE = 3  # new graphs in a row, after which a change is more than a new phase
_SWAPS = ("late-state", "replaced-state")

KEEP_ON_DEVICE = (
    "Keep counters as tensors in the optimizer's state, derive learning rates from them with "
    "tensor arithmetic, and draw random numbers on the device."
)


class History:
    """The calls of one step function."""

    def __init__(self) -> None:
        self._last: StepTrace | None = None
        self._graphs: set[int] = set()
        self._steps = self._new_in_a_row = 0

    def add(self, trace: StepTrace) -> list[Finding]:
        """What is wrong with `trace` coming after those before it."""
        last, self._last = self._last, trace
        self._steps += 1
        is_new = trace.xla_graph not in self._graphs and self._steps > _SETTLING_STEPS
        self._new_in_a_row = self._new_in_a_row + 1 if is_new else 0
        self._graphs.add(trace.xla_graph)
        if last is None:
            return []
        findings = [_recompilation(last, trace)] if self._new_in_a_row >= PATIENCE else []
        comparable = last.run is trace.run and last.inputs == trace.inputs and not last.settling
        if trace.replayed and comparable:
            findings += _frozen(last, trace)
        return findings


def _recompilation(last: StepTrace, trace: StepTrace) -> Finding:
    pairs = zip_longest(last.xla_forms, trace.xla_forms)
    index = next(index for index, (old, new) in enumerate(pairs) if old != new)
    operation = (trace if index < len(trace.operations) else last).operations[index]
    reason = f"`{operation.name}` has another shape or constant in each step, so XLA compiles each."
    fix = "Pass tensors in place of Python numbers that change, and keep shapes fixed."
    return Finding("recompile", *operation.site, reason, fix, (XLA,))


def _frozen(last: StepTrace, trace: StepTrace) -> Iterator[Finding]:
    swaps_known = any(found.kind in _SWAPS for found in last.findings + trace.findings)
    for old, new in zip_longest(last.operations, trace.operations):
        if old is None or new is None or (old.name, old.site) != (new.name, new.site):
            # From here on the two cannot be lined up.
            present = [op for op in (old, new) if op is not None]
            branch = _only_in_one(present, last, trace)
            if not any(op.after_read for op in present):
                yield _python_state(
                    branch,
                    "Python runs this line in some steps and not in others",
                    "Compute both cases, and choose with `torch.where` on a tensor counter.",
                )
            return
        if new.after_read:  # any later difference may be caused by that host read
            return
        if old.form != new.form:
            yield _python_state(new, f"An argument of `{new.name}` changes between steps")
            return
        if old.tables != new.tables:
            yield frozen_input(new.site)
        elif old.numbers != new.numbers:
            yield _python_state(new, "A value from the host changes between steps")
        elif old.kept != new.kept and not swaps_known:
            yield _python_state(
                new,
                "Python picks another tensor for this line in each step",
                "Pass it as an argument of the step, or update one tensor with `copy_`.",
            )


def _only_in_one(candidates: list[Operation], last: StepTrace, trace: StepTrace) -> Operation:
    common = {op.site for op in last.operations} & {op.site for op in trace.operations}
    return next((op for op in candidates if op.site not in common), candidates[-1])


def _python_state(operation: Operation, what: str, fix: str = KEEP_ON_DEVICE) -> Finding:
    reason = f"{what}, but a wafer would repeat the first step for ever."
    return Finding("python-state", *operation.site, reason, fix, (CEREBRAS,))
