"""Portable dropout: a function mode in which torch's dropouts take their masks from `masks`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import (
    _get_current_function_mode,
    _get_current_function_mode_stack,
    _pop_mode_temporarily,
)

from samestep.loop.dropout.masks import DropoutMasks
from samestep.loop.dropout.rows import LOST, RECURRENT, Rows, RowTracker, Trail
from samestep.loop.loop_state import Carried
from samestep.quirks.mends.detours import diverted
from samestep.quirks.mends.recomputation import DETOURS, Resumable
from samestep.state.slots import working_dtype
from samestep.utils.modes import inlined, staying_active
from samestep.utils.trees import tensors_in

_SELU_FLOOR = -1.7580993408473766  # what alpha dropout leaves in place of an element
_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


@contextlib.contextmanager
def portable_dropout(
    state: Carried, ranks: int, arguments: object, *, ends_early: bool = False
) -> Iterator[None]:
    """Run one step. If it draws no mask, as in evaluation, it is not counted.

    A step that `ends_early`, before the block does, is counted with its first mask.
    """
    importlib.import_module("torch._dynamo")  # which replaces manual_seed, and must not keep ours
    tracker = RowTracker(arguments)
    masks = DropoutMasks(state, ranks, tracker.size, lambda: ends_early and state["step"].add_(1))
    with diverted(_DETOURS), DropoutMode(tracker, masks), contextlib.closing(masks):
        yield
    if masks.were_drawn and not ends_early:
        state["step"].add_(1)


def dropout_set_aside() -> contextlib.AbstractContextManager[object]:
    """Leave the mode for a block that has no dropout, if it is the innermost one."""
    if isinstance(_get_current_function_mode(), DropoutMode):
        return _pop_mode_temporarily()
    return contextlib.nullcontext()


def _active_masks() -> list[DropoutMasks]:
    # Unlike a thread's own variables, the modes reach the threads of backward().
    modes = _get_current_function_mode_stack()
    return [mode.masks for mode in modes if isinstance(mode, DropoutMode)]


def _get_rng_state(original: Callable[[], Tensor]) -> Tensor:
    state = original()
    for masks in _active_masks():
        masks.saved_positions[state] = masks.position
    return state


def _rewind(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Rewind `position` with the RNG. A seed, or a state from before the step, resets it."""
    state = next(tensors_in((args, kwargs)), None)
    for masks in _active_masks():
        masks.position = 0 if state is None else masks.saved_positions.get(state, 0)
    return original(*args, **kwargs)


_HANDLERS = {"get_rng_state": _get_rng_state, "set_rng_state": _rewind, "manual_seed": _rewind}
_DETOURS: dict[str, Any] = DETOURS | {
    f"{module}:{name}": handler
    for module in ("torch", "torch.random")
    for name, handler in _HANDLERS.items()
}


