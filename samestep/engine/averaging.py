"""Averages dense gradients across ranks, in buckets, while `backward()` is still running."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from samestep.backends.base import Backend
from samestep.distributed.buckets import into_buckets, join, split_like
from samestep.distributed.collectives import Pending
from samestep.engine.torch_internals import ids_under_ddp
from samestep.state.slots import working_dtype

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


class _Bucket:
    """Some parameters' gradients in one buffer, followed by the `presence` of each."""

    def __init__(self, params: list[Tensor], dtype: torch.dtype, name: str) -> None:
        self.params, self._name = params, name
        self._entries = sum(param.numel() for param in params)
        self._buffer = torch.empty(
            self._entries + len(params), dtype=dtype, device=params[0].device
        )
        self._views = split_like(self._buffer[: self._entries], params)
        self._pending: Pending | None = None
        self._complete = True

    def start(self, backend: Backend) -> None:
        self.discard()
        flags = []
        for param, view in zip(self.params, self._views, strict=True):
            grad = param.grad
            flags.append(presence(grad))
            if grad is None or is_sparse(grad):
                view.zero_()
            else:  # dividing first keeps an fp16 sum in range
                torch.div(grad.to(working_dtype(grad.dtype)), backend.world_size, out=view)
        self._complete = all(flag == 1 for flag in flags)
        if self._complete:
            self._buffer[self._entries :].fill_(1)
        else:
            self._buffer[self._entries :].copy_(torch.tensor(flags))
        self._pending = backend.sum_in_place(self._buffer, self._name)

    def discard(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.wait()

    def finish(self) -> bool:
        """Write the averages back. Returns whether all gradients were dense on all ranks."""
        assert self._pending is not None
        total, self._pending = self._pending.wait(), None
        means = self._views
        if total is not self._buffer:
            means = split_like(total[: self._entries], self.params)
        # On a GPU a read would stall the host, so the usual case does without.
        unread = self._complete and total.device.type != "cpu"
        flags = [1.0] * len(means) if unread else total[self._entries :].tolist()
        for param, mean, flag in zip(self.params, means, flags, strict=True):
            if flag > 0:
                if param.grad is None:
                    param.grad = torch.empty_like(param)
                param.grad.copy_(mean)
        return not any(map(math.isnan, flags))


class GradientAverager:
    """Leaves the mean over ranks in `.grad` as each window's last `backward()` returns.

    Buckets start in a fixed order, whichever gradients a rank has, so ranks cannot cross.
    """

    def __init__(self, backend: Backend, window: int, fp16: bool) -> None:
        self._backend, self._window, self._fp16 = backend, window, fp16
        self._watched: list[int] | None = None
        self._planned: list[tuple[int, torch.dtype]] | None = None
        self._buckets: list[_Bucket] = []
        self.watch([])
        self.reset()

    def watch(self, params: Iterable[Tensor]) -> None:
        """Average these parameters' gradients, in place of any averager that did so before."""
        params = list(params)
        if (watched := list(map(id, params))) != self._watched:
            self._watched, self._params, self._looked_for_ddp = watched, params, False
            self._name = f"gradients of {len(params)} parameters"
        for param in params:
            if param.requires_grad:
                _hook_of(param).averager = self

    def reset(self) -> None:
        """Begin a new window."""
        self._passes = 0
        self._averaged = self._in_backward = self._repeated = False
        self._dense = True
        self._arrived: set[int] = set()
        self._started = 0

    def ensure_averaged(self) -> None:
        """Exchange now, if the window was short or the gradients were set by hand."""
        if not self._averaged:
            self._plan()
            self._started = 0
            self._exchange()
        if not self._dense:
            self.reset()
            raise RuntimeError(SPARSE_GRADIENT)

    def _on_gradient(self, param: Tensor) -> None:
        if not self._in_backward:
            self._in_backward, self._averaged, self._repeated = True, False, False
            self._passes += 1
            self._arrived, self._started = set(), 0
            self._plan()
            torch.autograd.Variable._execution_engine.queue_callback(self._on_backward_end)
        if self._passes % self._window:
            return
        # Reentrant checkpointing can add to a gradient after its bucket has left.
        self._repeated |= id(param) in self._arrived
        self._arrived.add(id(param))
        while self._started < len(self._buckets):
            bucket = self._buckets[self._started]
            if not all(id(member) in self._arrived for member in reversed(bucket.params)):
                break
            with torch.no_grad():
                bucket.start(self._backend)
            self._started += 1

    def _on_backward_end(self) -> None:
        self._in_backward = False
        if self._passes % self._window == 0:
            if self._repeated:
                self._started = 0
            self._exchange()

    def _plan(self) -> None:
        if not self._looked_for_ddp:  # only now, since the model may be wrapped after all else
            self._looked_for_ddp = True
            self._leave_to_ddp()
        if not self._backend.capabilities.eager:
            return
        # Gradients tend to arrive from the last parameter to the first.
        params = [p for p in reversed(self._params) if p.requires_grad or p.grad is not None]
        if (planned := [(id(param), param.dtype) for param in params]) != self._planned:
            self._planned = planned
            self._buckets = [
                _Bucket(members, self._wire_dtype(members[0]), f"{self._name}, bucket {index}")
                for index, members in enumerate(self._into_buckets(params))
            ]

    def _leave_to_ddp(self) -> None:
        wrapped = ids_under_ddp()
        if not wrapped.isdisjoint(map(id, self._params)):
            self._params = [param for param in self._params if id(param) not in wrapped]
            warnings.warn(
                "DistributedDataParallel already averages these gradients, so the optimizer "
                "does not. Leave out `backend=`, or the wrapper.",
                stacklevel=2,
            )

    @torch.no_grad()
    def _exchange(self) -> None:
        if self._backend.capabilities.eager:
            for bucket in self._buckets[self._started :]:
                bucket.start(self._backend)
            dense = [bucket.finish() for bucket in self._buckets]
            self._dense = all(dense)
        else:
            self._record_exchange()
        self._averaged = True

    def _record_exchange(self) -> None:
        """The same in a recorded graph, where all ranks have gradients for the same parameters."""
        grads = [param.grad for param in self._params if param.grad is not None]
        self._dense = not any(map(is_sparse, grads))
        with self._backend.graph(run=False):
            for index, bucket in enumerate(self._into_buckets(grads) if self._dense else []):
                shares = join([grad.to(working_dtype(grad.dtype)) for grad in bucket])
                shares = (shares / self._backend.world_size).to(self._wire_dtype(bucket[0]))
                total = self._backend.sum_in_place(shares, f"{self._name}, bucket {index}").wait()
                for grad, mean in zip(bucket, split_like(total, bucket), strict=True):
                    grad.copy_(mean)

    def _wire_dtype(self, tensor: Tensor) -> torch.dtype:
        return torch.float16 if self._fp16 else working_dtype(tensor.dtype)

    def _into_buckets(self, tensors: list[Tensor]) -> list[list[Tensor]]:
        return into_buckets(
            tensors, lambda t: t.numel() * self._wire_dtype(t).itemsize, self._wire_dtype
        )


class _Hook:
    """A parameter's one hook. It keeps its averager alive, or ranks would lose it at odd times."""

    averager: GradientAverager | None = None

    def __call__(self, param: Tensor) -> None:
        if self.averager is not None:
            self.averager._on_gradient(param)


def _hook_of(param: Tensor) -> _Hook:
    if (hook := _existing_hook(param)) is None:
        hook = _Hook()
        param.register_post_accumulate_grad_hook(hook)
    return hook


def _existing_hook(param: Tensor) -> _Hook | None:
    hooks = param._post_accumulate_grad_hooks or {}
    return next((hook for hook in hooks.values() if isinstance(hook, _Hook)), None)


def averager_of(param: Tensor) -> GradientAverager | None:
    """The averager that `backward()` calls for `param`, if any."""
    hook = _existing_hook(param)
    return hook.averager if hook else None


def stop_averaging(params: Iterable[Tensor]) -> None:
    """Leave these parameters' gradients as each rank computes them."""
    for param in params:
        if hook := _existing_hook(param):
            hook.averager = None
