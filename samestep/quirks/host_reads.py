"""What the host can read while a wafer runs. Cerebras and strict both refuse by these."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from samestep.quirks.findings import CEREBRAS, Finding
from samestep.utils.callers import Site
from samestep.utils.trees import tensors_in

_LEFT_EARLY = "If the loop was left early, call its batches' `close()` first."


def carried_by(models: Iterable[nn.Module], optimizers: Iterable[Any]) -> Iterator[Tensor]:
    """The weights, buffers and state that stay on a wafer from step to step."""
    for model in models:
        yield from (*model.parameters(), *model.buffers())
    for optimizer in optimizers:
        params = [group["params"] for group in optimizer.param_groups]
        yield from tensors_in([params, optimizer.state, optimizer.state_store.shared])


def of_batch(site: Site) -> Finding:
    reason = (
        "This reads a later batch of the loop. A cluster's workers feed the wafer directly, "
        "and the loop itself only repeats the first batch."
    )
    fix = "Return what you need of the batch, such as its labels, from the step, and read that."
    return Finding("host-read", *site, reason, fix, (CEREBRAS,))


def of_state(site: Site) -> Finding:
    reason = (
        "This reads a weight, a buffer or an optimizer's state inside a loop over `batches`, "
        "but a wafer hands those over only for a checkpoint."
    )
    fix = (
        "Return a `clone()` or a summary of it from the step, save it with `samestep.save`, "
        f"or read it after the loop. {_LEFT_EARLY}"
    )
    return Finding("host-read", *site, reason, fix, (CEREBRAS,))


def too_late(site: Site) -> Finding:
    reason = (
        "The step does not return this tensor, and it was not read with the loop's first batch, "
        "which fixes what a wafer sends to the host."
    )
    fix = "Return it from the step, alone or in a tuple, a list or a dict."
    return Finding("host-read", *site, reason, fix, (CEREBRAS,))


def too_soon(site: Site) -> Finding:
    reason = "`to_host` asks for a value at once, but a wafer runs the step after the loop's body."
    fix = f"Pass the step's result to `backend.on_host`. {_LEFT_EARLY}"
    return Finding("host-read", *site, reason, fix, (CEREBRAS,))
