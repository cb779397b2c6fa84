"""The optimizers that `samestep train` offers, each with settings that suit the digits."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from torch import nn

from samestep._errors import SetupError, UsageError
from samestep.backends.base import Backend
from samestep.compat_tests.workloads import targets
from samestep.engine.optimizer import Optimizer
from samestep.optimizers import schedules
from samestep.optimizers.adagrad import Adagrad
from samestep.optimizers.adam import Adam, AdamW
from samestep.optimizers.dgc import DGCSGD
from samestep.optimizers.kfac import KFAC
from samestep.optimizers.lamb import LAMB
from samestep.optimizers.lars import LARS
from samestep.optimizers.lion import Lion
from samestep.optimizers.muon import Muon
from samestep.optimizers.rmsprop import RMSprop
from samestep.optimizers.sgd import SGD
from samestep.optimizers.sign_sgd import SignSGD
from samestep.optimizers.sparsified_sgd import SparsifiedSGD
from samestep.porting.optimizer import port

# The schedule has a fixed length, so that a short run is the start of a long one.
DEFAULT_STEPS = 300
_WARMUP_STEPS = 20


@dataclass(frozen=True)
class Recipe:
    """An optimizer class, its peak learning rate and its other options."""

    optimizer: type[Optimizer]
    lr: float
    options: dict[str, Any] = field(default_factory=dict)
    preconditioner: Callable[[nn.Module, Backend, schedules.Schedule], Any] | None = None
    original: Any = None  # the class that `optimizer` is a port of

    def schedule(self) -> schedules.Schedule:
        """Warm-up, then a cosine down to a twentieth of the peak."""
        decay = schedules.cosine(self.lr, DEFAULT_STEPS, final_lr=self.lr / 20)
        return schedules.warmup(decay, _WARMUP_STEPS)

    def build(self, model: nn.Module, backend: Backend, **common: Any) -> list[Any]:
        """What to call `step` on, in order. `common` is for the last, which has the rule."""
        make: Any = partial(self.optimizer, **self.options, **common)
        last = make(model.named_parameters(), lr=self.schedule(), backend=backend)
        if self.preconditioner is None:
            return [last]
        return [self.preconditioner(model, backend, self.schedule()), last]


def _kfac_for_digits(model: nn.Module, backend: Backend, lr: schedules.Schedule) -> KFAC:
    """The preconditioner to step in front of an optimizer at `lr`. Every backend can run it."""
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


RECIPES = {
    "sgd": Recipe(SGD, 0.1, {"momentum": 0.9, "weight_decay": 1e-4}),
    "adam": Recipe(Adam, 0.01),
    "adamw": Recipe(AdamW, 0.01),
    "lars": Recipe(LARS, 0.3, {"eta": 0.02, "weight_decay": 1e-4}),
    "signsgd": Recipe(SignSGD, 0.003, {"momentum": 0.9}),
    "signsgd-vote": Recipe(SignSGD, 0.003, {"momentum": 0.9, "majority_vote": True}),
    "dgcsgd": Recipe(DGCSGD, 0.1, {"momentum": 0.9, "weight_decay": 1e-4, "compress_ratio": 0.01}),
    "sparsifiedsgd": Recipe(SparsifiedSGD, 0.3, {"sparse_grad_size": 64, "selection": "topk"}),
    "lamb": Recipe(LAMB, 0.03),
    "lion": Recipe(Lion, 0.001),
    "muon": Recipe(Muon, 0.03, {"weight_decay": 0.01}),
    "rmsprop": Recipe(RMSprop, 0.003),
    "adagrad": Recipe(Adagrad, 0.05),
    "kfac": Recipe(SGD, 0.03, {"momentum": 0.9, "weight_decay": 1e-4}, _kfac_for_digits),
}


def recipe_names() -> list[str]:
    """Our optimizers, then those registered by entry point."""
    return list(dict.fromkeys([*RECIPES, *sorted(_entry_points())]))


def recipe(name: str) -> Recipe:
    """The recipe called `name`. A third party's optimizer gets its own defaults."""
    if name in RECIPES:
        return RECIPES[name]
    if is_target(name):
        return _ported(name)
    if name not in recipe_names():
        raise UsageError(
            f"Unknown optimizer {name!r}. Choose from: {', '.join(recipe_names())}. Or name a "
            "class to port, as module:Class or file.py:Class."
        )
    optimizer = _third_party_class(name)
    return Recipe(optimizer, _default_lr(optimizer))


def is_target(name: str) -> bool:
    """Whether `name` is a class to import, as in "module:Class", rather than a recipe."""
    return ":" in name


def _entry_points() -> dict[str, EntryPoint]:
    found = list(entry_points(group="samestep.optimizers"))
    return {entry.name.lower(): entry for entry in reversed(found)}  # the first of a name wins


def _third_party_class(name: str) -> type[Optimizer]:
    entry = _entry_points()[name]
    try:
        loaded = entry.load()
    except Exception as error:  # a broken install can raise anything
        raise SetupError(
            f"The {name} optimizer cannot be loaded ({type(error).__name__}: {error}). "
            f"Reinstall the package that has {entry.value}."
        ) from error
    if not (isinstance(loaded, type) and issubclass(loaded, Optimizer)):
        raise SetupError(f"The {name} entry point, {entry.value}, is not a samestep.Optimizer.")
    return loaded


@cache  # or a file would be run again
def _ported(target: str) -> Recipe:
    original = targets.load_optimizer(target)
    ported: Any = port(original)
    if ported is original:
        return Recipe(ported, _default_lr(original))

    class Training(ported):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.train()

    cls = Training if hasattr(ported, "train") else ported
    return Recipe(cls, _default_lr(original), original=original)


def _default_lr(cls: type) -> float:
    lr = getattr(inspect.signature(cls).parameters.get("lr"), "default", None)
    return lr if isinstance(lr, float) else 0.01
