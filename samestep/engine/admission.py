"""What every optimizer asks of its options and parameters, and of the other ranks' too."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from samestep.distributed import replicas
from samestep.engine.rates import rate_at
from samestep.engine.validation import require_number
from samestep.state.slots import is_dtensor

if TYPE_CHECKING:
    from samestep.engine.optimizer import Optimizer


def check_group(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """Raise a `ValueError` for hyperparameters that make no sense."""
    if callable(group.get("lr")):
        require_number("The schedule's first lr", rate_at(group["lr"], 0), at_least=0)
        group = group | {"lr": 1.0}
    elif "lr" in group:
        require_number("lr", group["lr"], at_least=0)
    for name, value in group.items():
        if isinstance(value, float):
            require_number(name, value)
    optimizer.check_options(group)


def check_param(optimizer: Optimizer, param: Tensor) -> None:
    """Raise a `ValueError` for a parameter that `optimizer` cannot update."""
    if param.is_complex():
        raise ValueError("Complex parameters are not supported. Store them as pairs of reals.")
    if torch.nn.parameter.is_lazy(param):
        raise ValueError("A lazy module has no shapes yet. Call the model once beforehand.")
    if is_dtensor(param) and optimizer._compresses:
        raise ValueError(
            "Compression needs whole parameters, and FSDP shards them. Use a dense optimizer."
        )
    if not optimizer._communicates:
        return
    if is_dtensor(param):
        raise ValueError("FSDP exchanges its sharded gradients itself. Leave out `backend=`.")
    name, here = optimizer._backend.name, optimizer._backend.device
    if param.device.type != here.type or (here.type == "cuda" and param.device != here):
        raise ValueError(
            f"A parameter is on {param.device}, but the {name} backend is on {here}. "
            "Call `backend.prepare(model)` before building the optimizer."
        )


def require_same_on_all_ranks(optimizer: Optimizer) -> None:
    """Tell every rank where their optimizers differ, if they do."""
    facts = {
        "the class": type(optimizer).__name__,
        "compression": str(optimizer._compresses),
        "accumulation_steps": str(optimizer._window),
        "max_grad_norm": str(optimizer._max_grad_norm),
        "skip_nonfinite": str(optimizer._skip_nonfinite),
        "fp16_exchange": str(optimizer._fp16_exchange),
    }
    for index, group in enumerate(optimizer.param_groups):
        plain = (name for name in optimizer.defaults if not isinstance(group[name], Tensor))
        facts |= {f"{name} of group {index}": str(group[name]) for name in plain}
        names = group.get("param_names", range(len(group["params"])))
        for name, param in zip(names, group["params"], strict=True):
            facts[f"parameter {name} of group {index}"] = replicas.describe(param)
    replicas.require_same(optimizer._backend, "optimizer", facts)


def separate_names(group: dict[str, Any]) -> None:
    """Accept named parameters as newer torch does, and a tied weight only once."""
    entries = list(group["params"])
    named = [isinstance(entry, tuple) for entry in entries]
    if any(named) and not all(named):
        raise ValueError("Either all parameters of a group have names, or none has.")
    names = [name for name, _ in entries] if any(named) else group.get("param_names")
    params = [param for _, param in entries] if any(named) else entries
    first_places = sorted({id(p): place for place, p in reversed(list(enumerate(params)))}.values())
    group["params"] = [params[place] for place in first_places]
    if names is not None:
        group["param_names"] = [names[place] for place in first_places]
