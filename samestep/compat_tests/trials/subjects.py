"""The optimizers that the suite judges: the options to try, and the reference for each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import nn

from samestep.compat_tests.trials import references
from samestep.compat_tests.workloads.recipes import RECIPES, Recipe, recipe, recipe_names

OptionSet = Mapping[str, Any]


@dataclass(frozen=True)
class Subject:
    """How to judge one optimizer.

    Attributes:
        reference: its step in float64, as in `references`. With None, its own rule stands in.
            For a port it is the original class.
        option_sets: each becomes a parameter group. The last is also tried in other dtypes,
            and with clipping, so it should keep the most state.
        invalid: options that it must refuse, beside those that every optimizer must.
        keywords: what only its constructor takes.
        own_exchange: its reference takes every rank's gradient, and not their mean.
    """

    reference: Callable[..., Any] | None
    option_sets: Sequence[OptionSet]
    invalid: Sequence[OptionSet] = ()
    keywords: OptionSet = field(default_factory=dict)
    own_exchange: bool = False
    lr: float = 0.03  # large enough for a wrong step to stand out from rounding


_DECAY = {"weight_decay": 0.13}
_BETAS = {"betas": (0.83, 0.61)}
_BAD_DECAY = {"weight_decay": -1.0}
_BAD_BETAS = [{"betas": (1.0, 0.9)}, {"betas": (0.9, -0.1)}]
_BAD_MOMENTUM = [{"momentum": -0.1}, {"momentum": 0.9, "dampening": 0.5, "nesterov": True}]
_MOMENTUM = [
    {},
    {"momentum": 0.87, "nesterov": True},
    {"momentum": 0.87, "dampening": 0.31, **_DECAY},
]
_BAD_ADAM: list[OptionSet] = [*_BAD_BETAS, _BAD_DECAY, {"eps": -1.0}]
_ADAM = [{}, {**_BETAS, **_DECAY, "eps": 0.01, "amsgrad": True, "maximize": True}]

_OURS = {
    "sgd": Subject(
        references.sgd,
        [
            *_MOMENTUM[:2],
            {"momentum": 0.5, "dampening": 0.31, "dampen_first_step": True, "maximize": True},
            _MOMENTUM[2],
        ],
        [*_BAD_MOMENTUM, _BAD_DECAY, {"nesterov": True}],
    ),
    "adam": Subject(
        references.adam, [_ADAM[0], {**_DECAY, "decoupled_weight_decay": True}, _ADAM[1]], _BAD_ADAM
    ),
    "adamw": Subject(references.adamw, _ADAM, _BAD_ADAM),
    "lars": Subject(
        references.lars,
        [
            {},
            {"eta": 0.3, "trust_before_momentum": True, "exclude_bias_and_norm": False, **_DECAY},
            {"eta": 0.3, "momentum": 0.87, "eps": 0.1, **_DECAY},
        ],
        [{"momentum": -0.1}, _BAD_DECAY, {"eta": 0.0}, {"eps": 0.0}],
    ),
    "signsgd": Subject(references.signsgd, _MOMENTUM, [*_BAD_MOMENTUM, _BAD_DECAY]),
    "signsgd-vote": Subject(
        references.signsgd_vote,
        _MOMENTUM,
        [*_BAD_MOMENTUM, _BAD_DECAY],
        keywords={"majority_vote": True},
        own_exchange=True,
    ),
    "dgcsgd": Subject(
        references.dgcsgd,
        [
            {"momentum": 0.87, "nesterov": True, "compress_ratio": 8},
            {"momentum": 0.87, "compress_ratio": 0.25, "momentum_masking": False},
            {"momentum": 0.87, "compress_ratio": 1},
            {"momentum": 0.87, "dampening": 0.31, "compress_ratio": 0.25, **_DECAY},
        ],
        [*_BAD_MOMENTUM, _BAD_DECAY, {"compress_ratio": 0.0}],
        own_exchange=True,
    ),
    "sparsifiedsgd": Subject(
        references.sparsified_top_k,
        [{}, {"sparse_grad_size": 1, "average_world": False}, {"sparse_grad_size": 3, **_DECAY}],
        [_BAD_DECAY, {"sparse_grad_size": 0}, {"sparse_grad_size": 1.5}, {"selection": "best"}],
        keywords={"selection": "topk"},
        own_exchange=True,
    ),
    "lamb": Subject(
        references.lamb,
        [{}, {"weight_decay": 0}, {**_BETAS, **_DECAY, "eps": 0.01, "exclude_bias_and_norm": True}],
        _BAD_ADAM,
    ),
    "lion": Subject(references.lion, [{}, {**_BETAS, **_DECAY}], [*_BAD_BETAS, _BAD_DECAY]),
    "muon": Subject(
        references.muon,
        [
            {},
            {
                "momentum": 0.87,
                "nesterov": False,
                "ns_steps": 2,
                "ns_coefficients": (1.875, -1.25, 0.375),
                "adjust_lr_fn": "match_rms_adamw",
                **_DECAY,
            },
        ],
        [{"momentum": -0.1}, _BAD_DECAY, {"adjust_lr_fn": "best"}],
    ),
    "rmsprop": Subject(
        references.rmsprop,
        [
            {},
            {"alpha": 0.83, "eps": 0.01, "momentum": 0.5, "centered": True, "maximize": True}
            | _DECAY,
        ],
        [{"momentum": -0.1}, _BAD_DECAY, {"alpha": -0.1}, {"eps": -1.0}],
    ),
    "adagrad": Subject(
        references.adagrad,
        [
            {},
            {"lr_decay": 0.3, "initial_accumulator_value": 0.4, "eps": 0.01, "maximize": True}
            | _DECAY,
        ],
        [_BAD_DECAY, {"lr_decay": -0.1}, {"initial_accumulator_value": -1.0}, {"eps": -1.0}],
    ),
}


def subject_names() -> list[str]:
    """Every registered optimizer. K-FAC needs a model, and has checks of its own."""
    return [name for name in recipe_names() if name != "kfac"]


@cache  # looking up an entry point reads every installed package
def subject(name: str) -> Subject:
    """How to judge `name`. A third party's class may have `reference` and `conformance_options`."""
    if name in _OURS and name in RECIPES:
        return _OURS[name]
    found = recipe(name)
    if found.original is not None:
        return Subject(found.original, [{}], lr=min(found.lr, Subject.lr))
    return Subject(
        getattr(found.optimizer, "reference", None),
        getattr(found.optimizer, "conformance_options", None) or [{}],
        keywords=found.options,
        own_exchange=_owns_exchange(found),
    )


def _owns_exchange(found: Recipe) -> bool:
    make: Any = found.optimizer
    exchange = getattr(make, "gradient_exchange", None)
    if isinstance(exchange, property):  # as in SignSGD, it depends on the options
        exchange = make([nn.Parameter(torch.ones(2, 2))], lr=found.lr).gradient_exchange
    return exchange is not None
