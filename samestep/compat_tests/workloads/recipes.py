"""The optimizers that `samestep train` offers, each with settings that suit the digits."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from torch import nn

from samestep._errors import UsageError
from samestep.backends.base import Backend
from samestep.compat_tests.workloads import targets
from samestep.compat_tests.workloads.kfac_recipe import kfac_for_digits
from samestep.engine.optimizer import Optimizer
from samestep.optimizers import registry, schedules
from samestep.optimizers.adagrad import Adagrad
from samestep.optimizers.adam import Adam, AdamW
from samestep.optimizers.dgc import DGCSGD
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
    "kfac": Recipe(SGD, 0.03, {"momentum": 0.9, "weight_decay": 1e-4}, kfac_for_digits),
}


def recipe_names() -> list[str]:
    """Our optimizers, then those registered by entry point."""
    return list(dict.fromkeys([*RECIPES, *registry.third_party_names()]))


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
    optimizer = registry.third_party_class(name)
    return Recipe(optimizer, _default_rate(optimizer))


def is_target(name: str) -> bool:
    """Whether it names a class, and not a recipe."""
    return ":" in name


@cache  # a file would be run again
def _ported(target: str) -> Recipe:
    original = targets.load_optimizer(target)
    ported: Any = port(original)
    if ported is original:
        return Recipe(ported, _default_rate(original))

    class Training(ported):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.train()

    kind = Training if hasattr(ported, "train") else ported
    return Recipe(kind, _default_rate(original), original=original)


def _default_rate(kind: type) -> float:
    lr = getattr(inspect.signature(kind).parameters.get("lr"), "default", None)
    return lr if isinstance(lr, float) else 0.01
