"""What the loop's services remember of each backend.

It is kept beside the backend, so that no pickle holds it and no subclass must make it.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from samestep._errors import SetupError
from samestep.state.store import StateStore

Runner = Any  # a `Backend`


class Carried:
    """Tensors that steps update, shown to the backend as an optimizer's so that it carries them.

    A wafer carries nothing else, apart from the model. It does so for as long as this lives.
    """

    def __init__(self, backend: Runner, tensors: Mapping[str, Tensor]) -> None:
        self.state: dict[Tensor, Any] = {}
        self.state_store = StateStore("updates")
        self.state_store.shared.update(tensors)
        if not backend.capabilities.retrace:
            with backend.initializing():
                self.param_groups = [{"params": [backend.zeros([1])]}]
            backend.adopt(self)

    def __getitem__(self, name: str) -> Tensor:
        return self.state_store.shared[name]


@dataclass
class Record:
    """One backend's.

    Attributes:
        in_step: whether a step function is running.
        seeded: whether it has a random state to save.
        portable: the "seed", "step" and "rank" of portable dropout, while that is on.
    """

    in_step: bool = False
    seeded: bool = False
    portable: Carried | None = None
    _models: list[weakref.ref[nn.Module]] = field(default_factory=list)

    @property
    def models(self) -> list[nn.Module]:
        """Those that it has prepared."""
        return [model for ref in self._models if (model := ref()) is not None]

    def add_model(self, model: nn.Module) -> None:
        self._models = [weakref.ref(it) for it in (*self.models, model)]


_records = WeakIdKeyDictionary()  # an outside backend may have no hash


def record_of(backend: Runner) -> Record:
    """`backend`'s record, which begins empty."""
    record: Record = _records.get(backend) or _records.setdefault(backend, Record())
    return record


def preparer_of(model: nn.Module) -> Runner | None:
    """The backend that prepared `model`, or a model that it is part of."""
    for backend, record in reversed(list(_records.items())):
        if any(part is model for whole in record.models for part in whole.modules()):
            return backend
    return None


def is_replaying(backend: Runner) -> bool:
    """Whether a trace is being replayed, which nothing that the host does can reach."""
    return not backend.capabilities.retrace and backend.trace_id() is not None


def require_between_runs(backend: Runner, call: str) -> None:
    """Refuse `call` while a trace is being replayed."""
    if is_replaying(backend):
        raise SetupError(
            f"{call} was called inside a loop over backend.batches(), where {backend.name} only "
            "replays one step. Call it between two runs of batches(). To end a run early, leave "
            "its loop and call batches.close()."
        )
