"""Checks what the host reads during one loop over `batches`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from samestep.backends.strict.tracer import Tracer
from samestep.quirks import wafer
from samestep.quirks.findings import Finding
from samestep.quirks.host_tensors import memory_of
from samestep.utils.callers import Site, calling_site
from samestep.utils.trees import map_tensors, tensors_in


class ReadChecker:
    """Tells the loop's batches, the steps' results and the carried state apart, by their memory."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._iterations = 0
        self._has_stepped = False  # a loop without a step function never runs on a wafer
        self._batch: set[object] = set()
        self._results = WeakTensorKeyDictionary()
        self._read_at_first: set[Site] = set()  # the lines that made those tensors

    def begin_iteration(self, batch: object) -> None:
        self._iterations += 1
        self._batch = set(map(memory_of, tensors_in(batch)))

    def returned(self, result: Any) -> Any:
        """A step's `result`, with the batch's tensors cloned, so that reading them is allowed."""
        self._has_stepped = True
        if any(map(self._is_batch, tensors_in(result))):
            result = map_tensors(lambda t: t.clone() if self._is_batch(t) else t, result)
        self._results.update(dict.fromkeys(tensors_in(result)))
        return result

    def is_result(self, tensor: Tensor) -> bool:
        return tensor in self._results

    def judge(self, values: object, carried: Iterable[Tensor]) -> Iterator[Finding]:
        """What a wafer would refuse of sending the tensors in `values` to the host."""
        in_step = self._tracer.trace is not None  # which makes the read a part of the trace
        others = [tensor for tensor in tensors_in(values) if not self.is_result(tensor)]
        if not (others and (in_step or self._has_stepped)):
            return
        state, is_late = set(map(memory_of, carried)), self._iterations > 1 and not in_step
        for tensor in others:
            _, step, made_at = self._tracer.origin_of(tensor)
            if self._tracer.placement.is_on_host(tensor):
                continue
            if memory_of(tensor) in state:
                yield wafer.state_read(calling_site())
            elif is_late and self._is_batch(tensor):
                yield wafer.batch_read(calling_site())
            elif step is not None and made_at is not None and made_at not in self._read_at_first:
                if is_late:
                    yield wafer.late_read(calling_site())
                else:
                    self._read_at_first.add(made_at)

    def _is_batch(self, tensor: Tensor) -> bool:
        return memory_of(tensor) in self._batch
