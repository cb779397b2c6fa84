"""Runs an original that cannot be captured as itself, on the port's own groups and state."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from samestep._errors import CheckpointError
from samestep.backends.base import Backend
from samestep.distributed import replicas
from samestep.distributed.fingerprints import checksum, differing, uncounted
from samestep.engine.rules.decision import StepDecision
from samestep.porting.attributes import AttributeDecoder, AttributeEncoder
from samestep.porting.capture.instances import method_of
from samestep.porting.state_dicts import ATTRIBUTES, TENSORS
from samestep.porting.tracing import objects
from samestep.quirks.findings import Finding
from samestep.state import pieces
from samestep.state.slots import is_dtensor
from samestep.utils.trees import map_tensors

_TORCHS = ("defaults", "state", "param_groups")


class Uncaptured:
    """Calls the original's methods, and saves and loads what they keep.

    Args:
        finding: why its step is not captured.
        given: the objects that are the user's to save.
        changed: the attributes that steps have changed already.
    """

    def __init__(
        self, original: Any, finding: Finding, given: Iterable[Any], changed: Iterable[str] = ()
    ) -> None:
        self.original, self.finding, self._changed = original, finding, set(changed)
        self._given = [value for value in given if not isinstance(value, torch.optim.Optimizer)]
        self._shared: dict[str, Any] = {}
        self._first: dict[str, str] = {}
        with contextlib.suppress(CheckpointError):  # which can wait for a save
            self._first = {name: text for name, text, _ in self._attributes(self._encoder())}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {ATTRIBUTES: vars(self.original).copy()}  # torch pickles none of them

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self.original).update(vars(self).pop(ATTRIBUTES))

    def share(self, port: dict[str, Any]) -> None:
        """Have one list of groups, one state and one set of defaults, whoever replaces them."""
        for name in _TORCHS:
            if port[name] is not self._shared.get(name, port[name]):
                setattr(self.original, name, port[name])
            port[name] = self._shared[name] = getattr(self.original, name, port[name])

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """The original's step, with the hooks that it has registered on itself."""
        original, args = self.original, (self.original, *args)
        for before in getattr(original, "_optimizer_step_pre_hooks", {}).values():
            args, kwargs = before(original, args, kwargs) or (args, kwargs)
        result = method_of(original, "step")(*args[1:], **kwargs)
        for after in getattr(original, "_optimizer_step_post_hooks", {}).values():
            after(original, args, kwargs)
        return result

    def _keys(self) -> dict[Tensor, int]:
        params = (param for group in self.original.param_groups for param in group["params"])
        return {param: key for key, param in enumerate(params)}

    def _encoder(self) -> AttributeEncoder:
        original = self.original
        shared = [getattr(original, name, None) for name in _TORCHS]
        kept = {*map(id, (original, *shared, *original.param_groups, *self._given))}
        return AttributeEncoder(self._keys(), kept)

    def _attributes(self, encode: AttributeEncoder) -> Iterator[tuple[str, str, bool]]:
        """Each attribute's name, its encoded tree as JSON, and whether it has tensors."""
        for name, value in vars(self.original).items():
            if not name.startswith("_optimizer_"):  # torch's hooks
                count, text = len(encode.tensors), json.dumps(encode(value, name))
                yield name, text, len(encode.tensors) > count

    def state_dict(self) -> dict[str, Any]:
        """In torch's form, with every attribute that has tensors or is not as it began."""
        keys, encode = self._keys(), self._encoder()
        attributes = {
            name: text
            for name, text, has_tensors in self._attributes(encode)
            if name in self._changed or has_tensors or text != self._first.get(name)
        }
        state, others = {}, {}
        for holder, held in getattr(self.original, "state", {}).items():
            plain = {k: v for k, v in held.items() if _is_data(v)} if type(held) is dict else held
            if _is_data(plain):
                state[keys.get(holder, holder)] = plain
            if not _is_data(held):  # such as a deque, or a projector of the original's own class
                is_whole = plain is held
                others[holder] = held if is_whole else {k: held[k] for k in held if k not in plain}
        attributes |= {"state": json.dumps(encode(others, "state"))} if others else {}
        groups = [
            {name: value for name, value in group.items() if _is_data(value)}
            | {"params": [keys[param] for param in group["params"]]}
            for group in self.original.param_groups
        ]
        more = {ATTRIBUTES: attributes, TENSORS: encode.tensors} if attributes else {}
        return {"state": state, "param_groups": groups} | more

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Load what `state_dict` gave, in place and without torch's casts."""
        original, live = self.original, vars(self.original)
        pairs = list(zip(saved["param_groups"], original.param_groups, strict=True))
        params: dict[int, Tensor] = {}
        for theirs, ours in pairs:
            params.update(zip(theirs["params"], ours["params"], strict=True))
        package = type(original).__module__.partition(".")[0]
        decode = AttributeDecoder(params, saved.get(TENSORS, ()), package)
        attributes = {
            name: decode(json.loads(text), None if name == "state" else live.get(name))
            for name, text in saved.get(ATTRIBUTES, {}).items()
        }
        state = {params.get(k, k): _placed(v, params.get(k)) for k, v in saved["state"].items()}
        decode.commit()
        for holder, rest in attributes.pop("state", {}).items():
            state[holder] = state[holder] | rest if holder in state else rest
        live.update(attributes)
        self._changed.update(attributes)
        objects.refill(getattr(original, "state", {}), state)
        for theirs, ours in pairs:
            ours.update(map_tensors(pieces.copy_of, theirs) | {"params": ours["params"]})


def _placed(state: Any, param: Tensor | None) -> Any:
    """A copy of what is saved under one key, beside its parameter. Counts stay on the host."""
    if param is None or not isinstance(state, dict):
        return map_tensors(pieces.copy_of, state)
    counts = {name: value for name, value in state.items() if name == "step"}
    return pieces.copies_beside(state, param) | map_tensors(pieces.copy_of, counts)


def _is_data(value: Any) -> bool:
    """Whether a checkpoint can hold `value` as it is."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_data, value.values() if type(value) is dict else value))
    is_tensor = isinstance(value, Tensor) and not isinstance(value, torch.nn.Parameter)
    return is_tensor or isinstance(value, int | float | str | None)


@contextlib.contextmanager
def scaled_gradients(params: Iterable[Tensor], decision: StepDecision) -> Iterator[None]:
    """In this block, each `.grad` is unscaled and clipped."""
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
    """Give all ranks rank 0's weights where the step made them diverge, as noise does."""
    whole = [param for param in params() if not is_dtensor(param)]
    eager = backend.capabilities.eager
    sums = [checksum(param if eager else backend.to_host(param), True) for param in whole]
    if diverged := sums and differing(backend, sums, "weights after a step"):
        with uncounted(backend), backend.graph():
            replicas.copy_from_rank0(backend, [whole[n] for n in diverged], "diverged weights")


def replayable(closure: Callable[[], Any]) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Two forms of a closure. If the first has run, the second's first call replays its result."""
    losses: list[Any] = []

    def first() -> Any:
        losses.append(closure())
        return losses[-1]

    return first, lambda: losses.pop() if losses else closure()
