"""Has `torch.save` write files that open with neither samestep nor the vendor's package."""

from __future__ import annotations

import io
import pickle
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from samestep.backends.saving import model_on_host
from samestep.scripts.placement import Original
from samestep.scripts.state import ScriptRun
from samestep.utils.devices import is_recorded
from samestep.utils.trees import map_tensors


def save(
    run: ScriptRun,
    original: Original,
    obj: Any,
    f: Any,
    pickle_module: Any = pickle,
    *args: Any,
    **kwargs: Any,
) -> None:
    class HostPickler(pickle_module.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, Tensor) and is_recorded(value):
                return _on_host(value).__reduce_ex__(pickle.DEFAULT_PROTOCOL)
            return getattr(super(), "reducer_override", lambda value: NotImplemented)(value)

    on_host = SimpleNamespace(**vars(pickle_module) | {"Pickler": HostPickler})
    _require_weights(run)
    if not run.capabilities.numbers:  # find out whether it needs values before a file is emptied
        original(obj, io.BytesIO(), on_host, *args, **kwargs)
    original(obj, f, on_host, *args, **kwargs)


def _require_weights(run: ScriptRun) -> None:
    """On `strict` they are plain tensors, so it must be told that they are being read."""
    if not (run.open_loops or run.inside or run.is_forked):
        run.backend.when_state_is_readable(lambda: None)


def _on_host(tensor: Tensor) -> Tensor:
    copy = tensor.detach().cpu()
    return nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy


def save_file(run: ScriptRun, original: Original, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    _require_weights(run)
    return original(map_tensors(lambda tensor: tensor.detach().cpu(), tensors), *args, **kwargs)


def save_model(run: ScriptRun, original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    with model_on_host(run.backend, model):
        original(model, *args, **kwargs)
