"""Drives the vendor's executor for a wafer, so that a step can end before its loop's body does."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Mapping
from typing import Any

import cerebras.pytorch as cstorch
import torch
from cerebras.pytorch.amp._amp_state import _amp_state, is_cbfloat16_tensor
from cerebras.pytorch.utils.step_closures import RepeatStepClosure
from torch import Tensor

from samestep.backends.cerebras.state import forget_carried, replace_dropped, vendor_backend
from samestep.data import Position
from samestep.data.batch_tree import to_device
from samestep.utils.trees import tensors_in


class Execution:
    """One run on the wafer's device.

    Args:
        after_first: is called once the first step has been lowered.

    Attributes:
        number: the current step's, from 0.
        first_batch: on the host.
        batch: the current step's inputs, which hold no values.
        has_run: the current step has ended.
        is_cut_short: it was left after a step that is not its last, which loses the weights.
        calls: how often it has called each marked step.
        results: what its marked steps have returned, by id.
        received: what it has sent, unless nothing is computed.
    """

    def __init__(self, executor: Any, after_first: Callable[[], None]) -> None:
        self._executor, self._after_first = executor, after_first
        self.number, self.has_run, self._is_whole = 0, False, False
        self.is_cut_short = False
        self.first_batch: Any = None
        self.batch: Any = None
        self.calls: Counter[object] = Counter()
        self.results: dict[int, Tensor] = {}
        self.received: dict[Hashable, Tensor] = {}

    def batches(self, position: Position) -> Generator[Any]:
        """As the executor's own iterator, which would begin each step as it ends the last."""
        executor, vendor = self._executor, vendor_backend()
        try:
            with executor:
                # Its cached half-precision weights would outlast an update in the step, as a GAN's.
                _amp_state.handle._enable_caching = False  # noqa: SLF001
                self.first_batch = next(iter(executor.dataloader))
                for self.number in position.counted(executor.run_context):
                    with vendor.device:  # the vendor's own move misses a `UserDict`
                        moved = to_device(self.first_batch, vendor.torch_device)
                    self.batch, self.has_run = vendor.on_batch_start(moved), False
                    self.results, self.received, self._is_whole = {}, {}, False
                    self.calls.clear()
                    try:
                        yield self.batch
                    except GeneratorExit:  # after which the vendor would drop the weights
                        if self._is_whole and executor.run_context.is_final_step:
                            return
                        self.is_cut_short = self._is_whole or self.number > 0
                        if not (self.is_cut_short or self.has_run):
                            self._return_batch()
                        raise
                    self.run_step()
        finally:
            forget_carried()

    def _return_batch(self) -> None:
        """The program has only looked at its first batch, and may keep it."""
        for moved, value in zip(tensors_in(self.batch), tensors_in(self.first_batch), strict=True):
            vendor_backend().device.functional_tensors.pop(moved, None)
            torch._C._swap_tensor_impl(moved, value.clone())  # noqa: SLF001

    def run_step(self) -> None:
        """End the current step, and wait for what it sends."""
        if not self.has_run:
            self.has_run, self._is_whole = True, False
            replace_dropped()
            vendor_backend().on_batch_end()
            self._is_whole = True
            if self.number == 0:
                self._after_first()

    def send_results(self, result: object) -> None:
        """The first step fixes what a wafer sends, and the loop may ask for `result` later."""
        tensors = {id(t): t for t in tensors_in(result) if t.device.type == "lazy"}
        self.results.update(tensors)
        self.send(tensors, always=False)

    def send(self, tensors: Mapping[Any, Tensor], *, always: bool) -> None:
        """Have this step's values of `tensors` put in `received`, and `always` the later steps'."""
        sent = {key: tensor for key, tensor in tensors.items() if not is_cbfloat16_tensor(tensor)}

        def receive(results: list[Tensor]) -> None:
            self.received.update(zip(sent, map(plain_copy, results), strict=True))

        repeated = RepeatStepClosure() if always else contextlib.nullcontext()
        # The vendor takes a view of each, which it cannot of an ordinary tensor in inference mode.
        with repeated, torch.inference_mode(False), torch.no_grad():
            cstorch.step_closure(receive)(list(sent.values()))


def plain_copy(value: Tensor) -> Tensor:
    """The vendor gives subclasses, which may have no memory of their own."""
    return torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
