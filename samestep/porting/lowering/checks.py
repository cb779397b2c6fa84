"""Finds out, before any update, whether the original would raise in this step."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

import torch
from torch import Tensor

from samestep.porting.ir.graph import Node, in_order
from samestep.porting.ir.routines import Routine, is_pointwise
from samestep.porting.tracing.refusal import Refusal, as_error


class Check:
    """Computes `flags`. Each is 0, or one more than the index in `errors` of one to raise."""

    def __init__(
        self,
        flags: Sequence[Node],
        given: Container[Node],
        float64: bool,
        errors: Sequence[BaseException],
    ) -> None:
        self.flags, self._errors, others = flags, errors, []
        # Parameters that do the same to their own numbers are checked together, as one vector.
        self._alike: dict[Routine, list[list[Node]]] = {}
        for flag in flags:
            if all(node.is_scalar and is_pointwise(node) for node in in_order([flag], given)):
                routine = Routine([flag], given, float64)
                self._alike.setdefault(routine, []).append(routine.inputs)
            else:
                others.append(flag)
        self._others = Routine(others, given, float64)

    def __call__(self, read: Callable[[Node], Tensor], device: torch.device) -> Tensor:
        """The largest flag. `read` gives what is `given`."""
        flags = self._others(lambda index: read(self._others.inputs[index]), device)
        for routine, members in self._alike.items():
            inputs = [
                read(nodes[0]) if len(set(nodes)) == 1 else torch.stack([*map(read, nodes)])
                for nodes in zip(*members, strict=True)
            ]
            flags += routine(inputs.__getitem__, device)
        return torch.cat([flag.reshape(-1).to(torch.int32) for flag in flags]).max()

    def report(self, flag: Tensor, original: type) -> None:
        """Raise the error that a value of the largest flag stands for, if any."""
        if isinstance(error := [None, *self._errors][int(flag)], Refusal):
            raise as_error(error, original)
        if error is not None:
            raise error.with_traceback(None)
