"""K-FAC for the digits, with settings that every backend can run."""

from __future__ import annotations

from torch import nn

from samestep.backends.base import Backend
from samestep.optimizers.kfac import KFAC
from samestep.optimizers.schedules import Schedule


def kfac_for_digits(model: nn.Module, backend: Backend, lr: Schedule) -> KFAC:
    """The preconditioner to step in front of an optimizer whose rate is `lr`."""
    return KFAC(
        model,
        lr=lr,
        damping=0.1,
        kl_clip=0.01,
        factor_update_freq=2,
        inv_update_freq=10,
        use_eigen_decomp=False,  # a wafer has no eigendecomposition
        # A rank's mean loss has gradients W times those of the global batch's. Calling that a
        # loss scale gives every number of ranks the same G, and so the same curve.
        grad_scaler=lambda: backend.world_size,
        backend=backend,
    )
