"""Measures all gradients together, for clipping and for skipping."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.distributed.buckets import into_buckets
from samestep.engine.fusion.kernel import is_plain
from samestep.engine.fusion.kernels import Kernels, has_kernels
from samestep.engine.precision import norm
from samestep.state.slots import is_dtensor, working_dtype
from samestep.utils.devices import is_accelerator

# Times these, no finite entries have a sum of squares that overflows.
_SHRINK = {torch.float32: 2.0**-90, torch.float64: 2.0**-540}
_AT_ONCE = 1 << 24  # entries


class Gradients(NamedTuple):
    """Those of one set, with their masks if it has any. `fused` is as the keyword."""

    tensors: Sequence[Tensor]
    masks: Sequence[Tensor]
    fused: bool | None


def total_norm(sets: Sequence[Gradients], device: torch.device, shrunk: bool) -> Tensor:
    """The norm of all unpruned entries. If `shrunk`, some number that is finite if they all are."""
    norms = [part.to(device) for it in sets if it.tensors for part in _norms(it, _Norm(shrunk))]
    if not norms:
        return torch.zeros((), device=device)
    joined = torch.cat(norms)
    return joined.sum() if shrunk else norm(joined)


@dataclass(frozen=True)
class _Norm:
    shrunk: bool

    def entries(self, grad: Tensor, mask: Tensor | None = None) -> Tensor:
        grad = grad if mask is None else torch.where(mask, grad, torch.zeros_like(grad))
        grad = grad.to(working_dtype(grad.dtype))
        return grad * _SHRINK[grad.dtype] if self.shrunk else grad

    def __call__(self, *operands: Tensor) -> Tensor:
        return norm(self.entries(*operands))

    def __str__(self) -> str:
        return "The gradients' norm"


def _norms(grads: Gradients, measure: _Norm) -> Iterator[Tensor]:
    """Vectors that hold each gradient's norm."""
    first, required = grads.tensors[0], grads.fused is True
    columns = [list(it) for it in (grads.tensors, grads.masks) if it]
    if grads.fused is not False and is_plain(first) and has_kernels(first.device, required):
        results = Kernels((True,) * len(columns), required).run(measure, columns, [])
        if results is not None:
            yield from results
            return
    rows = list(zip(*columns, strict=True))
    if (is_accelerator(first.device) or first.is_meta) and not is_dtensor(first):
        for some in into_buckets(rows, lambda row: row[0].numel(), len, _AT_ONCE):
            entries = [measure.entries(*row) for row in some]
            yield torch.stack(torch._foreach_norm(entries))  # noqa: SLF001
        return
    norms: list[Any] = [measure(*row) for row in rows]
    # A DTensor's norm is only this rank's part, until it is asked for whole.
    yield torch.stack([it.full_tensor() if is_dtensor(it) else it for it in norms])
