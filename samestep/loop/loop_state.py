"""What the loop's services remember of each backend.

It is kept beside the backend, so that no pickle holds it and no subclass must make it.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from samestep._errors import SetupError
from samestep.loop.interface import Runner
from samestep.state.store import StateStore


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
class LoopState:
    """What the loop remembers of one backend.

    Attributes:
        in_step: whether a step function is running.
        iterations: those of the loop whose body is open.
        seeded: whether it has an RNG state to save.
        portable: the "seed", "step" and "rank" of portable dropout, while that is on.
        models: those that it has prepared.
        has_had_a_step: it has marked a function, or begun a loop.
    """

    in_step: bool = False
    iterations: Any = None
    has_had_a_step: bool = False
    seeded: bool = False
    portable: Carried | None = None
    models: list[weakref.ref[nn.Module]] = field(default_factory=list)


class _ThreadModels(threading.local):
    def __init__(self) -> None:
        self.models: defaultdict[type, list[weakref.ref[nn.Module]]] = defaultdict(list)


_thread = _ThreadModels()
_states = WeakIdKeyDictionary()  # a third-party backend may have no hash


def loop_state(backend: Runner) -> LoopState:
    """`backend`'s state, which is made on first use."""
    state: LoopState = _states.get(backend) or _states.setdefault(backend, LoopState())
    return state


def add_model(backend: Runner, model: nn.Module) -> None:
    """Remember a model that `backend` has prepared."""
    for refs in (loop_state(backend).models, _thread.models[type(backend)]):
        refs[:] = map(weakref.ref, [*_alive(refs), model])


def models_of(backend: Runner) -> list[nn.Module]:
    """Its prepared models, and those of this thread's other backends of the same class.

    `get_backend` may make a new backend for each caller.
    """
    return _alive([*loop_state(backend).models, *_thread.models[type(backend)]])


def preparer_of(model: nn.Module) -> Any:
    """The backend that prepared `model`, or a model that it is part of, or None."""
    for backend, state in reversed(list(_states.items())):
        if any(module is model for root in _alive(state.models) for module in root.modules()):
            return backend
    return None


def _alive(refs: list[weakref.ref[nn.Module]]) -> list[nn.Module]:
    return list({id(model): model for ref in refs if (model := ref()) is not None}.values())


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