class DropoutMode(Resumable):
    """Matches functions by name, since Cerebras replaces many of them with wrappers.

    Each rewrite has the signature of torch's function, and may return `NotImplemented`.
    """

    def __init__(self, tracker: RowTracker, masks: DropoutMasks) -> None:
        super().__init__()
        self._tracker, self.masks = tracker, masks

    @torch._disable_dynamo  # a compiled model must ask for each mask anew  # noqa: SLF001
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        is_backward = func in _BACKWARDS and self.masks.were_drawn  # it may compute them again
        if is_backward:
            return staying_active(self, func, args, kwargs)
        if name == "multi_head_attention_forward":
            with self:
                return inlined(func)(*args, **kwargs)
        result = NotImplemented
        if name.removesuffix("_") in DROPOUTS:
            result = self._dropout(name, *args, **kwargs)
        elif name == "scaled_dot_product_attention":
            result = self._attention(*args, **kwargs)
        elif name == "bernoulli_":
            result = self._bernoulli(*args, **kwargs)
        elif name in RECURRENT and not kwargs:
            result = self._recurrent(func, *args)
        if result is NotImplemented:
            result = func(*args, **kwargs)
        self._tracker.follow(name, func, args, kwargs, result)
        return result

    def _dropout(
        self,
        name: str,
        input: Tensor,
        p: float,
        training: bool = False,
        inplace: bool = False,
        train: bool = False,
    ) -> Any:
        if not (training or train) or not 0 < p < 1 or not input.numel():
            return NotImplemented
        trail, shape = self._tracker.trail_of(input), input.shape
        if drawn := DROPOUTS[name.removesuffix("_")](input.ndim):
            shape = torch.Size([*shape[:drawn], *[1] * (input.ndim - drawn)])
        keep = self.masks.draw(shape, trail, 1 - p).to(input.dtype)
        if "alpha" in name:
            scale = 1 / math.sqrt((1 - p) * (1 + p * _SELU_FLOOR**2))
            result = (input * keep + _SELU_FLOOR * (1 - keep - p)) * scale
        else:
            result = input * keep * (1 / (1 - p))
        return input.copy_(result) if inplace or name.endswith("_") else result

    def _bernoulli(self, tensor: Tensor, p: Any = 0.5, *, generator: object = None) -> Any:
        """How dropout and stochastic depth are written by hand."""
        trail, size = self._tracker.trail_of(tensor), self._tracker.size
        if trail.rows is None and tensor.ndim > 1 and len(tensor) == tensor.numel() == size:
            trail = Trail(Rows(1, range(size)), True)  # a new tensor, one element for each example
        if trail.rows is None or generator is not None or isinstance(p, Tensor) or not 0 < p < 1:
            return NotImplemented
        return tensor.copy_(self.masks.draw(tensor.shape, trail, p).to(tensor.dtype))

    # Hooks

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        if not 0 < dropout_p < 1:
            return NotImplemented
        trails = [self._tracker.trail_of(tensor) for tensor in (query, key, value)]
        # Prefer one that comes from the batch, and then one that may.
        trail = min(trails, key=lambda t: (t.rows is None, t.rows is None and t.is_sure))
        if enable_gqa:
            key, value = (_for_each_head(tensor, query.size(-3)) for tensor in (key, value))
        scores = query @ key.transpose(-2, -1)
        scores = scores.to(working_dtype(scores.dtype))
        scores = scores * (query.size(-1) ** -0.5 if scale is None else scale)
        if is_causal:
            rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
            scores = _masked(scores, columns.view(1, -1) > rows.view(-1, 1))
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            scores = _masked(scores, attn_mask.logical_not())
        elif attn_mask is not None:
            scores = scores + attn_mask
        blind = (scores.detach().amax(-1, keepdim=True) == -math.inf).expand(scores.shape)
        weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
        keep = self.masks.draw(weights.shape, trail, 1 - dropout_p).to(weights.dtype)
        return (weights * keep * (1 / (1 - dropout_p))).to(value.dtype) @ value

    def _recurrent(self, func: Callable[..., Any], x: Tensor, *args: Any) -> Any:
        """Dropout lies between the layers, so run them one at a time."""
        packed = not isinstance(args[2], bool)  # then the batch's sizes come first
        sizes, args = (args[:1], args[1:]) if packed else ((), args)
        start, weights, biased, layers, p, training, both_ways, *layout = args
        if not training or layers < 2 or not 0 < p < 1:
            return NotImplemented
        trail = Trail(LOST, False) if packed else self._tracker.trail_of(x)
        last_states = []
        for layer in range(layers):
            if layer:
                x = x * self.masks.draw(x.shape, trail, 1 - p).to(x.dtype) * (1 / (1 - p))
            of_layer = functools.partial(_layer_slice, layer=layer, layers=layers)
            first = of_layer(start) if isinstance(start, Tensor) else tuple(map(of_layer, start))
            own = of_layer(weights)
            x, *last = func(x, *sizes, first, own, biased, 1, 0.0, True, both_ways, *layout)
            last_states.append(last)
        return x, *map(torch.cat, zip(*last_states, strict=True))


#: Given a tensor's `ndim`, the leading dimensions along which its mask varies. 0 means all.
DROPOUTS: dict[str, Callable[[int], int]] = {
    "dropout": lambda ndim: 0,
    "alpha_dropout": lambda ndim: 0,
    "dropout1d": lambda ndim: 2 if ndim == 3 else 1,
    "dropout2d": lambda ndim: 2,
    "dropout3d": lambda ndim: 2 if ndim == 5 else 1,
    "feature_dropout": lambda ndim: 2,
    "feature_alpha_dropout": lambda ndim: 2,
}


def _masked(scores: Tensor, where: Tensor) -> Tensor:
    return scores.masked_fill(where.expand(scores.shape), -math.inf)


def _for_each_head(tensor: Tensor, heads: int) -> Tensor:
    *leading, groups, length, width = tensor.shape
    repeated = tensor.unsqueeze(-3).expand(*leading, groups, heads // groups, length, width)
    return repeated.reshape(*leading, heads, length, width)


def _layer_slice(whole: Sequence[Any] | Tensor, layer: int, layers: int) -> Any:
    size = len(whole) // layers
    return whole[layer * size : (layer + 1) * size]
