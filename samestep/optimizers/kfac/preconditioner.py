"""The K-FAC preconditioner: its arguments, its state, and the order of its step."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samestep.backends.base import Backend
from samestep.distributed import replicas
from samestep.engine.ownership import claim
from samestep.engine.rates import Rates
from samestep.engine.replay import TracedValues, refuse_scheduler
from samestep.engine.validation import require_choice, require_integer, require_number
from samestep.optimizers.kfac import checks, gradients, placement, report, state_dicts
from samestep.optimizers.kfac.curvature import Curvature
from samestep.optimizers.kfac.estimates import Collector, full_precision
from samestep.optimizers.kfac.incidents import Incidents
from samestep.optimizers.kfac.placement import CommMethod
from samestep.optimizers.kfac.selection import Block, select
from samestep.optimizers.schedules import Schedule
from samestep.state.slots import STEP, Slot

_SAVED = (
    "lr",
    "initial_lr",  # torch's schedulers add it
    "damping",
    "factor_decay",
    "factor_update_freq",
    "inv_update_freq",
    "kl_clip",
)
_STEPS_BETWEEN_READS = 100  # of the incidents, where a read has to wait for a graph


class KFAC(torch.optim.Optimizer):
    """Martens and Grosse, "Optimizing neural networks with Kronecker-factored approximate
    curvature" (2015), distributed as in Pauloski et al., "KAISA" (2021).

    `step()` rewrites the gradients, and an optimizer then takes its own step. For each layer,
    with inputs X, output gradients Y and gradient D:

        A ← αA + (1 − α)XᵀX/(RS²),  G ← αG + (1 − α)YᵀY/(RS²),  both from the identity
        P = (A ⊗ G + γI)⁻¹D,  or  (G + γI)⁻¹D(A + γI)⁻¹  without `use_eigen_decomp`
        D ← P·min(1, √(κ/|lr²·Σ⟨P, D⟩|))

    The first six options below live in `param_groups[0]`, where schedulers change them.

    Args:
        model: already on its device.
        lr: the optimizer's rate, a number or a function of the step. Only clipping uses it.
        damping: γ.
        factor_decay: α.
        factor_update_freq: the steps from one update of the factors to the next.
        inv_update_freq: the same for their decompositions.
        kl_clip: κ, or None for no clipping.
        backend: shares the work among its ranks, and averages the gradients if the optimizer
            does not. Without one, K-FAC uses the model's device and never communicates.
        accumulation_steps: how many `backward()` calls come before each `step()`.
        use_eigen_decomp: the eigen method, or else the inverse method.
        batch_first: has no effect, because all leading dimensions count as rows.
        grad_scaler: the `GradScaler` of the loss, or a function that returns its scale.
        skip_layers: regular expressions, searched for in each module's path and class name.
        max_factor_size: a layer with more inputs or outputs than this is skipped.
        comm_method: whether every rank preconditions a layer, or one, or a fraction.
        grad_worker_fraction: that fraction, for hybrid-opt.
        distribute_layer_factors: different ranks may decompose a layer's two factors.
        assignment_strategy: what placement balances, "compute" or "memory".
    """

    _preconditions = True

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
    ) -> None:
        defaults = {
            "lr": lr,
            "damping": damping,
            "factor_decay": factor_decay,
            "factor_update_freq": factor_update_freq,
            "inv_update_freq": inv_update_freq,
            "kl_clip": kl_clip,
        }
        checks.check_hyperparameters(defaults)
        checks.check_model_and_scaler(model, grad_scaler)
        require_integer("accumulation_steps", accumulation_steps, at_least=1)
        require_integer("max_factor_size", max_factor_size, at_least=1)
        require_number("grad_worker_fraction", grad_worker_fraction, at_least=0, at_most=1)
        require_choice("assignment_strategy", assignment_strategy, tuple(placement.COST_EXPONENTS))
        comm_method = CommMethod(comm_method)
        if inv_update_freq % factor_update_freq:
            warnings.warn(
                f"factor_update_freq={factor_update_freq} does not divide inv_update_freq="
                f"{inv_update_freq}, so some decompositions will be of stale factors.",
                stacklevel=2,
            )
        self._verdicts = select(model, skip_layers, max_factor_size)
        blocks = [verdict for verdict in self._verdicts if isinstance(verdict, Block)]
        self._backend = backend = checks.backend_for(blocks, backend)
        method = checks.method_for(backend, use_eigen_decomp)
        grid = placement.Grid.of(comm_method, grad_worker_fraction, backend.world_size)
        claim(model.parameters(), self)
        super().__init__([param for block in blocks for param in block.params], defaults)
        self._rates = Rates()
        self._rates.schedule_of(0, self.param_groups[0])

        plan = {
            **self._hyperparameters(),
            "accumulation_steps": accumulation_steps,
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
            self._curvature.allocate(damping)
            self._incidents = Incidents(backend, [block.name for block in blocks])
            steps = backend.allocate(STEP, blocks[0].weight)
        checks.warn_of_replicated_layers(self._curvature, grid)
        for number, block in enumerate(blocks):
            self.state[block.weight] = self._curvature.tensors(number)
        self._shared_state = {"steps": steps, **self._incidents.counts}
        backend.adopt(self)

        self._steps = 0
        self._traced = TracedValues(type(self).__name__)
        self._grad_scaler = grad_scaler
        self._averaging = gradients.Averaging(model, backend, accumulation_steps)
        self._collector = Collector(blocks, backend.capabilities, self._collects, grad_scaler)

    @property
    def steps(self) -> int:
        """t: the completed steps."""
        return self._steps

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Precondition the gradients in place. Returns what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        refuse_scheduler(self, self._backend)
        checks.check_hyperparameters(self._hyperparameters())
        checks.check_unmoved(self._curvature)
        if self.param_groups[0]["kl_clip"] is not None:
            gradients.warn_if_still_scaled(self._grad_scaler)
        with full_precision(self._backend.device):
            self._backend.run_update(self, self._update)
        self._backend.after_step(self._after_step)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the preconditioned layers' gradients, and what was collected along with them."""
        self._collector.clear()
        super().zero_grad(set_to_none)

    def report(self) -> report.Report:
        """Every layer as preconditioned or skipped, with its memory and its incidents."""
        self._announce_incidents()
        told = self._incidents.told
        layers = report.describe(self._verdicts, self._curvature, told["dropped"], told["failed"])
        return report.Report(layers, told["unchanged"][0])

    def state_dict(self) -> dict[str, Any]:
        """`steps`, the hyperparameters and `layers`, on the host and the same on every rank.

        Every rank must call it, unless all of them hold all decompositions.
        """
        self._announce_incidents()
        layers = state_dicts.export(self._curvature)
        return {"steps": self._steps, **self._hyperparameters(), "layers": layers}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Check `state_dict`, then copy it into the existing tensors. The ranks may differ."""
        if undecomposed := self._check_state_dict(state_dict):
            warnings.warn(
                f"{len(undecomposed)} of K-FAC's saved layers have no decomposition by this "
                "method. It is made anew from their factors, so the run will not resume exactly.",
                stacklevel=2,
            )
        group = self.param_groups[0]
        group.update(_hyperparameters_in(state_dict))
        self._steps = int(state_dict["steps"])
        self._rates.show(self.param_groups, self._steps)
        self._collector.clear()
        with self._backend.initializing():
            state_dicts.load(self._curvature, state_dict["layers"], group["damping"])
            self._backend.assign(self._shared_state["steps"], torch.tensor(self._steps))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """K-FAC has one group, which its model determines."""
        if self.param_groups:
            raise ValueError("K-FAC takes its layers from the model. Build a new one for more.")
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("K-FAC is hooked into its model, and cannot be copied. Use `state_dict()`.")

    # The order of a step

    def _update(self) -> None:
        curvature, group = self._curvature, self.param_groups[0]
        numbers = [group["lr"], group["damping"], group["factor_decay"], group["kl_clip"] or 0]
        lr, damping, decay, kl_clip = self._backend.scalars(numbers, torch.float32)
        if schedule := self._rates.schedule_of(0, group):
            lr = schedule(self._shared_state["steps"].float())
        self._averaging.finish()
        tallies = self._collector.take()
        if self._may_be_due("factor_update_freq"):
            dropped = curvature.update_factors(tallies, decay, self._is_due("factor_update_freq"))
            self._incidents.add("dropped", dropped)
        if self._may_be_due("inv_update_freq"):
            self._incidents.add(
                "failed", curvature.refresh(damping, self._is_due("inv_update_freq"))
            )
        bound = None if group["kl_clip"] is None else kl_clip
        self._incidents.add("unchanged", ~gradients.rewrite(curvature, lr, bound))
        self._shared_state["steps"].add_(1)

    def _may_be_due(self, frequency: str) -> bool:
        """A step that is traced once has to do all its work, and select by `_is_due`."""
        traced_once = not self._backend.capabilities.retrace
        return traced_once or self._steps % self.param_groups[0][frequency] == 0

    def _is_due(self, frequency: str) -> Tensor | None:
        every = self.param_groups[0][frequency]
        if self._backend.capabilities.retrace or every == 1:
            return None
        return self._shared_state["steps"] % every == 0

    def _collects(self) -> bool:
        return self._may_be_due("factor_update_freq")

    def _after_step(self) -> None:
        backend, refreshed = self._backend, self._may_be_due("inv_update_freq")
        self._steps += 1
        self._rates.show(self.param_groups, self._steps)
        if not backend.capabilities.retrace:
            self._refuse_host_changes()
        elif backend.capabilities.eager:
            # On a GPU a read stalls the host, as a decomposition has just done anyway.
            if backend.device.type == "cpu" or refreshed:
                self._announce_incidents()
        elif self._steps % _STEPS_BETWEEN_READS == 0:
            backend.on_host(self._incidents.announce, **self._incidents.counts)

    def _announce_incidents(self) -> None:
        if self._backend.capabilities.numbers:
            counts = self._incidents.counts
            self._incidents.announce(**{k: self._backend.to_host(v) for k, v in counts.items()})

    def _refuse_host_changes(self) -> None:
        now = self._hyperparameters()
        if self._rates:
            del now["lr"]
        self._traced.require_unchanged(self._backend, now)

    # State

    def _hyperparameters(self) -> dict[str, Any]:
        return _hyperparameters_in(self.param_groups[0])

    def _check_state_dict(self, state_dict: Mapping[str, Any]) -> list[str]:
        """Raise a `ValueError` if it cannot be loaded. Returns the layers to decompose anew."""
        if not isinstance(state_dict, Mapping) or not {"steps", "layers"} <= state_dict.keys():
            raise ValueError("This is no state dict of K-FAC: it needs `steps` and `layers`.")
        require_integer("K-FAC's saved steps", state_dict["steps"], at_least=0)
        require_number("K-FAC's saved steps", state_dict["steps"], below=2**31)
        checks.check_hyperparameters(self._hyperparameters() | _hyperparameters_in(state_dict))
        return state_dicts.check(self._curvature, state_dict["layers"])

    def _slots_of(self, param: Tensor, group: dict[str, Any]) -> dict[str, Slot]:
        """For backends that must be shown all state. No factor follows a weight's sparsity."""
        tensors = self.state.get(param, {})
        return {name: Slot(name, tuple(t.shape), t.dtype) for name, t in tensors.items()}


def _hyperparameters_in(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in _SAVED if name in values}
