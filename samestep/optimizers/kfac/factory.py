"""Builds SGD, K-FAC and their schedulers from command-line flags."""

from __future__ import annotations

import argparse
from typing import Any, NamedTuple

from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from samestep._errors import UsageError
from samestep.backends.base import Backend
from samestep.backends.registry import get_backend
from samestep.optimizers.kfac.placement import CommMethod
from samestep.optimizers.kfac.preconditioner import KFAC
from samestep.optimizers.kfac.schedules import KFACParamScheduler, RateBetweenRuns, warmup_and_decay
from samestep.optimizers.sgd import SGD


class _Flag(NamedTuple):
    default: Any
    about: str
    parsing: dict[str, Any]


_FLOAT, _COUNT = {"type": float, "metavar": "X"}, {"type": int, "metavar": "N"}
_EPOCHS = {"type": int, "nargs": "*", "metavar": "EPOCH"}
_SWITCH = {"action": argparse.BooleanOptionalAction}

# The defaults suit a ResNet on CIFAR-10.
_FLAGS = {
    "base_lr": _Flag(0.1, "the learning rate", _FLOAT),
    "momentum": _Flag(0.9, "SGD's momentum", _FLOAT),
    "weight_decay": _Flag(5e-4, "SGD's weight decay", _FLOAT),
    "warmup_epochs": _Flag(5, "epochs in which the rate rises from 1/ranks of itself", _FLOAT),
    "lr_decay": _Flag((35, 75, 90), "epochs at which the rate falls to a tenth", _EPOCHS),
    "batches_per_allreduce": _Flag(1, "backward passes in each step", _COUNT),
    "kfac_update_freq": _Flag(10, "steps between decompositions; 0 turns K-FAC off", _COUNT),
    "kfac_cov_update_freq": _Flag(1, "steps between updates of the factors", _COUNT),
    "stat_decay": _Flag(0.95, "the decay of the factors' running averages", _FLOAT),
    "damping": _Flag(0.003, "K-FAC's damping", _FLOAT),
    "damping_alpha": _Flag(0.5, "what --damping-decay multiplies the damping by", _FLOAT),
    "damping_decay": _Flag(None, "epochs at which the damping changes", _EPOCHS),
    "kfac_update_freq_alpha": _Flag(10, "the same for both update frequencies", _FLOAT),
    "kfac_update_freq_decay": _Flag(None, "epochs at which they change", _EPOCHS),
    "kl_clip": _Flag(0.001, "the bound on a step's KL divergence", _FLOAT),
    "use_inv_kfac": _Flag(False, "invert the factors, without eigendecompositions", _SWITCH),
    "coallocate_layer_factors": _Flag(
        True, "one rank decomposes both of a layer's factors", _SWITCH
    ),
    "kfac_comm_method": _Flag(
        "comm-opt", "how ranks share the work", {"choices": [way.value for way in CommMethod]}
    ),
    "kfac_grad_worker_fraction": _Flag(0.25, "a layer's share of the ranks in hybrid-opt", _FLOAT),
    "skip_layers": _Flag((), "paths or classes to leave alone", {"nargs": "*", "metavar": "REGEX"}),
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
    given = {name: getattr(args, name, flag.default) for name, flag in _FLAGS.items()}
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
    parameters = KFACParamScheduler(
        preconditioner,
        damping_alpha=flags.damping_alpha,
        damping_schedule=flags.damping_decay,
        update_freq_alpha=flags.kfac_update_freq_alpha,
        update_freq_schedule=flags.kfac_update_freq_decay,
    )
    rates = [scheduler(optimizer, multiplier), scheduler(preconditioner, multiplier)]
    return optimizer, preconditioner, [*rates, parameters]


def _backend(args: Any) -> Backend:
    backend = getattr(args, "backend", None)
    if getattr(args, "horovod", False):
        if (name := getattr(backend, "name", backend)) not in (None, "horovod"):
            raise UsageError(f"Both horovod and the {name} backend were asked for. Choose one.")
        backend = backend or "horovod"
    return backend if isinstance(backend, Backend) else get_backend(backend)
