"""The gradients that K-FAC rewrites: it needs them averaged and unscaled, and clips the result."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from samestep.backends.base import Backend
from samestep.engine.averaging import SPARSE_GRADIENT, GradientAverager, averager_of, is_sparse
from samestep.optimizers.kfac.curvature import Curvature


class _StandIn(GradientAverager):
    """An averager that no optimizer owns, so that a later K-FAC may replace it."""


class Averaging:
    """Averages the gradients that no optimizer of ours does, as in front of one of torch's."""

    def __init__(self, model: nn.Module, backend: Backend, window: int) -> None:
        self._params = list(model.parameters()) if backend.world_size > 1 else []
        self._own = _StandIn(backend, window, fp16=False)
        self._watch_the_rest()

    def finish(self) -> None:
        """Exchange whatever `backward()` has not, because the window was short."""
        self._watch_the_rest()
        for averager in dict.fromkeys(map(averager_of, self._params)):
            if averager is not None:
                averager.ensure_averaged()
        self._own.reset()

    def _watch_the_rest(self) -> None:
        # An optimizer that is built later takes its parameters over, or leaves them to nobody.
        trainable = (param for param in self._params if param.requires_grad)
        self._own.watch(p for p in trainable if isinstance(averager_of(p), _StandIn | None))


def warn_if_still_scaled(scaler: Any) -> None:
    """Scaled gradients would be clipped as if they were thousands of times larger."""
    if isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled():
        records = scaler._per_optimizer_states.values()
        if all(record["stage"].name == "READY" for record in records):
            warnings.warn(
                "K-FAC needs unscaled gradients. Call `scaler.unscale_(optimizer)` first.",
                stacklevel=2,
            )


def rewrite(curvature: Curvature, lr: Tensor, kl_clip: Tensor | None) -> Tensor:
    """Replace each layer's D with νP. Returns False, and changes none, if any is not finite."""
    blocks = curvature.blocks
    if any(is_sparse(param.grad) for block in blocks for param in block.params):
        raise RuntimeError(SPARSE_GRADIENT)
    found = [block.read_gradient() for block in blocks]
    # Zeros stand in for an unused layer, so that the ranks' messages keep their sizes.
    gradients = [
        lr.new_zeros(block.sides[::-1]) if gradient is None else gradient
        for block, gradient in zip(blocks, found, strict=True)
    ]
    results = curvature.precondition(gradients)
    inner = torch.stack([(p * d).sum() for p, d in zip(results, gradients, strict=True)]).sum()
    finite = torch.isfinite(inner)
    scale = None if kl_clip is None else (kl_clip / (lr * lr * inner).abs()).sqrt().clamp(max=1)
    for block, gradient, result in zip(blocks, found, results, strict=True):
        if gradient is not None:
            block.write_gradient(result if scale is None else result * scale, finite)
    return finite
