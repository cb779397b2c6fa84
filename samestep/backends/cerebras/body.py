"""The body of a loop, under the vendor's tracer."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from typing import Any

import cerebras.pytorch as cstorch
from cerebras.pytorch.core.compile import _global_trace_fn_post_hooks, _global_trace_fn_pre_hooks
from cerebras.pytorch.core.function_mode import CerebrasFunctionMode
from cerebras.pytorch.core.name_scope import ModuleNamesGenerator
from cerebras.pytorch.lib import cerebras_pytorch_lib
from cerebras.pytorch.storage.utils import lazy_tensor_data_wrapper
from cerebras.pytorch.utils.step_closures import RepeatStepClosure, StepClosureContext
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from samestep.backends.cerebras import state
from samestep.backends.cerebras.execution import Execution, plain_copy
from samestep.backends.cerebras.watching import TraceWatch
from samestep.backends.replay.calls import TorchCall
from samestep.backends.replay.stand_ins import StandInBody
from samestep.quirks import wafer, wafer_loops
from samestep.quirks.findings import PortabilityError, ValueNeeded
from samestep.utils.callers import Site, calling_site, raising_site
from samestep.utils.modes import ModeLayer, unseen
from samestep.utils.trees import map_tensors, tensors_in

_STACK = "Stack Trace:|Exception raised from"


class _Dropped(Exception):
    """Ends a trace without the checks that follow one."""


class WaferBody(StandInBody):
    """Enters what `cstorch.trace` does, which would need the body as a function."""

    def __init__(
        self,
        execution: Execution,
        watch: TraceWatch,
        step_optimizer: Callable[[Any, Callable[[], None]], None],
        *args: Any,
    ) -> None:
        super().__init__(*args)
        self._execution, self._trace_watch = execution, watch
        self._step_optimizer, self._tracing, self._keeps = step_optimizer, ModeLayer(), True
        self.device = state.vendor_backend().torch_device

    def carry(self, value: Tensor) -> Tensor:
        with state.vendor_backend().device, unseen():
            tensor = state.carry(value.to(self.device))
        state.library_owned[tensor] = None
        return tensor

    def run_update(self, optimizer: Any, update: Callable[[], None]) -> None:
        if self._is_tracing:
            with RepeatStepClosure():
                self._step_optimizer(optimizer, update)

    @property
    def _is_tracing(self) -> bool:
        return self._execution.number == 0 and not self._execution.has_run

    def _open_step(self, batch: Any) -> None:
        if self._is_tracing:
            self._tracing.enter(self._traced(batch), lowest=True)

    @contextlib.contextmanager
    def _traced(self, batch: Any) -> Iterator[None]:
        def changes_state(site: Site) -> bool:
            return any(call.site == site for call in self.tape.calls[: self.tape.required])

        cerebras_pytorch_lib.is_in_traced_context(True)
        try:
            for hook in _global_trace_fn_pre_hooks.values():
                hook()
            with (
                contextlib.suppress(_Dropped),
                CerebrasFunctionMode(),
                ModuleNamesGenerator(),
                self._trace_watch.loop_body(batch, changes_state),
                register_optimizer_step_post_hook(self._refuse_state),
            ):
                yield
                if not self._keeps:
                    raise _Dropped
            for hook in _global_trace_fn_post_hooks.values():
                hook()
        finally:
            cerebras_pytorch_lib.is_in_traced_context(False)

    def _refuse_state(self, optimizer: Any, args: object, kwargs: object) -> None:
        is_carried = optimizer in self._optimizers or isinstance(optimizer, cstorch.optim.Optimizer)
        if not is_carried and next(tensors_in(optimizer.state), None) is not None:
            self.refuse(wafer_loops.foreign_state(calling_site(), type(optimizer).__name__))

    def _trace(self, call: TorchCall) -> Any:
        with refusing_by_line():
            return super()._trace(call)

    def _end_trace(self, *, keep: bool) -> None:
        self._keeps = keep
        self._tracing.close()

    def _swap(self, tensor: Tensor, other: Tensor) -> None:
        state.vendor_backend().device.functional_tensors.pop(tensor, None)
        super()._swap(tensor, other)

    def _send(self, tensors: Mapping[Hashable, Tensor]) -> None:
        self._execution.send(tensors, always=True)

    def _run_step(self) -> Mapping[Hashable, Tensor]:
        with refusing_by_line():
            self._execution.run_step()
        return self._execution.received

    def _read_batch(self, call: TorchCall) -> Any:
        args, kwargs = map_tensors(self._value_of, (call.args, call.kwargs))
        return call.function(*args, **kwargs)

    def _value_of(self, tensor: Tensor) -> Tensor:
        execution = self._execution
        if self.is_on_host(tensor):
            return tensor
        if self.tape.is_batch(tensor) and not execution.number:
            pairs = zip(tensors_in(execution.batch), tensors_in(execution.first_batch), strict=True)
            return next(value for moved, value in pairs if moved is tensor)
        if self.tape.has_made(tensor) and id(tensor) in execution.results:
            self._run_step()
        elif self.tape.is_batch(tensor):
            raise PortabilityError([wafer.batch_read(calling_site())])
        elif self.is_state(tensor):
            raise PortabilityError([wafer.state_read(calling_site())])
        elif not cerebras_pytorch_lib.has_backend_data(tensor) or self.is_marked:
            unsent = wafer.late_read if self.is_marked else wafer_loops.not_sent
            raise PortabilityError([unsent(calling_site())])
        if not self.computes:
            raise ValueNeeded.at(calling_site())
        if id(tensor) in execution.results:
            return execution.received[id(tensor)]
        return plain_copy(lazy_tensor_data_wrapper(tensor))

    def _call_on_host(self, call: partial[object]) -> None:
        self._run_step()
        StepClosureContext.wrap(super()._call_on_host)(call)  # in which a checkpoint can be read


@contextlib.contextmanager
def refusing_by_line() -> Iterator[None]:
    """Give the tracer's refusal with the program's line, and without its C++ stack."""
    try:
        yield
    except PortabilityError:
        raise
    except RuntimeError as error:
        text = str(error)
        if isinstance(error, NotImplementedError) or re.search(_STACK, text):
            site = calling_site()
        elif text.startswith("Lowering failed"):  # its traceback is from the IR
            site = raising_site(error)
        else:
            raise
        message = re.split(_STACK, text)[0].strip().partition("\n")[0][:200]
        raise PortabilityError([wafer_loops.untraceable(site, message)]) from None
