"""Builds SGD, K-FAC and their schedulers from command-line flags."""

from __future__ import annotations

import argparse
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from samestep._errors import UsageError
from samestep.backends.base import Backend
from samestep.backends.registry import get_backend
from samestep.optimizers.kfac.placement import CommMethod
from samestep.optimizers.kfac.preconditioner import KFAC
from samestep.optimizers.kfac.schedules import KFACParamScheduler, RateBetweenRuns, warmup_and_decay
from samestep.optimizers.sgd import SGD

_FLOAT, _COUNT = {"type": float, "metavar": "X"}, {"type": int, "metavar": "N"}
_EPOCHS = {"type": int, "nargs": "*", "metavar": "EPOCH"}
_SWITCH = {"action": argparse.BooleanOptionalAction}
_COMM_METHOD = {"choices": [method.value for method in CommMethod]}

# Each flag's default, help and argparse keywords. The defaults suit a ResNet on CIFAR-10.
_FLAGS: dict[str, tuple[Any, str, dict[str, Any]]] = {
    "base_lr": (0.1, "the learning rate", _FLOAT),
    "momentum": (0.9, "SGD's momentum", _FLOAT),
    "weight_decay": (5e-4, "SGD's weight decay", _FLOAT),
    "warmup_epochs": (5, "epochs in which the lr rises from 1/ranks of itself", _FLOAT),
    "lr_decay": ((35, 75, 90), "epochs at which the lr falls to a tenth", _EPOCHS),
    "batches_per_allreduce": (1, "backward passes in each step", _COUNT),
    "kfac_update_freq": (10, "steps between decompositions; 0 turns K-FAC off", _COUNT),
    "kfac_cov_update_freq": (1, "steps between updates of the factors", _COUNT),
    "stat_decay": (0.95, "the decay of the factors' running averages", _FLOAT),
    "damping": (0.003, "K-FAC's damping", _FLOAT),
    "damping_alpha": (0.5, "what --damping-decay multiplies the damping by", _FLOAT),
    "damping_decay": (None, "epochs at which the damping changes", _EPOCHS),
    "kfac_update_freq_alpha": (10, "the same for both update frequencies", _FLOAT),
    "kfac_update_freq_decay": (None, "epochs at which they change", _EPOCHS),
    "kl_clip": (0.001, "the bound on a step's KL divergence", _FLOAT),
    "use_inv_kfac": (False, "invert the factors, without eigendecompositions", _SWITCH),
    "coallocate_layer_factors": (True, "one rank decomposes both of a layer's factors", _SWITCH),
    "kfac_comm_method": ("comm-opt", "how ranks share the work", _COMM_METHOD),
    "kfac_grad_worker_fraction": (0.25, "a layer's share of the ranks in hybrid-opt", _FLOAT),
    "skip_layers": ((), "paths or classes to leave alone", {"nargs": "*", "metavar": "REGEX"}),
}


def add_kfac_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `get_optimizer` reads. `samestep.add_arguments` adds `--backend`."""
    group = parser.add_argument_group("SGD and K-FAC")
    for name, (default, about, parsing) in _FLAGS.items():
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
        group.add_argument(
            f"--{name.replace('_', '-')}",
            default=list(default) if isinstance(default, tuple) else default,
            help=about if shown in (None, "") else f"{about} (default: {shown})",
            **parsing,
        )


def get_optimizer(
    model: nn.Module, args: Any, batch_first: bool = True
) -> tuple[SGD, KFAC | None, list[Any]]:
    """SGD, K-FAC (None if `kfac_update_freq` ≤ 0), and schedulers to step after each epoch.

    With several ranks the model gets rank 0's values, and gradients are averaged after every
    `batches_per_allreduce` backward passes. Divide each loss by that count, and multiply
    `base_lr` by it and by the number of ranks.

    Args:
        model: already on its device.
        args: any namespace. It is read for the flags of `add_kfac_arguments`, and for
            `backend`, `horovod` and `grad_scaler`. Whatever is missing takes its default.
        batch_first: passed on to `KFAC`.
    """
    given = {name: getattr(args, name, default) for name, (default, _, _) in _FLAGS.items()}
    flags, backend = argparse.Namespace(**given), _backend(args)
    multiplier = warmup_and_decay(backend.world_size, flags.warmup_epochs, flags.lr_decay)
    if backend.world_size > 1:
        backend.prepare(model)  # a new optimizer's state is the same on every rank already
    common = {
        "lr": flags.base_lr,
        "backend": backend,
        "accumulation_steps": flags.batches_per_allreduce,
    }
    optimizer = SGD(
        model.named_parameters(), momentum=flags.momentum, weight_decay=flags.weight_decay, **common
    )
    scheduler = LambdaLR if backend.capabilities.retrace else RateBetweenRuns
    if flags.kfac_update_freq <= 0:
        return optimizer, None, [scheduler(optimizer, multiplier)]
    preconditioner = KFAC(
        model,
        damping=flags.damping,
        factor_decay=flags.stat_decay,
        factor_update_freq=flags.kfac_cov_update_freq,
        inv_update_freq=flags.kfac_update_freq,
        kl_clip=flags.kl_clip,
        use_eigen_decomp=not flags.use_inv_kfac,
        batch_first=batch_first,
        grad_scaler=getattr(args, "grad_scaler", None),
        skip_layers=flags.skip_layers or (),
        comm_method=flags.kfac_comm_method,
        grad_worker_fraction=flags.kfac_grad_worker_fraction,
        distribute_layer_factors=not flags.coallocate_layer_factors,
        **common,
    )
    kfac_scheduler = KFACParamScheduler(
        preconditioner,
        damping_alpha=flags.damping_alpha,
        damping_schedule=flags.damping_decay,
        update_freq_alpha=flags.kfac_update_freq_alpha,
        update_freq_schedule=flags.kfac_update_freq_decay,
    )
    lr_schedulers = [scheduler(optimizer, multiplier), scheduler(preconditioner, multiplier)]
    return optimizer, preconditioner, [*lr_schedulers, kfac_scheduler]


def _backend(args: Any) -> Backend:
    backend = getattr(args, "backend", None)
    if getattr(args, "horovod", False):
        if (name := getattr(backend, "name", backend)) not in (None, "horovod"):
            raise UsageError(f"Both horovod and the {name} backend were asked for. Choose one.")
        backend = backend or "horovod"
    return backend if isinstance(backend, Backend) else get_backend(backend)
