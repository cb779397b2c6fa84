"""The base of every optimizer: it owns the state and the order of a step."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from operator import attrgetter
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor

from samestep.backends.base import Backend, local_backend, parameters_may_be_replaced
from samestep.backends.registry import get_backend
from samestep.engine import admission
from samestep.engine.averaging import SPARSE_GRADIENT, GradientAverager, stop_averaging
from samestep.engine.checkpoints import state_dicts
from samestep.engine.decision import decide, tell_scaler
from samestep.engine.hyperparameters import HostOptions
from samestep.engine.ownership import claim
from samestep.engine.plan import Job, Plan
from samestep.engine.rates import Rates
from samestep.engine.replay import TracedValues, refuse_scheduler
from samestep.engine.rules import Options, Rule, State, StepDecision, Update, pruned
from samestep.engine.sparsity import prune, set_masks
from samestep.engine.validation import require_integer, require_number
from samestep.state.slots import MASK, REMAINDER, STEP, Slot, working_dtype

Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
ParamGroup = dict[str, Any]


class Common(TypedDict, total=False):
    """The keywords that every optimizer passes on to `Optimizer`."""

    backend: Backend | str | None
    accumulation_steps: int
    max_grad_norm: float | None
    skip_nonfinite: bool
    fp16_exchange: bool
    fused: bool | None


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that is a declaration, `slots`, and one function, `rule`.

    Args:
        params: parameters, named parameters or groups of either.
        defaults: the hyperparameters. `lr` may be a function of the step tensor.
        backend: exchanges gradients between its ranks. Without one, the optimizer uses
            the parameters' device and never communicates.
        accumulation_steps: how many `backward()` calls come before each `step()`. Their
            gradients are summed, and exchanged once.
        max_grad_norm: clips the norm of all gradients together, leaving `.grad` as it is.
        skip_nonfinite: all ranks skip a step whose gradients are not finite on any.
        fp16_exchange: dense gradients travel as float16.
        fused: compile the rule. None does so where it pays, and True fails if it cannot.
    """

    #: The rule treats all entries alike, so a backend may join tensors or slice them.
    elementwise: ClassVar[bool] = False
    #: Numbers that reach the rule as Python values, such as a count of iterations.
    static_options: ClassVar[tuple[str, ...]] = ()

    _beyond_torch: ClassVar[tuple[str, ...]] = ()  # options that torch's namesake may not save
    _averages_gradients = True
    _compresses = False  # it exchanges something other than dense gradients, in its own way

    _plan: Plan | None
    _proceeded: Tensor | None  # the last step's verdict on its gradients
    _averager: GradientAverager | None

    def __init__(
        self,
        params: Params,
        defaults: dict[str, Any],
        *,
        backend: Backend | str | None = None,
        accumulation_steps: int = 1,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        fp16_exchange: bool = False,
        fused: bool | None = None,
    ) -> None:
        require_integer("accumulation_steps", accumulation_steps, at_least=1)
        if max_grad_norm is not None:
            require_number("max_grad_norm", max_grad_norm, above=0)
        if not isinstance(backend, Backend | str | None):
            raise ValueError(f"backend must come from samestep.get_backend, not be {backend!r}.")
        if fp16_exchange and self._compresses:
            raise ValueError(
                "fp16_exchange is for dense gradients, which this optimizer never sends."
            )
        admission.check_group(self, defaults)
        self._communicates = backend is not None
        self._backend = get_backend(backend) if isinstance(backend, str) else backend or Backend()
        self._window, self._fp16_exchange, self._fused = accumulation_steps, fp16_exchange, fused
        self._max_grad_norm, self._skip_nonfinite = max_grad_norm, skip_nonfinite
        self._rates = Rates()
        self._slots: dict[Tensor, dict[str, Slot]] = {}
        self._masked: set[Tensor] = set()
        self._shared_state: dict[str, Tensor] = {}
        self._has_stepped = False
        self._reset_caches()

        self._constructed = False
        super().__init__(params, defaults)
        self._constructed = True
        self._settle()

    # What a subclass declares

    def slots(self, param: Tensor, group: ParamGroup) -> Iterable[Slot]:
        """The state that `rule` keeps for `param`, beside `step`."""
        return ()

    @staticmethod
    def rule(weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
        """Return one parameter's new weight, and a dict of the slots that changed.

        It must modify nothing, and never branch on a tensor's value. `state["step"]`
        counts the parameter's completed steps, from 0.
        """
        raise NotImplementedError("An optimizer must define `rule`, as a staticmethod.")

    def rule_for(self, param: Tensor, group: ParamGroup) -> Rule:
        """The rule for `param`. Override it where parameters get different ones."""
        return Rule(self.rule, self.elementwise)

    def hyperparameters(self, group: ParamGroup) -> dict[str, Any]:
        """What `rule` gets as options. Override it to derive some in the host's precision."""
        return {name: group[name] for name in self.defaults}

    def check_options(self, group: ParamGroup) -> None:
        """Raise a `ValueError` for hyperparameters that make no sense."""

    # What users call

    def preinitialize(self) -> None:
        """Allocate any state that is missing, and move any that its parameter has left behind.

        Construction and `add_param_group` do this. It never resets existing state.
        """
        params = self._params()
        if not self._communicates and params:
            self._backend = local_backend(params[0].device)
        backend, declared = self._backend, {}
        with backend.initializing(), torch.no_grad():
            for group in self.param_groups:
                for param in filter(Tensor.is_floating_point, group["params"]):
                    declared[param] = self._slots_of(param, group)
                    self._lay_out(param, declared[param])
            anchor = params[0] if params else backend.zeros(())
            updates = self._shared_state.get("updates")
            self._shared_state["updates"] = (
                backend.allocate(STEP, anchor) if updates is None else updates.to(anchor.device)
            )
        for departed in self._slots.keys() - declared.keys():
            self.state.pop(departed, None)
        self._slots, self._plan = declared, None
        backend.adopt(self)
        if self._averager is not None:
            self._averager.watch(declared)

    def state_names_to_sparsify(self) -> list[str]:
        """The names of the state that must be zero wherever a weight is pruned."""
        slots = (slot for declared in self._slots.values() for slot in declared.values())
        return list(dict.fromkeys(slot.name for slot in slots if slot.sparse))

    def set_masks(self, masks: Mapping[Any, Tensor]) -> None:
        """Hold weights and their state at zero where `masks`, by parameter or name, are False."""
        set_masks(self, masks)

    def prune(self, sparsity: float | Mapping[Any, float]) -> None:
        """Mask that share of each matrix's entries, smallest in magnitude first."""
        prune(self, sparsity)

    @property
    def step_skipped(self) -> bool:
        """Whether the last `step()` met non-finite gradients, and changed nothing."""
        return self._proceeded is not None and not self._backend.to_host(self._proceeded)

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Add a group, and allocate its state."""
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group must be a dict, not {type(param_group).__name__}.")
        admission.check_group(self, self.defaults | param_group)
        if not isinstance(param_group["params"], Tensor | set):
            admission.separate_names(param_group)
        super().add_param_group(param_group)
        try:
            for param in param_group["params"]:
                admission.check_param(self, param)
        except ValueError:
            self.param_groups.pop()
            raise
        if self._constructed:
            self._settle()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Exchange, unscale, clip and apply the gradients. Returns what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        refuse_scheduler(self, self._backend)
        with torch.no_grad():
            self._backend.run_update(self, self._update)
        self._backend.after_step(self._after_step)
        return loss

    def average_gradients(self) -> None:
        """Average `.grad` over the ranks now, unless `backward()` already has.

        `step()` does this itself. Call it to clip by hand at the end of a short window.
        """
        if self._averager is not None:
            self._averager.ensure_averaged()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, and begin a new window of accumulation."""
        if self._averager is not None:
            self._averager.reset()
        super().zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """The state, in a form that torch's optimizer of the same name can load too."""
        packed = state_dicts.export(self, super().state_dict())
        if self._rates and "samestep" in packed:
            self._rates.show(self.param_groups, packed["samestep"]["updates"])
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Check `state_dict`, then copy it into the existing tensors, by name where it can."""
        state_dict = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        state_dicts.check(self, state_dict).apply()
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> dict[str, Any]:
        transient = (
            "_optimizer_",
            "_plan",
            "_averager",
            "_proceeded",
            "_traced",
            "_canvas",
            "step",
        )
        return {key: value for key, value in vars(self).items() if not key.startswith(transient)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"defaults": {}})  # it would add an option of torch's own
        self.defaults = state["defaults"]
        self._reset_caches()
        self.preinitialize()

    # The order of a step

    def _update(self) -> None:
        self.average_gradients()
        if self._averager is not None:
            self._averager.reset()
        jobs = self._jobs()
        decision = self._decide(jobs)
        self._proceeded = decision.proceed
        if decision.proceed is not None and self._backend.world_size > 1:
            tell_scaler(self, decision.proceed)
        jobs = [job for job in jobs if any(grad is not None for grad in job.grads)]
        if not jobs:
            self._explain_idleness()
            return
        self._apply(jobs, decision)
        for job in jobs:
            job.cohort.count(job.grads, decision.to(job.device))
        self._shared_state["updates"].add_(decision.increment())
        self._has_stepped = True

    def _jobs(self) -> list[Job]:
        options = self._host_options()
        if self._plan is None or not self._plan.is_current(self, options):
            self.preinitialize()
            self._plan = Plan(self, options)
        return self._plan.jobs(options)

    def _decide(self, jobs: list[Job]) -> StepDecision:
        grads = [grad for job in jobs for grad in job.grads if grad is not None]
        if set(map(attrgetter("layout"), grads)) - {torch.strided}:
            raise RuntimeError(SPARSE_GRADIENT)
        if self._masked and self._max_grad_norm is not None:  # pruned entries have no say
            members = (zip(*job.active(), strict=True) for job in jobs)
            grads = [pruned(grad, state) for _, grad, state in chain.from_iterable(members)]
        device = self._shared_state["updates"].device
        return decide(self, grads, device, self._max_grad_norm, self._skip_nonfinite)

    def _apply(self, jobs: list[Job], decision: StepDecision) -> None:
        for job in jobs:
            job.cohort.apply(job.rule, job.grads, job.options, decision.to(job.device))

    def _host_options(self) -> list[HostOptions]:
        options = []
        for index, group in enumerate(self.param_groups):
            if (schedule := self._rates.schedule_of(index, group)) is not None:
                dtype = working_dtype(group["params"][0].dtype) if group["params"] else None
                group = group | {"lr": schedule(self._shared_state["updates"].to(dtype))}
            options.append(HostOptions.split(self.hyperparameters(group), self.static_options))
        return options

    def _after_step(self) -> None:
        if not self._backend.capabilities.retrace:
            self._refuse_host_changes()
        if self._rates:
            updates = self._shared_state["updates"]
            known = updates.device.type == "cpu"
            self._rates.show(self.param_groups, int(updates) if known else self._rates.updates + 1)

    def _refuse_host_changes(self) -> None:
        now = []
        for index, group in enumerate(self.param_groups):
            scheduled = {"lr": 1.0} if self._rates.schedule_of(index, group) else {}
            options = HostOptions.split(
                self.hyperparameters(group | scheduled), self.static_options
            )
            now.append((options.layout, options.plain_values))
        self._traced.require_unchanged(self._backend, now)

    def _explain_idleness(self) -> None:
        left_behind = self._backend.device.type == "cpu" and parameters_may_be_replaced()
        if left_behind and not self._has_stepped and not self._communicates:
            raise RuntimeError(
                "No parameter has a gradient. Moving a model to this process's accelerator "
                "replaces its parameters, so an optimizer built before that holds ones that are "
                "no longer used. Build the optimizer after `backend.prepare(model)`."
            )

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # Asks GradScaler to leave the skip to us, since ranks must agree on it. Otherwise
        # it is better not to: Lightning, for one, will not clip for an optimizer that asks.
        return self._communicates or self._skip_nonfinite

    # Setting up

    def _reset_caches(self) -> None:
        self._plan = self._proceeded = self._averager = None
        self._traced = TracedValues(type(self).__name__)
        if self._backend.world_size > 1 and self._averages_gradients and not self._compresses:
            self._averager = GradientAverager(self._backend, self._window, self._fp16_exchange)

    def _settle(self) -> None:
        for index, group in enumerate(self.param_groups):
            self._rates.schedule_of(index, group)
        claim(self._params(), self)
        if self._backend.world_size > 1:
            admission.require_same_on_all_ranks(self)
        stop_averaging(self._params())  # an earlier optimizer's exchange is no longer wanted
        self.preinitialize()

    def _cohort_entries(self) -> int:
        return sys.maxsize

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _slots_of(self, param: Tensor, group: ParamGroup) -> dict[str, Slot]:
        slots = {STEP.name: STEP}
        for slot in self.slots(param, group):
            if slot.name in slots or slot.name in (REMAINDER.name, MASK.name):
                raise ValueError(f"The slot name {slot.name!r} is taken. Choose another.")
            slots[slot.name] = slot
        if param.dtype != working_dtype(param.dtype):
            slots[REMAINDER.name] = REMAINDER
        if param in self._masked:
            slots[MASK.name] = MASK
        return slots

    def _lay_out(self, param: Tensor, slots: dict[str, Slot]) -> None:
        state = self.state[param]
        for dropped in self._slots.get(param, {}).keys() - slots.keys():
            state.pop(dropped, None)
        for name, slot in slots.items():
            if state.get(name) is None:
                state[name] = self._backend.allocate(slot, param)
            elif (state[name].device, state[name].dtype) != (
                param.device,
                slot.dtype_beside(param),
            ):
                state[name] = state[name].to(param.device, slot.dtype_beside(param))
