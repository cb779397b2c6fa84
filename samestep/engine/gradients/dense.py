"""Moves dense gradients between the ranks, in buckets that are sent while `backward()` runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from samestep.backends.base import Backend
from samestep.distributed.buckets import into_buckets, send, split_like
from samestep.distributed.collectives import Pending
from samestep.state.slots import working_dtype
from samestep.utils.torch_internals import version_of

SPARSE_GRADIENT = (
    "A gradient is sparse, and samestep's optimizers take only dense ones. "
    "Use `sparse=False` in the embedding, or torch.optim.SparseAdam for it."
)


def is_sparse(grad: Tensor | None) -> bool:
    """Whether `grad` is there, in a layout that no rule can use."""
    return grad is not None and grad.layout is not torch.strided


def presence(grad: Tensor | None) -> float:
    """A flag whose sum tells whether any rank has a gradient, and is NaN if one is sparse."""
    return 0.0 if grad is None else math.nan if is_sparse(grad) else 1.0


class Stamp(NamedTuple):
    """A parameter's gradient and its version, by which a later change shows."""

    grad: Tensor | None
    version: int

    @classmethod
    def of(cls, param: Tensor) -> Stamp:
        grad = param.grad
        return cls(grad, 0 if grad is None else version_of(grad))

    def is_outdated(self) -> bool:
        """Whether that tensor has been changed in place since."""
        return self.grad is not None and version_of(self.grad) != self.version

    def holds_for(self, param: Tensor) -> bool:
        """Whether nothing has touched the gradient since."""
        return param.grad is self.grad and not self.is_outdated()


def average_sparse(backend: Backend, params: Sequence[Tensor]) -> None:
    """Average gradients that are sparse on some rank. The mean has the rows that any rank has."""
    for param in params:
        grad, used = param.grad, backend.zeros(param.shape[:1])
        if grad is not None:
            used[grad.to_sparse().coalesce().indices()[0]] = 1
        rows = backend.all_reduce(used, name="rows of a sparse gradient").nonzero().T
        own = torch.zeros_like(param) if grad is None else grad.to_dense()
        mean = backend.all_reduce(own[rows[0]], "mean", name="a sparse gradient")
        param.grad = torch.sparse_coo_tensor(rows, mean, param.shape, check_invariants=False)


class GradientBuckets:
    """All-reduces gradients. Buckets start in a fixed order, so all ranks' collectives match."""

    def __init__(self, backend: Backend, fp16: bool) -> None:
        self._backend, self._fp16 = backend, fp16
        self._params: Sequence[Tensor] = ()
        self._planned: object = None
        self._buckets: list[Bucket] = []
        self._arrived: set[int] = set()
        self._started = 0

    def begin(self, params: Sequence[Tensor]) -> None:
        """Prepare to exchange these parameters' gradients, and drop any unfinished exchange."""
        for bucket in self._buckets:
            bucket.discard()
        self._params, self._arrived, self._started = params, set(), 0
        if not self._backend.capabilities.eager:
            return
        # Gradients tend to arrive from the last parameter to the first.
        live = [p for p in reversed(params) if p.requires_grad or p.grad is not None]
        if (planned := [(id(p), p.dtype, p.shape) for p in live]) != self._planned:
            runs = into_buckets(
                live, lambda p: p.numel() * self._wire_dtype(p).itemsize, self._wire_dtype
            )
            self._planned = planned
            self._buckets = [
                self._bucket(members, f"{self._name}, bucket {index}")
                for index, members in enumerate(runs)
            ]

    def arrive(self, param: Tensor) -> None:
        """Start the buckets that `param`'s gradient completes."""
        self._arrived.add(id(param))
        while self._started < len(self._buckets):
            bucket = self._buckets[self._started]
            if not all(id(member) in self._arrived for member in reversed(bucket.params)):
                break
            bucket.start()
            self._started += 1

    @torch.no_grad()
    def finish(self) -> list[Tensor]:
        """Leave the means in `.grad`. Returns the parameters that have none, being sparse."""
        if not self._backend.capabilities.eager:
            if not (sparse := [param for param in self._params if is_sparse(param.grad)]):
                self._record()
            return sparse
        # Reentrant checkpointing can add to a gradient after its bucket was sent.
        outdated = [bucket for bucket in self._buckets[: self._started] if bucket.is_outdated()]
        for bucket in self._buckets[self._started :] + outdated:
            bucket.start()
        return [param for bucket in self._buckets for param in bucket.finish()]

    def _bucket(self, params: list[Tensor], name: str) -> Bucket:
        buffer = _MeanBuffer(params, self._backend, self._wire_dtype(params[0]), name)
        return Bucket(params, buffer.send, buffer.deliver)

    def _record(self) -> None:
        """Average within a recorded graph, where all ranks have the same gradients present."""
        backend, grads = self._backend, [p.grad for p in self._params if p.grad is not None]
        with backend.graph(run=False):
            sent = [_divided(grad, backend).to(self._wire_dtype(grad)) for grad in grads]
            means = send(sent, lambda flat, _, name: backend.sum_in_place(flat, name), self._name)
            for grad, mean in zip(grads, means, strict=True):
                grad.copy_(mean)

    @property
    def _name(self) -> str:
        return f"gradients of {len(self._params)} parameters"

    def _wire_dtype(self, tensor: Tensor) -> torch.dtype:
        return torch.float16 if self._fp16 else working_dtype(tensor.dtype)


