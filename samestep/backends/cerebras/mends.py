"""Small changes to a model or a call, each for one thing that Cerebras refuses."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any

import cerebras.pytorch as cstorch
import torch
from cerebras.pytorch.decomp.registry import _REGISTRY
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.backends.cerebras.parameters import mend_parameters
from samestep.quirks.findings import CEREBRAS
from samestep.quirks.mends.recomputation import BY_DEVICE, Recomputation
from samestep.quirks.rewrites import kernels
from samestep.quirks.rewrites.table import rewrites
from samestep.utils.hooks import UnsavedHook
from samestep.utils.torch_internals import functionalized
from samestep.utils.trees import map_tensors, tensors_in

_LAZY = "lazy"  # the type of the wafer's device


@contextlib.contextmanager
def assignable_device(model: nn.Module) -> Iterator[None]:
    """The vendor assigns to `model.device`, which is read-only in transformers and Lightning."""
    original = type(model)
    if isinstance(getattr(original, "device", None), property):
        model.__class__ = type(original.__name__, (original,), {"device": None})
    try:
        yield
    finally:
        model.__class__ = original


def restore_methods(model: nn.Module) -> None:
    """The vendor's `train` and `apply` are closures, by which a deep copy acts on the original."""
    vars(model).pop("train", None)
    for module in model.modules():
        vars(module)["apply"] = MethodType(apply, module)
    vars(model)["_debug_name"] = type(model).__name__  # or naming a compiled model would fail


def unsave_hooks(modules: Iterable[nn.Module]) -> None:
    """The vendor's move, which each run repeats, adds a hook that cannot be pickled."""
    for module in modules:
        hooks = module._load_state_dict_pre_hooks  # noqa: SLF001
        for key, wrapped in list(hooks.items()):
            hook: Any = getattr(wrapped, "hook", None)
            if getattr(hook, "__module__", "").startswith("cerebras."):
                hooks[key] = UnsavedHook(hook)


def apply(module: nn.Module, function: Any) -> Any:
    """As the vendor's, it also takes a sparsity algorithm. It is pickled as torch's own method."""
    return type(module).apply(module, function) if callable(function) else function.apply(module)


def register_rewrites() -> None:
    """Put our rewrites on the wafer's device, in place of the vendor's of the same operators."""
    for rewrite in rewrites(CEREBRAS):
        with contextlib.suppress(RuntimeError):  # it has none
            _REGISTRY.remove_decomposition(rewrite.op)
    kernels.register(rewrites(CEREBRAS), "AutogradLazy")
    kernels.register_on_device(rewrites(CEREBRAS), "Lazy")
    mend_parameters()


class _WaferAutocast(torch.autocast):
    """A wafer always mixes precisions, so only turning that off has an effect."""

    def __enter__(self) -> Any:
        self._block = contextlib.ExitStack()
        if not self._enabled:
            self._block.enter_context(cstorch.amp.disable_casts())
        return self

    def __exit__(self, *error: Any) -> None:
        self._block.close()


def _autocast(
    self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
) -> Any:
    """torch has no autocast for the device, not even to disable it, as rotary embeddings do."""
    if device_type != _LAZY:
        return NotImplemented
    self.__class__, self._enabled = _WaferAutocast, enabled
    return None


def _is_autocast_enabled(device_type: str) -> Any:
    return True if device_type == _LAZY else NotImplemented


class _RandomReplay(TorchDispatchMode):
    """Records the results of random operations or, given `kept` ones, replays those instead."""

    def __init__(self, kept: list[Any] | None = None) -> None:
        super().__init__()
        self.kept: list[Any] = []
        self._again = None if kept is None else iter(kept)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Here a factory would give a tensor that is not functionalized, and so has no views.
        is_factory = next(tensors_in((args, kwargs)), None) is None
        with functionalized() if is_factory else contextlib.nullcontext():
            return self._drawn(func, args, kwargs)

    def _drawn(self, func: Any, args: Any, kwargs: Any) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs or {})
        if self._again is None:
            self.kept.append(map_tensors(torch.clone, result := func(*args, **kwargs or {})))
            return result
        result = map_tensors(torch.clone, next(self._again))
        return args[0].copy_(result) if func.overloadpacket.__name__.endswith("_") else result


class WaferRecomputation(Recomputation):
    """A wafer's generator cannot be rewound, so a recomputation gets the first draws again."""

    def __init__(self, function: Callable[..., Any]) -> None:
        def again(*args: Any, **kwargs: Any) -> Any:
            with _RandomReplay(self._draws.kept):
                return function(*args, **kwargs)

        super().__init__(again)
        self._draws = _RandomReplay()

    def computing(self) -> _RandomReplay:
        return self._draws


#: What the table of mends leaves to this adapter.
REWRITES: dict[str, Callable[..., Any]] = {
    "torch:autocast.__init__": _autocast,
    "torch:is_autocast_enabled": _is_autocast_enabled,
}


BY_DEVICE[_LAZY] = WaferRecomputation
