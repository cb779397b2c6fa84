"""Sparse weights: masks that the user gives, or that keep the largest magnitudes.

A mask is one more slot, so it moves and resumes with the state, and a new value for it
needs no new graph. `backends.rules` applies it at every step.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from samestep._errors import SetupError
from samestep.backends.base import Backend
from samestep.distributed import replicas
from samestep.engine.validation import require_number
from samestep.state.errors import some
from samestep.state.names import plain_name
from samestep.state.shards import bytes_of, crc32
from samestep.state.slots import MASK, REMAINDER, working_dtype

if TYPE_CHECKING:
    from samestep.engine.optimizer import Optimizer


def set_masks(optimizer: Optimizer, masks: Mapping[Any, Tensor]) -> None:
    """Hold weights, and the state named by `state_names_to_sparsify`, at zero where masks are 0.

    `masks` is keyed by parameter or by its name. Other parameters keep the masks that they have.
    """
    backend = optimizer._backend
    require_no_running_trace(backend, "A mask")
    if not isinstance(masks, Mapping):
        raise ValueError(f"masks must map parameters or names to masks, not be a {type(masks)}.")
    labels = _labels(optimizer)
    chosen = {_find(optimizer, key): mask for key, mask in masks.items()}
    checked = {p: _check(backend, labels[p], p, chosen[p]) for p in labels if p in chosen}
    if backend.world_size > 1:
        facts = {f"the mask of {labels[p]}": crc32(bytes_of(mask)) for p, mask in checked.items()}
        replicas.require_same(backend, "masks", facts)

    optimizer._masked.update(checked)
    optimizer.preinitialize()
    with torch.no_grad():
        for param, mask in checked.items():
            _apply(optimizer, param, mask)


def prune(optimizer: Optimizer, sparsity: float | Mapping[Any, float]) -> None:
    """Mask the share `sparsity` of each weight's entries, smallest in magnitude first.

    One number applies to the trained parameters of two or more dimensions. A mapping gives
    parameters, or their names, levels of their own.
    """
    require_no_running_trace(optimizer._backend, "A mask")
    if isinstance(sparsity, Mapping):
        levels = {_find(optimizer, key): level for key, level in sparsity.items()}
    else:
        levels = {p: sparsity for p in optimizer._slots if p.ndim >= 2 and p.requires_grad}
        if not levels:
            raise ValueError(
                "No trained parameter has two or more dimensions. To prune others, pass "
                "{parameter: sparsity}."
            )
    for level in levels.values():
        require_number("sparsity", level, at_least=0, at_most=1)
    masks = {p: _largest(_scores(optimizer, p), float(level)) for p, level in levels.items()}
    set_masks(optimizer, masks)


def require_no_running_trace(backend: Backend, subject: str) -> None:
    """Refuse to change state from the host while a trace that owns it is being replayed."""
    if not backend.capabilities.retrace and backend.trace_id() is not None:
        raise SetupError(
            f"{subject} from the host cannot reach a step that {backend.name} is replaying. "
            "Do this before backend.batches(), or between two calls of it."
        )


def _apply(optimizer: Optimizer, param: Tensor, mask: Tensor) -> None:
    backend, state = optimizer._backend, optimizer.state[param]
    slots = optimizer._slots[param].items()
    with backend.initializing():
        backend.assign(state[MASK.name], mask)
    if not backend.capabilities.numbers:
        return
    for tensor in [param, *(state[name] for name, slot in slots if slot.sparse)]:
        if backend.capabilities.eager:
            value = tensor.masked_fill(~state[MASK.name], 0)
        else:  # XLA would compile a graph for this, and a wafer computes nothing between runs
            value = backend.to_host(tensor).masked_fill(~mask, 0)
        with backend.initializing():
            backend.assign(tensor, value)


def _scores(optimizer: Optimizer, param: Tensor) -> Tensor:
    """Magnitudes on the host, with what is pruned already below all the rest."""
    backend, state = optimizer._backend, optimizer.state[param]
    _require_whole(param)
    if not backend.capabilities.numbers:  # any mask lowers to the same graph
        return torch.zeros(param.shape, device="cpu")
    weight = backend.to_host(param).to(working_dtype(param.dtype))
    if REMAINDER.name in state:
        weight = weight + backend.to_host(state[REMAINDER.name])
    scores = weight.abs().nan_to_num(nan=torch.inf)
    if MASK.name in state:
        scores.masked_fill_(~backend.to_host(state[MASK.name]), -1)
    return scores


def _largest(scores: Tensor, sparsity: float) -> Tensor:
    """True for the entries to keep. The lower index wins a tie, as it does in top-k."""
    flat, dropped = scores.reshape(-1), round(sparsity * scores.numel())
    if dropped == 0:
        return torch.ones_like(scores, dtype=torch.bool)
    threshold = flat.kthvalue(dropped).values
    above, tied = flat > threshold, flat == threshold
    room = len(flat) - dropped - above.sum()
    return (above | (tied & (tied.cumsum(0) <= room))).view(scores.shape)


def _labels(optimizer: Optimizer) -> dict[Tensor, str]:
    labels: dict[Tensor, str] = {}
    for group in optimizer.param_groups:
        places = [f"parameter {len(labels) + place}" for place in range(len(group["params"]))]
        labels.update(zip(group["params"], group.get("param_names", places), strict=True))
    return labels


def _find(optimizer: Optimizer, key: object) -> Tensor:
    if isinstance(key, Tensor):
        if key not in optimizer._slots:
            raise ValueError(f"A tensor of shape {tuple(key.shape)} is not in this optimizer.")
        return key
    if not any("param_names" in group for group in optimizer.param_groups):
        raise ValueError(
            f"This optimizer has no names, so it cannot find {key!r}. Use the parameter as the "
            "key, or build the optimizer from named_parameters()."
        )
    labels = {p: label for p, label in _labels(optimizer).items() if p in optimizer._slots}
    found = [p for p, label in labels.items() if plain_name(label) == plain_name(str(key))]
    if len(found) != 1:
        raise ValueError(f"{key!r} must name exactly one of: {some(labels.values(), 12)}.")
    return found[0]


def _check(backend: Backend, label: str, param: Tensor, mask: Any) -> Tensor:
    _require_whole(param)
    mask = (
        backend.to_host(mask) if isinstance(mask, Tensor) else torch.as_tensor(mask, device="cpu")
    )
    if mask.shape != param.shape:
        raise ValueError(
            f"The mask of {label} has shape {tuple(mask.shape)}, not {tuple(param.shape)}."
        )
    if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
        raise ValueError(f"The mask of {label} must hold only True and False, or 1 and 0.")
    return mask.bool()


def _require_whole(param: Tensor) -> None:
    if hasattr(param, "full_tensor"):
        raise ValueError("Masks need whole parameters, and FSDP shards them.")
