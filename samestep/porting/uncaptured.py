"""An original that steps as itself, on the port's own groups and state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from samestep.backends.base import Backend
from samestep.backends.findings import Finding
from samestep.distributed import replicas
from samestep.distributed.fingerprints import checksum, differing, uncounted
from samestep.engine.decision import StepDecision
from samestep.porting import objects
from samestep.porting.instances import method_of
from samestep.porting.state_dicts import ATTRIBUTES
from samestep.state import pieces
from samestep.state.slots import is_dtensor
from samestep.state.trees import map_tensors

_TORCHS = ("defaults", "state", "param_groups")


class Uncaptured:
    """Calls the original's methods, and saves and loads what they keep.

    Attributes:
        finding: why its step is not captured.
        changed: the attributes that its own methods have changed, which are saved with it.
    """

    def __init__(self, original: Any, finding: Finding, changed: Iterable[str] = ()) -> None:
        self.original, self.finding, self.changed = original, finding, set(changed)

    def __getstate__(self) -> dict[str, Any]:
        # torch pickles an optimizer without its attributes.
        attributes = {k: v for k, v in vars(self.original).items() if not k.endswith("_hooks")}
        return vars(self) | {ATTRIBUTES: attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self.original).update(vars(self).pop(ATTRIBUTES))

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        before = self._attributes()
        try:
            return method_of(self.original, name)(*args, **kwargs)
        finally:
            self.changed |= {key for key, _ in self._attributes().items() - before.items()}

    def _attributes(self) -> dict[str, Any]:
        attributes = vars(self.original).items()
        return {name: objects.sketch(value) for name, value in attributes if name not in _TORCHS}

    def state_dict(self) -> dict[str, Any]:
        """The original's, with the attributes that it keeps its own numbers and tensors in."""
        saved: dict[str, Any] = {}
        for name, value in vars(self.original).items():
            leaves = list(_leaves(value))
            has_tensors = any(isinstance(leaf, Tensor) for leaf in leaves)
            if name not in _TORCHS and (name in self.changed or has_tensors):
                saved |= {name: value} if all(map(_is_data, leaves)) else {}
        return dict(self.original.state_dict()) | ({ATTRIBUTES: saved} if saved else {})

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Load it as the original does, but in place and without torch's casts."""
        original, groups = self.original, list(self.original.param_groups)
        saved = {key: value for key, value in saved.items() if key != "samestep"}
        attributes = map_tensors(pieces.copy_of, saved.pop(ATTRIBUTES, {}))
        keys = [key for group in saved.get("param_groups", ()) for key in group["params"]]
        params = dict(zip(keys, (p for group in groups for p in group["params"]), strict=False))
        exact = {
            key: {name: _placed(name, value, params[key]) for name, value in state.items()}
            for key, state in saved.get("state", {}).items()
            if key in params and isinstance(state, dict)
        }
        rest = {key: value for key, value in saved.get("state", {}).items() if key not in exact}
        if exact or rest:
            saved["state"] = rest
        saved = map_tensors(pieces.copy_of, saved)
        if exact:
            saved["state"] |= {key: dict(state) for key, state in exact.items()}
        held = original.param_groups
        original.load_state_dict(saved)
        if original.param_groups is not held and "param_groups" in vars(original):
            for group, loaded in zip(groups, original.param_groups, strict=True):
                group.update(loaded)
            original.param_groups = held
        if type(original).load_state_dict is torch.optim.Optimizer.load_state_dict:
            for key, state in exact.items():
                live = original.state[params[key]]
                live.update({k: v for k, v in state.items() if k != "step" or k not in live})
        for name, value in attributes.items():
            self._set(name, value, next(iter(params.values())).device)

    def _set(self, name: str, value: Any, device: torch.device) -> None:
        live = vars(self.original).get(name)
        self.changed.add(name)
        if isinstance(live, Tensor) and getattr(value, "shape", None) == live.shape:
            live.detach().copy_(value)
        elif type(live) in (list, dict) and type(value) is type(live):  # others may refer to it
            objects.refill(live, objects.contents(map_tensors(lambda t: t.to(device), value)) or {})
        else:
            setattr(self.original, name, map_tensors(lambda tensor: tensor.to(device), value))


def _placed(name: str, value: Any, param: Tensor) -> Any:
    return (
        map_tensors(pieces.copy_of, value) if name == "step" else pieces.copies_beside(value, param)
    )


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple, dict):
        for item in value.items() if type(value) is dict else value:
            yield from _leaves(item)
    else:
        yield value


def _is_data(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return not (isinstance(leaf, torch.nn.Parameter) or leaf.requires_grad)
    return isinstance(leaf, int | float | str | None)


@contextlib.contextmanager
def scaled_gradients(params: Iterable[Tensor], decision: StepDecision) -> Iterator[None]:
    """While it lasts, `.grad` is unscaled and clipped."""
    swapped = []
    for param in params if decision.grad_scale is not None else ():
        if (grad := param.grad) is not None:
            param.grad = decision.to(grad.device).scaled(grad).to(grad.dtype)
            swapped.append((param, grad, param.grad))
    try:
        yield
    finally:
        for param, grad, scaled in swapped:
            if param.grad is scaled:
                param.grad = grad


def mean_loss(backend: Backend, loss: Any) -> Any:
    """The ranks' mean of what a closure gave, so that all take the same decisions on it."""
    if backend.world_size == 1 or not isinstance(loss, Tensor | float):
        return loss
    value = loss.detach() if isinstance(loss, Tensor) else backend.tensor(loss)
    with backend.graph():  # which must have run before the original reads the result
        mean = backend.all_reduce(value.float(), "mean", name="closure's loss")
    return mean.to(value.dtype) if isinstance(loss, Tensor) else mean.item()


def follow_first_rank(backend: Backend, params: Callable[[], list[Tensor]]) -> None:
    """Give all ranks rank 0's weights where the step parted them, as by drawing noise."""
    whole = [param for param in params() if not is_dtensor(param)]
    eager = backend.capabilities.eager
    sums = [checksum(param if eager else backend.to_host(param), True) for param in whole]
    if parted := sums and differing(backend, sums, "weights after a step"):
        with uncounted(backend), backend.graph():
            replicas.copy_from_first(backend, [whole[place] for place in parted], "parted weights")


def once_more(closure: Callable[[], Any]) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Two forms of a closure. The second's first call gives what the first gave, if it ran."""
    losses: list[Any] = []

    def first() -> Any:
        losses.append(closure())
        return losses[-1]

    return first, lambda: losses.pop() if losses else closure()