def _divided(grad: Tensor, backend: Backend, out: Tensor | None = None) -> Tensor:
    # Dividing first keeps an fp16 sum in range.
    return torch.div(grad.to(working_dtype(grad.dtype)), backend.world_size, out=out)


class Bucket:
    """Some parameters' gradients in transit, followed by a `presence` flag for each.

    `send(flags, complete)` starts their sum, and `deliver(total, flags)` takes its result.
    """

    def __init__(
        self, params: list[Tensor], send: Callable[..., Pending], deliver: Callable[..., None]
    ) -> None:
        self.params, self._send, self._deliver = params, send, deliver
        self._pending: Pending | None = None
        self._stamps: list[Stamp] = []
        self._complete = True  # every parameter has a dense gradient

    @torch.no_grad()
    def start(self) -> None:
        self.discard()
        self._stamps = list(map(Stamp.of, self.params))
        flags = [presence(stamp.grad) for stamp in self._stamps]
        self._complete = all(flag == 1 for flag in flags)
        self._pending = self._send(flags, self._complete)

    def is_outdated(self) -> bool:
        return not all(map(Stamp.holds_for, self._stamps, self.params))

    def discard(self) -> None:
        pending, self._pending, self._stamps = self._pending, None, []
        if pending is not None:
            pending.wait()

    def finish(self) -> list[Tensor]:
        """Deliver the averages. Returns the parameters whose gradient is sparse on any rank."""
        assert self._pending is not None
        pending, self._pending, self._stamps = self._pending, None, []
        total, count = pending.wait(), len(self.params)
        # On a GPU a read would stall the host, so the usual case does without.
        unread = self._complete and total.device.type != "cpu"
        flags = [1.0] * count if unread else total[-count:].cpu().tolist()
        self._deliver(total, flags)
        return [param for param, flag in zip(self.params, flags, strict=True) if math.isnan(flag)]


class _MeanBuffer:
    """The persistent buffer in which one bucket is all-reduced, before it is copied to `.grad`."""

    def __init__(
        self, params: list[Tensor], backend: Backend, dtype: torch.dtype, name: str
    ) -> None:
        self._params, self._backend, self._name = params, backend, name
        self._size = sum(param.numel() for param in params)
        self._buffer = torch.empty(self._size + len(params), dtype=dtype, device=params[0].device)
        self._views = split_like(self._buffer[: self._size], params)

    def send(self, flags: list[float], complete: bool) -> Pending:
        for param, flag, view in zip(self._params, flags, self._views, strict=True):
            if flag == 1 and (grad := param.grad) is not None:
                _divided(grad, self._backend, out=view)
            else:
                view.zero_()
        if complete:
            self._buffer[self._size :].fill_(1)
        else:
            self._buffer[self._size :].copy_(torch.tensor(flags))
        return self._backend.sum_in_place(self._buffer, self._name)

    def deliver(self, total: Tensor, flags: list[float]) -> None:
        means = self._views
        if total is not self._buffer:
            means = split_like(total[: self._size], self._params)
        for param, mean, flag in zip(self._params, means, flags, strict=True):
            if flag > 0:
                if param.grad is None or param.grad.is_inference():
                    param.grad = torch.empty_like(param)
                param.grad.copy_(mean)
