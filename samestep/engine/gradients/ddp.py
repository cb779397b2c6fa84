"""Observes DistributedDataParallel, so that we do not average the gradients that it does."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Set
from typing import Any

from torch import is_grad_enabled, nn
from torch.nn.parallel import DistributedDataParallel

from samestep.utils.torch_internals import hidden_from_dynamo

#: For each DDP that has run, the ids of the parameters whose next gradients it will average.
_claims: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()


@functools.cache
def watch_ddp() -> None:
    """Patch DDP to report each forward, since it leaves no mark on a model or its parameters."""
    # Not a global forward hook, which would slow every module.
    pre_forward: Any = DistributedDataParallel._pre_forward  # noqa: SLF001

    @hidden_from_dynamo
    def claim(wrapper: Any) -> None:
        if is_grad_enabled():
            _claims[wrapper] = set(map(id, wrapper._module_parameters))  # noqa: SLF001

    @functools.wraps(pre_forward)
    def watched(wrapper: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        claim(wrapper)
        return pre_forward(wrapper, *args, **kwargs)

    DistributedDataParallel._pre_forward = watched  # type: ignore[method-assign, assignment]  # noqa: SLF001


def claimed_by_ddp() -> set[int]:
    """The ids of the parameters for which a DDP awaits a `backward()`."""
    return set().union(*_claims.values())


def end_claims(reached: Set[int]) -> None:
    """End the claim of each DDP that has one of these parameters, which `backward()` reached."""
    for ids in _claims.values():
        if not ids.isdisjoint(reached):
            ids.clear()
