"""A proxy that shows any optimizer to Cerebras, which carries only the state that it knows."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import cerebras.pytorch as cstorch
from torch import Tensor


class OptimizerProxy(cstorch.optim.Optimizer):
    """A `cstorch` optimizer, with the state of one of ours or of any other.

    It has groups of its own, because the vendor turns every number and flag in a group
    into a tensor.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer: Callable[[], Any] = weakref.ref(optimizer)
        self._shared: dict[str, Tensor] = {}
        super().__init__([{"params": group["params"]} for group in optimizer.param_groups], {})

    def preinitialize(self) -> None:
        optimizer = self._optimizer()
        self.param_groups = [{"params": group["params"]} for group in optimizer.param_groups]
        self._share_state()
        if (store := getattr(optimizer, "state_store", None)) is None:
            return
        self._shared = store.shared
        for param, state in self.state.items():
            # The vendor's sparsity masks all that has the weight's shape and lacks this mark.
            for name, slot in store.slots.get(param, {}).items():
                state[name].requires_dense = not slot.sparse

    def state_dict(self) -> dict[str, Any]:
        self._share_state()  # an optimizer that is not ours may have made more
        return {**super().state_dict(), **self._shared}

    def step(self, closure: Callable[[], object]) -> None:
        # Under the tracer, matmuls in a rule would otherwise run in half precision.
        with cstorch.amp.disable_casts() if cstorch.use_cs() else contextlib.nullcontext():
            closure()

    def _share_state(self) -> None:
        """Take all but the state of parameters that have left the groups."""
        if (optimizer := self._optimizer()) is None:
            return
        present = {param for group in self.param_groups for param in group["params"]}
        self.state: dict[Any, Any] = defaultdict(dict)
        for key, state in optimizer.state.items():
            if key in present or not isinstance(key, Tensor):
                self.state[key] = state
