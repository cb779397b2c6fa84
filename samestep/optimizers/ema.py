"""An exponential moving average of a model's weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samestep._errors import SetupError, UsageError
from samestep.backends.base import Backend, local_backend
from samestep.checkpoint.format.saved_objects import SavedObject
from samestep.checkpoint.objects.base import Loading, differences, require_class
from samestep.checkpoint.objects.generic import OwnState, adapts
from samestep.checkpoint.objects.modules import reshard
from samestep.distributed import replicas
from samestep.engine.config import chosen_backend
from samestep.engine.precision import outside_inference_mode
from samestep.loop import bodies, loop_state
from samestep.state import changes, pieces
from samestep.state.slots import Slot
from samestep.utils.param_names import plain_names

_AVERAGE = Slot("average", initial="weight")


class EMA:
    """A moving average of a model's parameters, which starts from their present values.

    The averages are float32 beside weights in half precision. Buffers are not averaged.

    Args:
        model: one that `backend.prepare` has moved already.
        decay: the share of the average that each update keeps.
        backend: by default the one that prepared `model`, if any did.
    """

    def __init__(
        self, model: nn.Module, decay: float = 0.999, backend: Backend | str | None = None
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"An EMA needs the model itself, not a {type(model).__name__}.")
        self._model, self._decay, self._applied = model, _checked_decay(decay), False
        weights = self._weights()
        if not weights:
            raise UsageError("The model has no floating-point parameters to average.")
        first = next(iter(weights.values()))
        given = loop_state.preparer_of(model) if backend is None else chosen_backend(backend)
        self.backend: Backend = given or local_backend(first.device)
        if first.device.type != self.backend.device.type:
            raise SetupError(f"The model is on {first.device}. Call backend.prepare(model) first.")
        with outside_inference_mode(first), self.backend.initializing(), torch.no_grad():
            self._averages = {k: self.backend.allocate(_AVERAGE, w) for k, w in weights.items()}
        if self.backend.world_size > 1 and loop_state.preparer_of(model) is None:
            with self.backend.graph():  # an optimizer will give the weights rank 0's values too
                replicas.copy_from_rank0(self.backend, list(self._averages.values()), "EMA")
        carried = {f"ema.{name}": average for name, average in self._averages.items()}
        self._carried = loop_state.Carried(self.backend, carried)
        changes.add_averages(self._pairs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        changes.add_averages(self._pairs)

    @torch.no_grad()
    def update(self) -> None:
        """Move each average towards its weight. Call it in the step, after `optimizer.step()`."""
        backend = self.backend
        if self._applied:
            raise UsageError("ema.update() would average the averages. Call it outside applied().")
        if loop_state.is_replaying(backend) and not bodies.is_in_a_step(backend):
            raise SetupError(
                f"{backend.name} only replays the step, so call ema.update() in the function "
                "marked @backend.step."
            )
        pairs = self._pairs()
        changes.begin(self)
        if backend.capabilities.eager and all(w.dtype == average.dtype for w, average in pairs):
            weights, averages = zip(*pairs, strict=True)
            torch._foreach_lerp_(averages, weights, 1 - self._decay)
        else:
            with backend.graph():  # a wafer has no lerp
                for weight, average in pairs:
                    average.add_((weight.to(average.dtype) - average) * (1 - self._decay))
        changes.end(self)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """The model has the averages for its weights in this block, and then its own again."""
        backend, pairs, outer = self.backend, self._pairs(), self._applied
        if not loop_state.loop_state(backend).in_step:
            loop_state.require_between_runs(backend, "ema.applied")
        if not backend.capabilities.numbers:  # it only lowers, so there are no values to swap
            pairs = []
        with backend.initializing(), torch.no_grad():
            own = {id(weight): weight.detach().clone() for weight, _ in pairs}
        block = object()
        self._applied, changes.set_aside[block] = True, own
        try:
            self._assign(pairs)
            yield
        finally:
            self._applied = outer
            reshard(self._model)  # or FSDP2's next forward would use the gathered averages
            self._assign([(weight, own[id(weight)]) for weight, _ in pairs])
            del changes.set_aside[block]

    def state_dict(self) -> dict[str, Any]:
        """The "decay", and the "averages" by their parameters' names."""
        return {"decay": self._decay, "averages": dict(self._averages)}

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raise a `ValueError` if `load_state_dict` would."""
        _checked_decay(state["decay"])
        saved = state["averages"]
        if reason := differences(self._averages, saved, "EMA"):
            raise ValueError(reason)
        for name, average in self._averages.items():
            shape = tuple(average.shape)
            if not isinstance(saved[name], Tensor) or saved[name].shape != shape:
                raise ValueError(f"The average of {name} does not have shape {shape}.")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Fill the averages in place, and take the saved decay."""
        self.check_state_dict(state)
        loop_state.require_between_runs(self.backend, "ema.load_state_dict")
        self._decay = state["decay"]
        self._assign([(live, state["averages"][name]) for name, live in self._averages.items()])

    def _assign(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        with self.backend.initializing():
            for target, value in pairs:
                pieces.fill(self.backend, target, value)

    def _weights(self) -> dict[str, Tensor]:
        reshard(self._model)
        named = {name: p for name, p in self._model.named_parameters() if p.is_floating_point()}
        if any(map(nn.parameter.is_lazy, named.values())):
            raise UsageError("Some parameters have no shapes yet. Call the model once first.")
        return dict(zip(plain_names(list(named)), named.values(), strict=True))

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each weight and its average. Weights go by name, since a move may replace them."""
        weights = self._weights()
        for name in weights | self._averages:
            if _shape_and_device(weights.get(name)) != _shape_and_device(self._averages.get(name)):
                raise SetupError(
                    f"{name} has been added, removed, resized or moved since the EMA was built. "
                    "Build it after backend.prepare(model), and after any such change."
                )
        return [(weights[name], average) for name, average in self._averages.items()]


def _shape_and_device(tensor: Tensor | None) -> object:
    return None if tensor is None else (tensor.shape, tensor.device)


def _checked_decay(decay: Any) -> float:
    if not isinstance(decay, int | float) or not 0 <= decay <= 1:
        raise UsageError(f"decay must be a number from 0 to 1, not {decay!r}.")
    return float(decay)


@adapts(EMA)
class _EMAState(OwnState):
    def __init__(self, name: str, target: EMA) -> None:
        super().__init__(name, target)
        self.backend = target.backend

    def check_state(self, state: Any) -> None:
        self.target.check_state_dict(state)
        for name, average in self.target.state_dict()["averages"].items():
            pieces.reserve(state["averages"][name], average)

    def weights(self) -> Iterable[Tensor]:
        return list(self.target.state_dict()["averages"].values())

    def check(self, part: SavedObject, backend: Backend) -> Loading:
        require_class(part.class_name, type(self.target).__mro__)
        state = part.state
        if self.unmatched is not None:
            live, saved = self.target.state_dict()["averages"], state["averages"]
            self.match_names(live, saved, "EMA")
            for name in filter(saved.__contains__, list(live)):
                if saved[name].shape == live[name].shape:
                    live[name] = saved[name]
                else:
                    self.mismatch(f"The average of {name} has another shape.", name)
            state = state | {"averages": live}
        self.check_state(state)
        return Loading(lambda: self.target.load_state_dict(state))  # it copies, so no `owned()`
