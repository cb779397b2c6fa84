"""Records a step as it runs, and reports what no vendor could have recorded.

It takes two of torch's modes. The dispatch mode sees each operation as a vendor would,
those of `backward()` too. Only the function mode sees `.tolist()`, `.data` and `device=`.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.backends.strict.operators import OperatorJudge
from samestep.backends.strict.placement import Placement
from samestep.backends.strict.trace import Operation, StepTrace
from samestep.quirks import operations
from samestep.quirks.findings import CEREBRAS, XLA, Finding
from samestep.quirks.forms import plain_name
from samestep.quirks.host_tensors import HOST_DEVICE, Use, Varying, frozen_input, memory_of
from samestep.quirks.mends.detours import unseen
from samestep.quirks.mends.recomputation import Resumable
from samestep.utils.callers import Site, calling_site
from samestep.utils.ops import named_arguments, op_info
from samestep.utils.torch_internals import decomposition_of, in_backward
from samestep.utils.trees import tensors_in

_READS = {
    "tolist": "`.tolist()`",
    "numpy": "`.numpy()`",
    "__array__": "Giving a tensor to numpy",
    "__repr__": "Printing a tensor",
    "__format__": "Formatting a tensor",
}
_MOVE_OPERANDS = ("copy_", "__getitem__", "__setitem__")
_OVERWRITES = ("copy", "fill", "zero")
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


class Origin(NamedTuple):
    """Where a tensor's memory came from."""

    serial: int
    step: int | None  # the step that made it, if any did
    site: Site | None


