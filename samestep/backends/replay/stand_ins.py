"""A loop's body on a device that replays the first iteration, and so cannot run a later one.

The calls of a later iteration give meta tensors. As a step ends, each tensor that the loop holds
becomes a host tensor with that step's value, so whatever follows is plain torch on the CPU.
"""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from samestep.backends.replay.body import ReplayedBody
from samestep.backends.replay.calls import TorchCall
from samestep.backends.replay.tape import TapedCall, stand_in
from samestep.quirks import wafer_loops
from samestep.quirks.findings import Finding, PortabilityError, ValueNeeded
from samestep.utils.callers import calling_site
from samestep.utils.modes import unseen
from samestep.utils.trees import map_tensors


class Unsent(Tensor):
    """What a step's tensor becomes if the host has no value for it. It still has a shape."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (call := TorchCall.of(func, args, kwargs or {})).is_question:
            cls.refuse()
        with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
            return call.run()

    @staticmethod
    def refuse() -> NoReturn:
        raise PortabilityError([wafer_loops.not_sent(calling_site())])


class Uncomputed(Unsent):
    """The same, on a backend that only lowers."""

    @staticmethod
    def refuse() -> NoReturn:
        raise ValueNeeded.at(calling_site())


class StandInBody(ReplayedBody):
    """Traces the first iteration, and only compares the others with it.

    Attributes:
        device: the one that the loop's tensors seem to be on.
    """

    device: torch.device

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._gradients_after: dict[int, list[tuple[Tensor, Tensor | None]]] = {}
        self._is_sending = False

    @abstractmethod
    def _send(self, tensors: Mapping[Hashable, Tensor]) -> None:
        """Have this step and all later ones send these tensors."""

    @abstractmethod
    def _end_trace(self, *, keep: bool) -> None: ...

    @abstractmethod
    def _run_step(self) -> Mapping[Hashable, Tensor]:
        """Wait for the current step, and give what it has sent."""

    @abstractmethod
    def _value_of(self, tensor: Tensor) -> Tensor:
        """The value of a device tensor that the body's step has not made."""

    def refuse(self, finding: Finding) -> None:
        self.is_astray = True
        raise PortabilityError([finding])

    def is_on_host(self, tensor: Tensor) -> bool:
        with torch._C.DisableTorchFunction():  # noqa: SLF001
            return tensor.is_cpu and not isinstance(tensor, Unsent)

    def destination(self, call: TorchCall) -> str | None:
        if (place := call.place) is None:
            return None
        if isinstance(place, Tensor):
            return "host" if self.is_on_host(place) else "device"
        return "device" if torch.device(place).type == self.device.type else "host"

    def begin(self, batch: Any) -> Any:
        if not (self.tape.is_recording or self.is_marked):
            batch = map_tensors(stand_in, batch)
        return super().begin(batch)

    def _answer(self, call: TorchCall) -> Any:
        if call.name in (".device", ".is_meta") and self._is_stand_in(call.args[0]):
            return self.device if call.name == ".device" else False
        return call.run()

    def _is_stand_in(self, tensor: Tensor) -> bool:
        return self.tape.has_made(tensor) and tensor.is_meta

    def _trace(self, call: TorchCall) -> Any:
        if not (call.is_backward or call.name == ".grad="):
            return call.run()
        leaves = [(leaf, leaf.grad) for leaf in self._gradients.candidates]
        result = call.run()
        given = [(leaf, leaf.grad) for leaf, before in leaves if leaf.grad is not before]
        self._gradients_after[self.tape.position] = given
        return result

    def _repeat(self, call: TorchCall, taped: TapedCall) -> Any:
        for leaf, gradient in self._gradients_after.get(self.tape.position, ()):
            leaf.grad = gradient
        numbers = itertools.count()

        def result(tensor: Tensor) -> Tensor:
            if (argument := taped.returned.get(next(numbers))) is None:
                return stand_in(tensor)
            if call.name == "requires_grad_":
                call.run()
            return call.tensors[argument]

        return map_tensors(result, taped.result)

    def _close_step(self, *, run: bool) -> None:
        self._end_trace(keep=run)
        held = [(tensor, label) for tensor, label in self.tape.held() if not self.is_state(tensor)]
        if run and not self._is_sending:
            self._is_sending = True
            sent = [(tensor, label) for tensor, label in held if self.tape.is_sent(label)]
            self._send({label: self._emptied(tensor) for tensor, label in sent})
        if run:
            values = self._run_step()
            for tensor, label in held:
                if label in values and self.tape.is_sent(label):
                    self._swap(tensor, values[label])
                else:
                    tensor.__class__ = Unsent if self.computes else Uncomputed

    def _run_on_host(self, call: TorchCall) -> Any:
        if call.name == "detach" and self.is_state(call.args[0]):
            return call.run()
        with self.paused():
            for total in call.tensors[:1] if call.is_in_place else ():
                if not (self.is_on_host(total) or self.tape.has_made(total)):
                    self._swap(total, self._on_host(total))  # it stays on the host from now on
            args, kwargs = self._on_host((call.args, call.kwargs))
        if self.destination(call) == "device" and "device" in kwargs:
            kwargs["device"] = "cpu"
        elif self.destination(call) == "device" and not isinstance(args[1], Tensor):
            args = args[0], "cpu", *args[2:]
        return call.function(*args, **kwargs)

    def _on_host(self, values: Any) -> Any:
        def value(tensor: Tensor) -> Tensor:
            if isinstance(tensor, Unsent):
                tensor.refuse()
            return tensor if self.is_on_host(tensor) else self._value_of(tensor)

        return map_tensors(value, values)

    def _call_on_host(self, call: partial[object]) -> None:
        if self.computes:
            args, kwargs = self._on_host((call.args, call.keywords))
            call.func(*args, **kwargs)

    def _swap(self, tensor: Tensor, other: Tensor) -> None:
        """Exchange what two objects stand for. torch's public way refuses weak references."""
        torch._C._swap_tensor_impl(tensor, other)  # noqa: SLF001

    def _emptied(self, tensor: Tensor) -> Tensor:
        """A new object for what `tensor` is now. `tensor` is left with only its shape."""
        with unseen():
            other = stand_in(tensor).detach()
        self._swap(tensor, other)
        return other
