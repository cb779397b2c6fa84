"""Keeps the replicas of a prepared model equal, whichever optimizer steps it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from samestep.backends.base import Backend
from samestep.distributed import replicas
from samestep.distributed.objects import all_gather_json
from samestep.engine.config import StepConfig, can_read_values
from samestep.engine.gradients import ddp
from samestep.engine.gradients.averaging import (
    GradientAverager,
    can_have_gradient,
    existing_hook,
    hook_of,
)
from samestep.engine.gradients.dense import GradientBuckets, average_sparse
from samestep.engine.gradients.divergence import ReplicaCheck
from samestep.loop import runner
from samestep.loop.loop_state import models_of
from samestep.state.slots import is_dtensor
from samestep.utils import torch_internals

#: For each module, the averager of the latest `prepare`, or False if its replicas are to differ.
_prepared = WeakIdKeyDictionary()
_averagers: weakref.WeakSet[ModelAverager] = weakref.WeakSet()
_counts: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)  # ranks may be threads
_thread = threading.local()


class ModelAverager(GradientAverager):
    """Averages the gradients that no optimizer of ours does, and shares rank 0's buffers."""

    def __init__(self, backend: Backend, model: nn.Module) -> None:
        self.config = StepConfig(backend, communicates=True)
        super().__init__(self.config, self.unowned)
        self._warns_of_ddp = False
        self.number = next(_counts[backend.rank])
        self._module_refs = list(map(weakref.ref, model.modules()))
        self._survivors: list[weakref.ref[Tensor]] = []
        self._buffers = replicas.SharedBuffers(backend, can_read_values(backend))
        self._check = ReplicaCheck(self.config, "`average_gradients=False` to `prepare`")
        self._stepped: set[int] = set()  # the optimizers that have stepped since the last exchange
        self._unused: dict[Tensor, Tensor | None] = {}  # the means that none of them has used
        weakref.finalize(model, self._outlive_model)

    def take_over(self, params: Iterable[Tensor]) -> None:
        self._hooked |= {id(param): param for param in params}

    def share_buffers(self, anew: bool = False) -> None:
        """Give every rank the buffers of rank 0."""
        with self._backend.graph(run=anew), torch_internals.without_subclasses():
            self._buffers.share(self._modules, anew)

    def before_step(self, optimizer: object, params: list[Tensor]) -> None:
        """An optimizer that does not communicate is about to step `params`."""
        if torch_internals.in_backward():  # from a hook, where only these are complete
            ours = set(self._params or self.unowned())
            buckets = GradientBuckets(self._backend, fp16=False)
            buckets.begin([param for param in params if param in ours])
            average_sparse(self._backend, buckets.finish())
            return
        replaced = [p for p in params if self._unused.pop(p, p.grad) is not p.grad]
        if replaced or not self._stepped or id(optimizer) in self._stepped:
            with self._backend.graph():
                self.ensure_averaged()
                self._stepped = set()
                self._unused = {param: param.grad for param in set(self._params) - set(params)}
                self.reset()
                groups = [{"params": [param for param in self._params if param.requires_grad]}]
                if groups[0]["params"] and self._check.count_step():
                    self._backend.on_host(lambda: self._check.require_equal(groups, ()))
        self._stepped.add(id(optimizer))

    def unowned(self) -> list[Tensor]:
        """Its parameters that no optimizer of ours has, with any that have joined the model."""
        own = (p for module in self._modules() for p in module._parameters.values())  # noqa: SLF001
        params = []
        for param in (*own, *(ref() for ref in self._survivors)):
            if param is not None and (id(param) in self._hooked or _is_replicated(param)):
                if (hook := hook_of(param)).fallback is None:
                    hook.fallback = self
                if hook.fallback is self and hook.owner is None:
                    params.append(param)
        return params

    def _modules(self) -> list[nn.Module]:
        root = self._module_refs[0]()
        modules = (ref() for ref in self._module_refs) if root is None else root.modules()
        return [
            module
            for module in modules
            if module is not None and _prepared.setdefault(module, self) is self
            if not torch_internals.is_under_fsdp(module)
        ]

    def _begin_pass(self, first: Tensor) -> None:
        self._stepped, self._unused = set(), {}
        super()._begin_pass(first)

    def _averaged_elsewhere(self, first: Tensor) -> set[int]:
        claimed = super()._averaged_elsewhere(first)
        if torch_internals.has_accumulator_hook(first):  # as Horovod's DistributedOptimizer has
            claimed |= set(map(id, filter(torch_internals.has_accumulator_hook, self.unowned())))
        return claimed

    def _exchange(self) -> None:
        super()._exchange()
        average_sparse(self._backend, self._sparse)
        self._sparse = []

    def _outlive_model(self) -> None:
        """Hold the parameters weakly, since Python cannot collect a cycle through their hooks."""
        if not self._running:
            self._survivors = list(map(weakref.ref, self._hooked.values()))
            self._hooked, self._given, self._unused, self._params = {}, {}, {}, []
            self._buckets = GradientBuckets(self._backend, fp16=False)


