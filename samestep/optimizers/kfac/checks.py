"""Checks K-FAC's arguments, and refuses what the backend cannot do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from samestep._errors import UsageError
from samestep.backends.base import Backend
from samestep.engine.config import StepConfig
from samestep.engine.validation import is_on, require_integer, require_number
from samestep.optimizers.kfac.curvature import Curvature
from samestep.optimizers.kfac.methods import Eigen, Inverse, Method
from samestep.optimizers.kfac.placement import Grid
from samestep.optimizers.kfac.selection import Block
from samestep.utils import devices
from samestep.utils.callers import warn
from samestep.utils.torch_internals import in_process_group


def check_hyperparameters(group: Mapping[str, Any]) -> None:
    """Raise a `ValueError` for any that is out of range."""
    require_number("lr", group["lr"], at_least=0)
    require_number("damping", group["damping"], above=0, below=float("inf"))
    require_number("factor_decay", group["factor_decay"], above=0, at_most=1)
    require_integer("factor_update_freq", group["factor_update_freq"], at_least=1)
    require_integer("inv_update_freq", group["inv_update_freq"], at_least=1)
    if group["kl_clip"] is not None:
        require_number("kl_clip", group["kl_clip"], above=0)


def check_model_and_scaler(model: Any, scaler: Any) -> None:
    """Raise a `ValueError` if either has the wrong type."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"K-FAC needs the model itself, not a {type(model).__name__}.")
    if not (scaler is None or hasattr(scaler, "get_scale") or callable(scaler)):
        raise ValueError(
            f"grad_scaler must be a GradScaler or a function giving the scale, not {scaler!r}."
        )


def check_placement(blocks: Sequence[Block], config: StepConfig) -> None:
    """Refuse layers on several devices, and ranks that would not share their factors."""
    if not config.communicates and in_process_group():
        raise UsageError(
            "K-FAC without `backend=` would keep each rank's own factors, and replicas would "
            "diverge even under DDP. Pass `backend=samestep.get_backend()`, or "
            "`samestep.Backend()` for a model that this rank trains alone."
        )
    for block in blocks:
        if not is_on(block.weight, config.backend.device):
            raise ValueError(
                f"Layer {block.name!r} is on {block.weight.device}, but K-FAC is on "
                f"{config.backend.device}. Move it there, or name it in skip_layers."
            )


def method_for(backend: Backend, use_eigen_decomp: bool) -> Method:
    """The method that was asked for, in the form that `backend` can run."""
    has_linalg, device = backend.capabilities.decompositions, backend.device
    if has_linalg and devices.is_accelerator(device):  # a default backend has not probed its device
        has_linalg = devices.has_decompositions(device)
    if not use_eigen_decomp:
        return Inverse(matmuls_only=not has_linalg)
    if not has_linalg:
        raise UsageError(
            f"The {backend.name} backend has no eigendecomposition. Choose the inverse method, "
            "which needs only matmuls there: use_eigen_decomp=False, or --use-inv-kfac."
        )
    return Eigen()


def warn_of_replicated_layers(curvature: Curvature, grid: Grid) -> None:
    """Warn if more ranks hold a layer's decomposition than the strategy promises."""
    crowded = sum(len(workers) > grid.workers for workers in curvature.workers)
    if crowded:
        warn(
            f"Every rank of the {curvature.backend.name} backend runs the same graph, so K-FAC "
            f"can share out only layers of equal shape. {crowded} of {len(curvature.workers)} "
            f"layers are held by more than {grid.workers} rank(s): see `report()`."
        )


def check_unmoved(curvature: Curvature) -> None:
    """Raise a `RuntimeError` if a weight was moved or replaced after K-FAC was built."""
    for block, factors in zip(curvature.blocks, curvature.factors, strict=True):
        if block.weight.device != factors["A"].device or block.is_replaced():
            raise RuntimeError(
                f"The weight of layer {block.name!r} was moved or replaced after K-FAC was built. "
                "Build K-FAC after `backend.prepare(model)`."
            )
