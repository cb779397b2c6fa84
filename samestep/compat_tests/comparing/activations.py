"""Summarizes the results inside a forward pass, to find where two runs part."""

from __future__ import annotations

from collections import Counter
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from samestep.compat_tests.comparing.observer import Observer
from samestep.compat_tests.comparing.results import Place
from samestep.utils.trees import tensors_in


class Activations(TorchFunctionMode):
    """Keeps the last result of each module and line in one step's forward pass.

    A compiler fuses less around what is kept, so modules below `depth` are taken as wholes.
    """

    def __init__(self, observer: Observer, step: int, depth: int) -> None:
        super().__init__()
        self._observer, self._step, self._depth = observer, step, depth
        self._last: tuple[str, Place, Tensor] | None = None
        self._visits: Counter[Place] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        observer, name = self._observer, getattr(func, "__name__", "")
        if observer.step != self._step or observer.phase == "update" or name == "__get__":
            return func(*args, **kwargs or {})
        place = observer.locator.here()
        if len(path := (place.module or "").split(".")) > self._depth:
            place = Place(".".join(path[: self._depth]))
        if self._last is not None and (self._last[1] != place or name == "backward"):
            (operation, where, tensor), self._last = self._last, None
            self._visits[where] += 1
            key = f"result {self._visits[where]} of {where.module}, line {where.line}"
            observer.record.activations[key] = operation, where
            observer.keep(key, tensor, "activation", where.module)
        result = func(*args, **kwargs or {})
        made = next((tensor for tensor in tensors_in(result) if tensor.requires_grad), None)
        if made is not None and not isinstance(made, nn.Parameter):
            self._last = name, place, made
        return result
