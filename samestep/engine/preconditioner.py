"""`Preconditioner`, the base of what rewrites gradients before an optimizer steps, like K-FAC."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.backends.base import Backend
from samestep.engine.gradients import prepared_models
from samestep.engine.gradients.averaging import GradientAverager, averager_of
from samestep.engine.lifecycle import ManagedOptimizer
from samestep.engine.rules.decision import StepDecision
from samestep.engine.rules.hyperparameters import OptionUploader
from samestep.engine.rules.rule import Options
from samestep.engine.rules.schedules import ParamGroup
from samestep.engine.validation import ParamClaim
from samestep.state import changes


class Preconditioner(ManagedOptimizer):
    """Has an optimizer's life cycle, but its `step()` changes `.grad` and no weight.

    Args:
        model: all its gradients are averaged first, whichever optimizer follows.
        params: the parameters that it has state for. They form its one group.
        defaults: the hyperparameters. The other keywords are `samestep.Optimizer`'s.
    """

    _counter_name = "steps"

    def __init__(
        self,
        model: nn.Module,
        params: Iterable[Tensor],
        defaults: dict[str, Any],
        *,
        backend: Backend | str | None = None,
        accumulation_steps: int = 1,
        check_replicas: bool = True,
    ) -> None:
        self._all_params: list[Tensor] = list(model.parameters())
        if backend is None:  # its statistics must be those of all replicas
            backend = prepared_models.backend_of(self._all_params)
        super().__init__(
            params,
            defaults,
            backend=backend,
            accumulation_steps=accumulation_steps,
            check_replicas=check_replicas,
        )

    def add_param_group(self, param_group: ParamGroup) -> None:
        """It has one group, which its model determines."""
        if getattr(self, "param_groups", None):
            raise ValueError(
                f"{type(self).__name__} takes its layers from the model. Build a new one for more."
            )
        super().add_param_group(param_group)

    # Hooks

    def apply_step(self, options: Options) -> None:
        """Rewrite the averaged gradients in place, alike on every rank. `options` are float32."""
        raise NotImplementedError("A preconditioner must define `apply_step`.")

    def _update(self) -> None:
        backend, averagers = self.step_config.backend, []
        if self._averager is not None:
            self._averager.take_over(_unaveraged(self._all_params))
            averagers = list(dict.fromkeys(filter(None, map(averager_of, self._all_params))))
        for averager in averagers:
            averager.ensure_averaged()
        self._compare_replicas()
        (options,) = self._host_options()
        changes.begin(self)
        self.apply_step(OptionUploader(backend, torch.float32).upload(options).named)
        StepDecision().advance(self.state_store.counter)
        for averager in averagers:
            averager.accept_edits()
        if self._averager is not None:
            self._averager.reset()

    def _connect(self) -> None:
        super()._connect()
        self._owner = ParamClaim(type(self).__name__, "preconditioner", set(self._all_params))
        self._owner.claim(self._all_params)
        self._averager, source = None, partial(_unaveraged, self._all_params)
        if self.step_config.backend.world_size > 1:
            self._averager = _PreconditionerAverager(self.step_config, source)

    def _take_over(self, params: list[Tensor]) -> None:
        if self._averager is not None:
            self._averager.take_over(_unaveraged(self._all_params))


class _PreconditionerAverager(GradientAverager):
    """Averages what no optimizer of ours does. A later optimizer takes over its own."""


def _unaveraged(params: list[Tensor]) -> list[Tensor]:
    return [p for p in params if isinstance(averager_of(p), _PreconditionerAverager | None)]
