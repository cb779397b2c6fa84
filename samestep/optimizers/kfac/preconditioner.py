"""The K-FAC preconditioner: its arguments, its state, and the order of its step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from samestep.backends.base import Backend
from samestep.distributed import replicas
from samestep.engine.config import reads_without_sync
from samestep.engine.preconditioner import Preconditioner
from samestep.engine.rules.rule import Options
from samestep.engine.rules.schedules import Every, ParamGroup, Schedule
from samestep.engine.validation import require_choice, require_integer, require_number
from samestep.optimizers.kfac import checks, placement, report, state_dicts
from samestep.optimizers.kfac.curvature import Curvature, rewrite_grads
from samestep.optimizers.kfac.estimates import Collector
from samestep.optimizers.kfac.placement import CommMethod
from samestep.optimizers.kfac.selection import Block, select
from samestep.state.slots import Slot
from samestep.utils.callers import warn

FREQUENCIES = ("factor_update_freq", "inv_update_freq")
# The options in a state dict. torch's schedulers add "initial_lr".
_SAVED = ("lr", "initial_lr", "damping", "factor_decay", *FREQUENCIES, "kl_clip")
_STEPS_BETWEEN_READS = 100  # of the incidents, where a read has to wait for the device


class KFAC(Preconditioner):
    """Martens and Grosse, "Optimizing neural networks with Kronecker-factored approximate
    curvature" (2015), distributed as in Pauloski et al., "KAISA" (2021).

    `step()` rewrites the gradients, and an optimizer then takes its own step. For each layer,
    with inputs X, output gradients Y and gradient D:

        A ← αA + (1 − α)XᵀX/(RS²),  G ← αG + (1 − α)YᵀY/(RS²),  both from the identity
        P = (A ⊗ G + γI)⁻¹D,  or  (G + γI)⁻¹D(A + γI)⁻¹  without `use_eigen_decomp`
        D ← P·min(1, √(κ/|lr²·Σ⟨P, D⟩|))

    X has R rows (a convolution's patches), and a column of ones for a bias, which is D's last
    column. S is a convolution's number of output positions, and otherwise 1. The six options
    from `lr` to `kl_clip` live in `param_groups[0]`, where schedulers change them.

    Args:
        model: already on its device.
        lr: the optimizer's, as a number or a function of the step. Only clipping uses it.
        damping: γ. A change takes effect at the next decomposition.
        factor_decay: α.
        factor_update_freq: the steps from one update of the factors to the next.
        inv_update_freq: the same for their decompositions.
        kl_clip: κ, or None for no clipping.
        backend: shares the work among its ranks, and averages the gradients if the optimizer
            does not. By default, the one that prepared the model. A process group requires one.
        accumulation_steps: how many `backward()` calls come before each `step()`.
        use_eigen_decomp: the eigen method, or else the inverse method.
        batch_first: has no effect, because all leading dimensions count as rows.
        grad_scaler: the loss's `GradScaler`, with or without `unscale_`. Or a function that
            returns the scale, which `.grad` must then no longer hold.
        skip_layers: regular expressions, searched for in each module's path and class name.
        max_factor_size: a layer with more inputs or outputs than this is skipped.
        comm_method: whether every rank preconditions a layer, or one, or a fraction.
        grad_worker_fraction: that fraction, for hybrid-opt.
        distribute_layer_factors: different ranks may decompose a layer's two factors.
        assignment_strategy: a factor of side m costs m³ for "compute", and m² for "memory".
        check_replicas: as for `samestep.Optimizer`.
    """

    static_options = FREQUENCIES

    _curvature: Curvature

    def __init__(
        self,
        model: nn.Module,
        *,
        lr: float | Schedule = 0.1,
        damping: float = 0.001,
        factor_decay: float = 0.95,
        factor_update_freq: int = 1,
        inv_update_freq: int = 1,
        kl_clip: float | None = 0.001,
        backend: Backend | str | None = None,
        accumulation_steps: int = 1,
        use_eigen_decomp: bool = True,
        batch_first: bool = True,
        grad_scaler: Any = None,
        skip_layers: Iterable[str] = (),
        max_factor_size: int = 8192,
        comm_method: CommMethod | str = CommMethod.COMM_OPT,
        grad_worker_fraction: float = 0.25,
        distribute_layer_factors: bool = False,
        assignment_strategy: str = "compute",
        check_replicas: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "damping": damping,
            "factor_decay": factor_decay,
            "factor_update_freq": factor_update_freq,
            "inv_update_freq": inv_update_freq,
            "kl_clip": kl_clip,
        }
        checks.check_model_and_scaler(model, grad_scaler)
        require_integer("max_factor_size", max_factor_size, at_least=1)
        require_number("grad_worker_fraction", grad_worker_fraction, at_least=0, at_most=1)
        require_choice("assignment_strategy", assignment_strategy, tuple(placement.COST_EXPONENTS))
        comm_method = CommMethod(comm_method)
        self._verdicts = select(model, skip_layers, max_factor_size)
        blocks = [verdict for verdict in self._verdicts if isinstance(verdict, Block)]
        self._incidents = report.Incidents([block.name for block in blocks])
        super().__init__(
            model,
            [param for block in blocks for param in block.params],
            defaults,
            backend=backend,
            accumulation_steps=accumulation_steps,
            check_replicas=check_replicas,
        )
        if inv_update_freq % factor_update_freq:
            warn(
                f"factor_update_freq={factor_update_freq} does not divide inv_update_freq="
                f"{inv_update_freq}, so some decompositions will be of stale factors."
            )
        checks.check_placement(blocks, self.step_config)
        backend = self.step_config.backend
        method = checks.method_for(backend, use_eigen_decomp)
        grid = placement.Grid.of(comm_method, grad_worker_fraction, backend.world_size)
        plan = {
            "use_eigen_decomp": use_eigen_decomp,
            "the number of gradient workers": grid.workers,
            "distribute_layer_factors": distribute_layer_factors,
            "assignment_strategy": assignment_strategy,
            **{f"layer {block.name!r}": block.sides for block in blocks},
        }
        replicas.require_same(backend, "K-FAC", {key: str(value) for key, value in plan.items()})
        with backend.initializing():
            self._curvature = Curvature(
                backend, blocks, method, grid, assignment_strategy, distribute_layer_factors
            )
        self.preinitialize()  # now that it is known which rank keeps what
        checks.warn_of_replicated_layers(self._curvature, grid)
        self._grad_scaler = grad_scaler
        self._collector = Collector(blocks, backend.capabilities, self._is_factor_step, grad_scaler)

    def check_options(self, group: ParamGroup) -> None:
        checks.check_hyperparameters(group)

    def slots(self, param: Tensor, group: ParamGroup) -> list[Slot]:
        return self._curvature.slots(param, group["damping"]) if self._has_curvature else []

    def shared_slots(self) -> list[Slot]:
        return self._incidents.slots()

    def preinitialize(self) -> None:
        super().preinitialize()
        if self._has_curvature:
            self._curvature.bind(self.state)

    def apply_step(self, options: Options) -> None:
        """Precondition the gradients in place."""
        curvature, counts = self._curvature, self._incidents.counts_in(self.state_store.shared)
        checks.check_hyperparameters(self.param_groups[0])
        checks.check_unmoved(curvature)
        tallies = self._collector.take()
        factors, inverses = self._every("factor_update_freq"), self._every("inv_update_freq")
        if factors.possible:
            dropped = curvature.update_factors(tallies, options.factor_decay, factors.due)
            counts["dropped"].add_(dropped.to(torch.int32))
        if inverses.possible:
            counts["failed"].add_(curvature.refresh(options.damping, inverses.due).to(torch.int32))
        finite = rewrite_grads(curvature, options.lr, options.kl_clip, self._grad_scaler)
        counts["unchanged"].add_((~finite).to(torch.int32))

        backend = curvature.backend
        if reads_without_sync(backend):
            self._announce_incidents()
        elif backend.capabilities.retrace and (self.steps + 1) % _STEPS_BETWEEN_READS == 0:
            backend.on_host(self._incidents.announce, **counts)

    @property
    def steps(self) -> int:
        """t: the completed steps."""
        return self.state_store.updates

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the preconditioned layers' gradients, and what was collected along with them."""
        self._collector.clear()
        super().zero_grad(set_to_none)

    def report(self) -> report.KFACReport:
        """Every layer as preconditioned or skipped, with its memory and its incidents."""
        self._announce_incidents()
        return report.describe(self._verdicts, self._curvature, self._incidents.announced)

    def state_dict(self) -> dict[str, Any]:
        """`steps`, the hyperparameters and `layers`, on the host and the same on every rank.

        Every rank must call it, unless all of them hold all decompositions.
        """
        self._announce_incidents()
        layers = state_dicts.export(self._curvature)
        return {"steps": self.steps, **_saved_options(self.param_groups[0]), "layers": layers}

    def check_state_dict(self, state_dict: dict[str, Any], labels: Sequence[str] = ()) -> None:
        self._undecomposed(state_dict)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Check `state_dict`, then copy it into the existing tensors. The ranks may differ."""
        if undecomposed := self._undecomposed(state_dict):
            warn(
                f"{len(undecomposed)} of K-FAC's saved layers have no decomposition by this "
                "method. K-FAC decomposes their factors anew, so the run will not resume exactly."
            )
        options = self._options_after_loading(state_dict)
        layers = state_dicts.local_slots(self._curvature, state_dict["layers"], options["damping"])
        weights = [id(block.weight) for block in self._curvature.blocks]
        keys = [id(param) for param in self.param_groups[0]["params"]]
        self._collector.clear()
        super().load_state_dict(
            {
                "state": dict(zip(weights, layers, strict=True)),
                "param_groups": [options | {"params": keys}],
                "shared_state": self._incidents.counts_in(self.state_store.shared),
                "samestep": {"updates": int(state_dict["steps"])},
            }
        )

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("K-FAC is hooked into its model, and cannot be copied. Use `state_dict()`.")

    @property
    def _has_curvature(self) -> bool:
        return hasattr(self, "_curvature")

    def _every(self, frequency: str) -> Every:
        capabilities = self.step_config.backend.capabilities
        return Every(self.param_groups[0][frequency], self.state_store, capabilities)

    def _is_factor_step(self) -> bool:
        return self._every("factor_update_freq").possible

    def _announce_incidents(self) -> None:
        backend = self._curvature.backend
        if backend.capabilities.numbers:
            counts = self._incidents.counts_in(self.state_store.shared)
            self._incidents.announce(**{kind: backend.to_host(n) for kind, n in counts.items()})

    def _options_after_loading(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        return _saved_options(self.param_groups[0]) | _saved_options(state_dict)

    def _undecomposed(self, state_dict: Mapping[str, Any]) -> list[str]:
        """Raise a `ValueError` if it cannot be loaded. Returns the layers to decompose anew."""
        if not isinstance(state_dict, Mapping) or not {"steps", "layers"} <= state_dict.keys():
            raise ValueError("The state dict is not K-FAC's: it needs `steps` and `layers`.")
        require_integer("K-FAC's saved steps", state_dict["steps"], at_least=0)
        require_number("K-FAC's saved steps", state_dict["steps"], below=2**31)
        checks.check_hyperparameters(self._options_after_loading(state_dict))
        return state_dicts.check(self._curvature, state_dict["layers"])


def _saved_options(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in _SAVED if name in values}
