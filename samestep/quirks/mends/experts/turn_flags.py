"""Remembers which weights got their gradients from an expert's turn, which may have been idle.

If all of a weight's turns were, torch would have left its `.grad` None.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from functools import partial

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from samestep.quirks.mends.detours import unseen
from samestep.utils.torch_internals import current_backward, leaves_since

#: The engine adds here what optimizers need once there are flags.
on_first_use: list[Callable[[], object]] = []
_flags = WeakTensorKeyDictionary()  # each weight's, after the backward pass that gave the last


def flag_weights(output: Tensor, first_node: int, is_busy: Tensor) -> None:
    """A turn that began at autograd's `first_node` has computed `output`."""
    while on_first_use:
        on_first_use.pop()()
    if output.requires_grad:
        weights = list(map(weakref.ref, leaves_since(output, first_node)))
        output.register_hook(partial(_before_gradients, weights, is_busy))


def _before_gradients(weights: list[weakref.ref[Tensor]], is_busy: Tensor, grad: Tensor) -> None:
    for reference in weights:
        if (weight := reference()) is None:
            continue
        last, flags = _flags.get(weight, (None, None))
        with unseen():
            if weight.grad is None and last != current_backward():
                flags = []
        if flags is not None:  # otherwise it had a gradient already
            _flags[weight] = current_backward(), [*flags, is_busy]


def exist() -> bool:
    return bool(_flags)


def take(params: Iterable[Tensor]) -> dict[Tensor, list[Tensor]]:
    """Which turns were busy, for an optimizer that is about to step `params`."""
    return {param: _flags.pop(param)[1] for param in params if param in _flags}