def backend_of(params: list[Tensor]) -> Backend | None:
    """The backend that keeps the replicas of these parameters equal, if one has prepared them."""
    averagers = (hook.fallback for hook in map(existing_hook, params) if hook and hook.fallback)
    return next((averager.config.backend for averager in averagers), None)


@contextlib.contextmanager
def without_averaging() -> Iterator[None]:
    """Within this, a step that this thread takes is a trial: nothing is averaged or checked."""
    before, _thread.without_averaging = getattr(_thread, "without_averaging", False), True
    try:
        yield
    finally:
        _thread.without_averaging = before


def _is_replicated(param: Tensor) -> bool:
    return not (is_dtensor(param) or nn.parameter.is_lazy(param)) and can_have_gradient(param)


def _prepare(backend: Backend, model: nn.Module, average_gradients: bool) -> None:
    averager = average_gradients and ModelAverager(backend, model)
    for module in model.modules():
        _prepared[module] = averager
    params = list(filter(_is_replicated, model.parameters()))
    for param in params:
        hook_of(param).fallback = averager
    if averager:
        averager.take_over(params)
        ddp.end_claims(set(map(id, params)))
        _averagers.add(averager)
        _watch_torch()


def _before_evaluation(backend: Backend) -> None:
    """A forward pass with no backward may have changed buffers since the last exchange."""
    averagers = {a.number: a for a in map(_prepared.get, models_of(backend)) if a}
    first, *others = all_gather_json(backend, list(averagers), "prepared models")
    for number in sorted(set(first).intersection(*others)):  # a rank may have dropped one
        averagers[number].share_buffers(anew=True)


@functools.cache
def _watch_torch() -> None:
    register_optimizer_step_pre_hook(_before_any_step)
    all_modules.register_module_parameter_registration_hook(_on_joining)
    all_modules.register_module_module_registration_hook(_on_joining)


def _on_joining(parent: nn.Module, name: str, new: nn.Module | Tensor | None) -> None:
    """Hook a new submodule at once, since its first backward may reach no other parameter."""
    if new is None or torch.compiler.is_compiling() or not (averager := _prepared.get(parent)):
        return
    for module in new.modules() if isinstance(new, nn.Module) else [parent]:
        if _prepared.get(module, averager) is averager and not torch_internals.is_under_fsdp(
            module
        ):
            params = [new] if isinstance(new, Tensor) else module.parameters(recurse=False)
            for hook in map(hook_of, filter(_is_replicated, params)):
                hook.fallback = averager if hook.fallback is None else hook.fallback


@torch_internals.hidden_from_dynamo
def _before_any_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    """Average what `backward()` has not, such as gradients that were set or edited by hand."""
    if (config := getattr(optimizer, "step_config", None)) and config.backend.world_size > 1:
        return None
    if getattr(_thread, "without_averaging", False) or not (averagers := _averagers_for(optimizer)):
        return None

    def average() -> None:
        for averager, params in averagers.items():
            averager.before_step(optimizer, params)

    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return average()
    declared = inspect.signature(optimizer.step).parameters.get("closure")

    def averaging_closure() -> Any:
        loss = closure()
        average()
        if loss is None or declared is None or declared.default is not declared.empty:
            return loss
        backend = next(iter(averagers)).config.backend  # a line search branches on the loss
        return backend.all_reduce(torch.as_tensor(loss, device=backend.device), "mean", name="loss")

    if len(args) > 1:
        return (args[0], averaging_closure, *args[2:]), kwargs
    return args, kwargs | {"closure": averaging_closure}


def _averagers_for(optimizer: Any) -> dict[ModelAverager, list[Tensor]]:
    groups, averagers = optimizer.param_groups, dict[ModelAverager, list[Tensor]]()
    params = [param for group in groups for param in group["params"]] if _averagers else []
    if any(existing_hook(param) is None and _is_replicated(param) for param in params):
        for averager in list(_averagers):
            averager.unowned()  # which adopts new parameters
    for param, hook in zip(params, map(existing_hook, params), strict=True):
        if hook and hook.fallback and isinstance(hook.owner, weakref.ref):
            exchanger = hook.owner()  # a wrapper shares its groups, and a successor does not
            if exchanger is None or exchanger.param_groups[0] is not groups[0]:
                hook.owner = None
        if hook and hook.fallback and hook.owner is None:
            averagers.setdefault(hook.fallback, []).append(param)
    return averagers


runner.after_prepare.append(_prepare)
runner.before_evaluation.append(_before_evaluation)
