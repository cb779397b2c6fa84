"""The gradients that K-FAC rewrites: it clips the result, and keeps any loss scale."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from samestep.engine.gradients.dense import SPARSE_GRADIENT, is_sparse
from samestep.optimizers.kfac.curvature import Curvature
from samestep.utils.torch_internals import has_unscaled


def rewrite(curvature: Curvature, lr: Tensor, kl_clip: Tensor | None, scaler: Any) -> Tensor:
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
    pairs = list(zip(results, gradients, strict=True))
    if isinstance(scaler, torch.amp.GradScaler) and not has_unscaled(scaler):
        loss_scale = scaler.scale(lr.new_ones(()))  # P is linear in D, and only ν is not
        pairs = [(p / loss_scale, d / loss_scale) for p, d in pairs]
    inner = torch.stack([(p * d).sum() for p, d in pairs]).sum()
    finite = torch.isfinite(inner)
    scale = None if kl_clip is None else (kl_clip / (lr * lr * inner).abs()).sqrt().clamp(max=1)
    for block, gradient, result in zip(blocks, found, results, strict=True):
        if gradient is not None:
            block.write_gradient(result if scale is None else result * scale, finite)
    return finite
