"""Follows the body of a loop whose first iteration is replayed, and finds where its step ends.

The step runs from the batch to the first read of a value, or to the end of the body. The host
runs what follows, on the tensors that the step has sent. A later iteration must make the first
one's calls, as far as the last that changes what is carried.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from samestep._errors import SetupError
from samestep.backends.replay.calls import DETOURS, TorchCall, versions_of
from samestep.backends.replay.gradients import GradientWatch
from samestep.backends.replay.interface import BodyInterface
from samestep.backends.replay.rates import RateFollower
from samestep.backends.replay.tape import TapedCall
from samestep.loop.bodies import current_body
from samestep.loop.interface import Runner
from samestep.quirks import wafer, wafer_loops
from samestep.quirks.findings import VENDORS, Finding, PortabilityError
from samestep.quirks.mends.detours import diverted
from samestep.utils.callers import NOWHERE, Site, calling_site, definition_site
from samestep.utils.modes import ModeLayer
from samestep.utils.torch_internals import memory_id
from samestep.utils.trees import tensors_in


class ReplayedBody(BodyInterface):
    """What `strict` and the wafer share, so that both take and refuse the same loops.

    Args:
        modules: all the prepared models' modules.
        length: gives how many iterations the loop has at most, if that is known.
    """

    def __init__(
        self,
        mending: Callable[[], contextlib.AbstractContextManager[object]],
        modules: Collection[nn.Module],
        optimizers: Collection[Any],
        length: Callable[[], int | None],
        emulates: bool = True,
    ) -> None:
        super().__init__(mending, emulates)
        self._modules, self._optimizers = modules, optimizers
        self._gradients = GradientWatch(self, optimizers)
        self._rates = RateFollower(self, optimizers, length, self._finish_windows)
        self._watch = ModeLayer()
        self._depth = 0  # of calls of prepared modules
        self._is_in_vmap = False
        self._state: set[int] | None = None
        self._host_calls: list[partial[object]] = []
        self._marked_calls: dict[Hashable, Hashable] = {}
        self._marked_count = 0
        self._ended_by: Finding | None = None  # what to blame if the device has more to do
        self._cuts: list[Site] = []  # the reads that came before an update

    # An iteration

    def begin(self, batch: Any) -> Any:
        self.is_astray, self._ended_by, self._cuts = False, None, []
        self._depth = self._marked_count = 0
        self.tape.rewind(batch)
        self._gradients.begin()
        if not self.is_marked:
            self.is_open = True
            self._open_step(batch)
        self._watch.enter(self._watching())
        return super().begin(batch)

    def end(self, *, finished: bool) -> None:
        try:
            # After one refusal, the mends would only report that their work was cut short.
            ignored = [PortabilityError] if self.is_astray and not finished else []
            with contextlib.closing(self._watch), contextlib.suppress(*ignored):
                super().end(finished=finished)
            self._end_iteration(finished)
        finally:
            if self.is_open:  # it was refused
                self.end_step(run=False)

    def _end_iteration(self, finished: bool) -> None:
        tape = self.tape
        is_short = tape.position < tape.required
        if self.is_open and finished:
            if is_short and not self.is_astray:
                self.go_astray(wafer_loops.skipped_call(tape.calls[tape.position].site))
            self.end_step(run=tape.position > 0 or not tape.is_recording)
        elif self.is_open:  # by `break`, or by an exception
            self._finish_windows()
            is_cut = is_short or self.is_astray or self._gradients.are_pending
            self.end_step(run=tape.position > 0 and not is_cut)
        calls, self._host_calls = self._host_calls, []
        for call in calls:  # they came before the first marked step
            self._call_on_host(call)
        self._rates.end_iteration()
        if finished and not self.is_marked:
            self._gradients.end()

    def resume(self) -> None:
        self.is_astray = True  # the inner loop is refused

    def end_step(self, *, run: bool = True) -> None:
        with self.paused():
            if run:
                self._finish_windows()
                self._rates.advance()
            if run and self.tape.is_recording:
                self.tape.seal([(call.args, call.keywords) for call in self._host_calls])
            self.is_open = False
            self._close_step(run=run)
            self.tape.release()
            calls, self._host_calls = self._host_calls, []
            for call in calls if run else ():
                self._call_on_host(call)

    def _finish_windows(self) -> None:
        with self.paused():
            self._gradients.finish_windows()

    @property
    def _is_undecided(self) -> bool:
        """The loop has done nothing on the device so far, and may yet call a marked step."""
        return self.is_open and self.tape.is_recording and not (self.tape.calls or self.is_marked)

    def mark(self) -> None:
        if self._is_undecided:
            calls, self._host_calls = self._host_calls, []
            self.end_step(run=False)
            super().mark()
            self._host_calls = calls
        elif self.is_marked and self.is_open:
            self.end_step()
        elif not self.is_marked and not self.is_open:
            self._go_on(wafer.state_read)

    @contextlib.contextmanager
    def marked_step(self, function: object, arguments: Any) -> Iterator[list[Any]]:
        """Wraps a marked step of a marked loop. Its result goes into the list."""
        number, self._marked_count = self._marked_count, self._marked_count + 1
        key = self.tape.identities(arguments)
        if self._marked_calls.setdefault((function, number), key) != key:
            self.refuse(wafer_loops.other_argument(calling_site()))
        if self._ended_by is not None:
            self.refuse(self._ended_by)
        results: list[Any] = []
        with self.paused():
            yield results
        self.tape.label(results, (function, number))

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        def enter(module: nn.Module, args: object) -> None:
            if module in self._modules and not torch.compiler.is_dynamo_compiling():
                self._depth += 1
                self._gradients.trains |= module.training

        def leave(module: nn.Module, args: object, output: object) -> None:
            if module in self._modules and not torch.compiler.is_dynamo_compiling():
                self._depth = max(self._depth - 1, 0)

        with (
            register_module_forward_pre_hook(enter),
            register_module_forward_hook(leave, always_call=True),
            self._rates.watching(),
            diverted(DETOURS),
            _BodyMode(self),
        ):
            yield

    # What the backend passes on

    def update(self, optimizer: Any, update: Callable[[], None]) -> None:
        """The device's part of `optimizer.step()`."""
        if self._gradients.closes_window(optimizer):
            return
        self._before_training()
        key = self.tape.key("update", id(optimizer))
        self._compare(key)
        self._gradients.before_update(optimizer)
        self.follow_rates(optimizer)
        with self.paused():
            self.run_update(optimizer, update)
        if self.tape.is_recording:
            self.tape.record(key, calling_site(), None, None)
            self.tape.require_all()
        self.tape.advance(None, None)

    def follow_rates(self, optimizer: Any) -> None:
        self._rates.before_update(optimizer)

    def on_host(self, call: partial[object]) -> None:
        """Make `call` once the step has run."""
        if any(map(self.is_state, tensors_in((call.args, call.keywords)))):
            self.refuse(wafer.state_read(calling_site()))
        if self.is_open:
            self._host_calls.append(call)
        else:
            with self.paused():
                self._call_on_host(call)

    def before_state_is_read(self) -> None:
        """A checkpoint is about to be written, which must hold the steps so far and no other."""
        if self._is_undecided:
            self.mark()  # a marked step may follow, and nothing else can
        elif not self.is_marked:
            self.before_read()

    def before_read(self) -> None:
        """End the step, since the host is about to need its results."""
        site, tape = calling_site(), self.tape
        self._ended_by = self._ended_by or wafer_loops.read_before_the_end(site)
        if not self.is_open:
            return
        self._finish_windows()
        if self._gradients.are_pending or tape.position < tape.required:
            self._cuts += [site] if tape.position and self._gradients.are_pending else []
            self.go_astray(wafer_loops.read_before_the_end(site))
        self.end_step()

    def scheduled_rates(self, optimizer: Any) -> Tensor | None:
        return self._rates.of(optimizer)

    def on_option_change(self, error: SetupError) -> None:
        super().on_option_change(error)
        self.refuse(wafer_loops.changed_option(calling_site()))

    def is_state(self, tensor: Tensor) -> bool:
        """Whether `tensor` shares its memory with a weight, a buffer or an optimizer's state."""
        if self._state is None:
            self._state = set(map(memory_id, wafer.carried_by(self._modules, self._optimizers)))
        return memory_id(tensor) in self._state

    # Each call of torch

    def on_call(self, call: TorchCall) -> Any:
        if self._is_in_vmap or torch._C._are_functorch_transforms_active():  # noqa: SLF001
            return self._run_transformed(call)
        if call.name == ".grad=" or (call.name == ".grad" and call.args[0].is_leaf):
            if not self.tape.has_made(call.args[0]):
                return self._gradients.access(call)
        elif call.is_question:
            return self._answer(call)
        on_device = [tensor for tensor in call.tensors if not self.is_on_host(tensor)]
        destination = self.destination(call)
        if not on_device and destination != "device":
            return call.run()
        is_read = bool(on_device) and (call.is_read or destination == "host")
        if self.is_open and (is_read or self._is_for_the_host(call, on_device)):
            if self._depth and is_read:
                return self._read_in_model(call)
            if is_read and self._is_undecided and all(map(self.tape.is_batch, on_device)):
                return self._read_batch(call)
            self.before_read()
        elif call.is_backward:
            self._before_training()
        elif self.is_open and not self.tape.is_recording and not self.is_astray:
            key = self.tape.key(call.name, (call.args, call.kwargs))
            if self.tape.position >= self.tape.required and not self.tape.expects(key):
                self._ended_by = wafer_loops.other_call(calling_site())
                self.end_step()
        if not self.is_open and call.name != "detach" and self._uses_state(on_device):
            if is_read:
                self.refuse(wafer.state_read(calling_site()))
            else:
                self._go_on(wafer_loops.outside_step)
        if self.is_open:
            self._is_in_vmap = call.name == "vmap"
            try:
                return self._run_in_step(call, on_device)
            finally:
                self._is_in_vmap = False
        if any(self.tape.has_made(t) and not self.tape.is_batch(t) for t in on_device):
            self.before_read()  # of a marked step's result
        return self._run_on_host(call)

    def _run_transformed(self, call: TorchCall) -> Any:
        """Inside `vmap`, which is one call, or another transform, whose results have no labels."""
        if self.is_open and not (self._is_in_vmap or self.tape.is_recording):
            self.go_astray(wafer_loops.other_call(calling_site()))
        if self.is_open and not call.is_question:
            plain = [t for t in call.tensors if not is_functorch_wrapped_tensor(t)]
            self._gradients.before_call(call, [], [t for t in plain if not self.tape.has_made(t)])
        return call.run()

    def _uses_state(self, tensors: list[Tensor]) -> bool:
        return any(self.is_state(t) or self._gradients.is_gradient(t) for t in tensors)

    def _is_for_the_host(self, call: TorchCall, on_device: list[Tensor]) -> bool:
        """Whether it changes a host tensor, or adds a result to a total that no step needs."""
        target = call.tensors[0] if call.tensors else None
        if target is None or not call.is_in_place or self._depth or self.tape.has_made(target):
            return False
        if self.is_on_host(target):
            return True
        is_total = call.is_addition and not self.tape.has_met(target)
        return is_total and not self._uses_state(on_device) and not self._gradients.are_pending

    def _run_in_step(self, call: TorchCall, on_device: list[Tensor]) -> Any:
        tape, key = self.tape, self.tape.key(call.name, (call.args, call.kwargs))
        older = [tensor for tensor in on_device if not tape.has_made(tensor)]
        self._gradients.before_call(call, on_device, older)
        if not tape.is_recording:
            taped = self._compare(key)
            result = call.run() if taped is None else self._repeat(call, taped)
        else:
            before = versions_of(on_device)
            result = self._trace(call)
            tape.record(key, calling_site(), call, result)
            versions = zip(on_device, before, versions_of(on_device), strict=True)
            tape.note_changes([tensor for tensor, old, new in versions if old != new])
            if call.is_backward or call.updates_statistics:
                tape.require_all()
            elif self._uses_state(on_device):
                tape.stateful = len(tape.calls)
        if call.is_backward:
            self._gradients.after_backward()
        tape.advance(call, result)
        return result

    def _compare(self, key: Hashable) -> TapedCall | None:
        if self.tape.is_recording or self.is_astray:
            return None
        if (taped := self.tape.expects(key)) is None:
            self.go_astray(wafer_loops.other_call(calling_site()))
        return taped

    @property
    def first_site(self) -> Site:
        return self.tape.calls[0].site if self.tape.calls else NOWHERE

    def _before_training(self) -> None:
        """A backward pass or an update is about to run, which only a step can do."""
        for site in self._cuts:
            self.refuse(wafer_loops.read_before_the_end(site, VENDORS))
        if not self.is_open:
            self._go_on(wafer_loops.outside_step)

    def _go_on(self, finding_at: Callable[[Site], Finding]) -> None:
        """The device has more to do after the step has ended. Refuse that, and judge the rest."""
        blamed = None if self.is_marked else self._ended_by
        self.go_astray(blamed or finding_at(calling_site()))
        self.is_open, self._ended_by = True, None
        self._open_step(None)


def marked_step(
    backend: Runner, function: Callable[..., object], arguments: Any
) -> contextlib.AbstractContextManager[list[Any]]:
    """Wraps each call of a marked step, whose result goes into the list."""
    body = current_body(backend)
    if isinstance(body, ReplayedBody) and body.is_marked and not body.is_paused:
        return body.marked_step(definition_site(function), arguments)
    return contextlib.nullcontext([])


def unwatched(backend: Runner) -> contextlib.AbstractContextManager[object]:
    """The block's calls are the library's own, and no part of a loop's body."""
    body = current_body(backend)
    return body.paused() if isinstance(body, ReplayedBody) else contextlib.nullcontext()


class _BodyMode(TorchFunctionMode):
    def __init__(self, body: ReplayedBody) -> None:
        super().__init__()
        self._body = body

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._body.is_paused:
            return func(*args, **kwargs or {})
        return self._body.on_call(TorchCall.of(func, args, kwargs or {}))
