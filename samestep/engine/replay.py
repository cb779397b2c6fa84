"""Refuses changes on the host that a step which is traced only once would never see."""

from __future__ import annotations

import torch

from samestep._errors import SetupError
from samestep.backends.base import Backend


def refuse_scheduler(optimizer: torch.optim.Optimizer, backend: Backend) -> None:
    """Raise a `SetupError` if a torch scheduler is attached where it would have no effect."""
    if not backend.capabilities.retrace and hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        raise _frozen(f"A torch scheduler sets {type(optimizer).__name__}'s rate on the host")


class TracedValues:
    """An optimizer's host-side hyperparameters, as the trace being replayed has them."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._trace: object = None
        self._values: object = None

    def require_unchanged(self, backend: Backend, values: object) -> None:
        """Raise a `SetupError` if `values` changed since the last step of the same trace."""
        trace = backend.trace_id()
        changed = trace is not None and trace is self._trace and values != self._values
        self._trace, self._values = trace, values
        if changed:
            raise _frozen(f"In {self._owner}, a hyperparameter changed on the host")


def _frozen(cause: str) -> SetupError:
    return SetupError(
        f"{cause}, but this backend traces a step only once and would never see that. Pass a "
        "function of the step as `lr=` (see samestep.schedules), use samestep.port_scheduler, or "
        "make the change between two calls of backend.batches()."
    )