class Tracer:
    """Watches the thread that entered it.

    Attributes:
        trace: the step being recorded, if any.
        operators: looks operations up in the table of what the vendors take.
        listener: is called for each operation on the device, with its arguments and its result.
    """

    def __init__(self) -> None:
        self.placement = Placement()
        self.trace: StepTrace | None = None
        self.operators = OperatorJudge()
        self.listener: Callable[[Any, Any, Any, Any], None] | None = None
        self._origins: weakref.WeakKeyDictionary[object, Origin] = weakref.WeakKeyDictionary()
        self._varying = Varying()
        self._moved: list[Use] = []  # older tensors, which may be the host's on a real device
        self._last_run: object = None
        self._serials = itertools.count()
        self._steps = self._pauses = self._thread = 0
        self._calling = ""
        self._uploading = False

    @contextlib.contextmanager
    def recording(self, trace: StepTrace, arguments: list[Tensor]) -> Iterator[None]:
        """Record the block's operations in `trace`."""
        self._steps, self._varying = self._steps + 1, Varying()
        self.trace, self._thread = trace, threading.get_ident()
        moved, self._moved = self._moved, []
        if trace.run is not None and trace.run is self._last_run:
            trace.findings += [frozen_input(use.site) for use in moved if use.is_outdated]
        for tensor in arguments:
            self._made(tensor, None)
        try:
            with self.placing(), _OperationWatcher(self):
                yield
        finally:
            self.trace = None
        self._moved = [use for use in self._moved if not use.is_outdated]  # else the step did that
        self._last_run = trace.run
        trace.finish(alive={origin.serial for origin in self._origins.values()})

    def placing(self) -> contextlib.AbstractContextManager[object]:
        """Learn which of the tensors that the block makes are on the host."""
        return _CallWatcher(self)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The block is the host's own work, and is neither recorded nor judged."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    @property
    def steps(self) -> int:
        """How many it has begun to record."""
        return self._steps

    @property
    def is_paused(self) -> bool:
        return self._pauses > 0

    def origin_of(self, tensor: Tensor) -> Origin:
        memory = memory_of(tensor)
        if memory not in self._origins:
            self._origins[memory] = Origin(next(self._serials), None, None)
        return self._origins[memory]

    def mark_as_old(self, tensor: Tensor) -> None:
        """Stop reporting that `tensor` was made in a step."""
        self._origins[memory_of(tensor)] = self.origin_of(tensor)._replace(step=None)

    def report(self, finding: Finding) -> None:
        """Add a finding to the step being recorded, if there is one."""
        if self.trace is not None:
            self.trace.findings.append(finding)

    # Calls, as Python makes them

    def on_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._pauses:
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        inputs = list(tensors_in((args, kwargs)))
        on_host = [self.placement.is_on_host(tensor) for tensor in inputs]
        if name in ("__get__", "__set__"):
            return self._on_attribute(function, args, on_host)
        asked = self.placement.asked_for(function, args, kwargs)
        if asked == "host" or (asked is None and all(on_host)):
            return self._on_host_call(function, args, kwargs, moved=not all(on_host))

        if name in _READS or (function in _FROM_DATA and self._lists_device_tensors(args)):
            self._read(_READS.get(name, "`torch.tensor` of a list of tensors"), inputs)
            with self.paused():
                return function(*args, **kwargs)
        if any(t in self._varying for t in itertools.compress(inputs, on_host)):
            self.report(frozen_input(calling_site()))
        if self.trace and asked and name == "to" and self.origin_of(args[0]).step is None:
            self._moved.append(Use.of(args[0]))
        if name in ("backward", "grad"):
            self.operators.backward_site = calling_site()
        outer = self._calling, self._uploading
        classes = kwargs.get("num_classes", args[-1]) if name == "one_hot" else 0
        counts_classes = isinstance(classes, Tensor) or classes < 0  # as a vendor's would
        self._calling = "item" if counts_classes else name
        self._uploading = asked == "device" or function in _FROM_DATA or name in _MOVE_OPERANDS
        try:
            result = function(*args, **kwargs)
            if asked == "device" and any(map(self.placement.is_on_host, tensors_in(result))):
                result = result.clone()  # the CPU had nothing to move
            return result
        finally:
            self._calling, self._uploading = outer

    def _lists_device_tensors(self, args: tuple[Any, ...]) -> bool:
        lists = [arg for arg in args if isinstance(arg, list | tuple)]
        return not all(map(self.placement.is_on_host, tensors_in(lists)))

    def _on_attribute(self, function: Any, args: tuple[Any, ...], on_host: list[bool]) -> Any:
        attribute = getattr(function.__self__, "__name__", "")
        if attribute == "device" and on_host[0]:
            return HOST_DEVICE
        if (attribute, function.__name__) == ("data", "__get__") and isinstance(args[0], Parameter):
            self._judge([operations.GENERAL["data"]], calling_site())
        with self.paused() if on_host[0] else contextlib.nullcontext():
            return function(*args)

    def _on_host_call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, moved: bool
    ) -> Any:
        copied = moved and (function in (Tensor.cpu, Tensor.to, Tensor.type_as, *_FROM_DATA))
        if copied:
            self._read("A move to the CPU", list(tensors_in(args)))
        with self.paused():
            result = self._varying.call(function, args, kwargs)
            result = result.clone() if copied else result
        self.placement.put_on_host(result)
        return result

    # Operations, as a vendor would get them

    def on_operation(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # `from_numpy` passes no function mode, and nor must the operation that it makes.
        with unseen() if op is torch.ops.aten.lift_fresh.default else contextlib.nullcontext():
            result = op(*args, **kwargs)
        trace = self.trace
        if trace is None or threading.get_ident() != self._thread or op.namespace == "profiler":
            return result
        with torch._C.DisableTorchFunction():  # noqa: SLF001
            name, inputs = plain_name(op), list(tensors_in((args, kwargs)))
            site = None if self._pauses else calling_site()
            # `torch.tensor` hands over what it has made, as if it were an input.
            old = set() if name == "lift_fresh" else set(map(memory_of, inputs))
            for tensor in tensors_in(result):
                if memory_of(tensor) not in old:
                    self._made(tensor, site)
            if site is None:
                trace.needed.update(self.origin_of(tensor).serial for tensor in inputs)
                return result
            if name == "lift_fresh" and not self._calling:  # `from_numpy`, which no mode sees
                self.placement.put_on_host(result)
                return result
            if name in operations.READS:
                if not self.operators.is_derived(site):
                    self._on_value(name, inputs)
                return result
            named = named_arguments(op, args, kwargs)
            self._judge(self.operators.troubles(op, named, result, self._calling, site), site)
            if name not in ("detach", "alias"):  # autograd adds these as it pleases
                # A backward pass only repeats what the forward pass did with the host's tensors.
                on_host = () if in_backward() else filter(self.placement.is_on_host, inputs)
                if not self._uploading and any(tensor.ndim for tensor in on_host):
                    self._judge([operations.GENERAL["host tensor"]], site)
                trace.operations.append(self._describe(trace, op, named, result, site))
            if self.listener is not None:
                self.listener(op, args, kwargs, result)
        return result

    def _on_value(self, name: str, inputs: list[Tensor]) -> None:
        if not all(map(self.placement.is_on_host, inputs)) and self._calling != "one_hot":
            wordings = operations.READS[name]
            self._read(wordings.get(self._calling, wordings[""]), inputs)

    def _made(self, tensor: Tensor, site: Site | None) -> None:
        self._origins[memory_of(tensor)] = Origin(next(self._serials), self._steps, site)

    def _describe(
        self, trace: StepTrace, op: Any, named: dict[str, Any], result: object, site: Site
    ) -> Operation:
        name = plain_name(op)
        numbers: list[Hashable] = []
        tables: list[Hashable] = []
        origins: list[Origin] = []

        def describe(value: Any, is_data: bool) -> Hashable:
            if isinstance(value, list | tuple):
                return tuple(describe(item, is_data) for item in value)
            if isinstance(value, Tensor):
                if name == "lift_fresh" or self.placement.is_on_host(value):
                    (tables if value.ndim else numbers).append(_contents(value))
                else:
                    origins.append(self.origin_of(value))
                return value.shape, value.dtype
            if is_data and isinstance(value, int | float):
                numbers.append(value if value == value else "nan")
                return None
            return "a generator" if isinstance(value, torch.Generator) else str(value)

        arguments = operations.data_arguments(op).items()
        form = tuple(describe(named.get(key), is_data) for key, is_data in arguments)
        targets = [named.get(key) for key in op_info(op).written]
        modified = [self.origin_of(tensor).serial for tensor in tensors_in(targets)]
        trace.modified.update(modified)
        for serial, step, made_at in origins:
            if step is None:
                trace.overwritten.setdefault(serial, name in _OVERWRITES and serial in modified)
                if serial in modified:
                    trace.updated.setdefault(serial, site)
            if step not in (None, self._steps) and made_at is not None and trace.replayed:
                trace.findings.append(_left_over(made_at))
        return Operation(
            name,
            site,
            form,
            tuple(numbers),
            reads=tuple(origin.serial for origin in origins),
            writes=(*modified, *(self.origin_of(tensor).serial for tensor in tensors_in(result))),
            # Under TorchScript no call is seen: it makes tensors, and Python picks none.
            kept=tuple(serial for serial, step, _ in origins if step is None and self._calling),
            after_read=trace.host_reads > 0,
            tables=tuple(tables),
        )

    def _judge(self, troubles: list[operations.Trouble], site: Site) -> None:
        if self.trace is None:
            return
        for trouble in troubles:
            self.report(trouble.finding(site))
            self.trace.host_reads += trouble.verdicts.get(XLA) == "slow"

    def _read(self, how: str, tensors: list[Tensor]) -> None:
        if self.trace is None:
            return
        self.trace.needed.update(self.origin_of(tensor).serial for tensor in tensors)
        self.trace.host_reads += 1
        reason = (
            f"{how} takes a value to the host. XLA must stop and run its graph so far, "
            "and the wafer's tracer has no value to give."
        )
        fix = operations.STAY_A_TENSOR
        self.trace.findings.append(Finding("host-read", *calling_site(), reason, fix))


def _left_over(site: Site) -> Finding:
    reason = (
        "A tensor made here is used by a later step, but a wafer carries only the state "
        "that exists before the first."
    )
    fix = "Allocate it beforehand, as optimizer state or a buffer, and update it with `copy_`."
    return Finding("late-state", *site, reason, fix, (CEREBRAS,))


def _contents(tensor: Tensor) -> Hashable:
    flat = tensor.detach().reshape(-1).clone()
    if tensor.ndim == 0 and not flat.isnan():
        return flat.item()
    return f"a host tensor ({hash(flat.view(torch.uint8).numpy().tobytes()):x})"


class _CallWatcher(Resumable):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._tracer.on_call(func, args, kwargs or {})


class _OperationWatcher(TorchDispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if parts := decomposition_of(func):  # as it is outside inference mode, and on a vendor
            with self:
                return parts(*args, **kwargs or {})
        return self._tracer.on_operation(func, args, kwargs or {})
