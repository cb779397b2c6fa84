"""Gives each rank its part of the mean gradient, and all of it to whoever uses `.grad`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samestep.distributed.buckets import into_buckets, send_in_turn
from samestep.distributed.collectives import Pending, all_to_all, has_all_to_all, sum_scatter
from samestep.distributed.fingerprints import uncounted
from samestep.distributed.transport import as_bytes
from samestep.engine.config import StepConfig
from samestep.engine.gradients import watched
from samestep.engine.gradients.averaging import GradientAverager
from samestep.engine.gradients.dense import Bucket, GradientBuckets, Stamp, presence
from samestep.engine.sharding.messages import InFlight, messages
from samestep.state.flat_sharding import FlatSharding, joined
from samestep.state.slots import working_dtype
from samestep.utils import torch_internals


class GradientScatterer(GradientAverager):
    """Reduce-scatters during `backward()`, and leaves this rank's own `.grad` guarded."""

    _buckets: _ScatteredBuckets

    def __init__(
        self, config: StepConfig, source: Callable[[], list[Tensor] | None], division: FlatSharding
    ) -> None:
        super().__init__(config, source)
        self._buckets = _ScatteredBuckets(config, division)

    @torch.no_grad()
    def ensure_averaged(self, asked: bool = False) -> None:
        if not (parts := self.parts(asked)):
            return
        backend, params = self._backend, list(parts)

        def gather(flat: Tensor, _: object, name: str) -> Pending:
            return backend.all_gather_async(flat, name=name)

        with backend.graph(run=False):
            for place, rows in send_in_turn(list(parts.values()), gather, "mean gradients"):
                grad: Any = params[place].grad
                grad.copy_(joined(rows, grad.shape))
        self._local = False
        self._stamps = {id(param): Stamp.of(param) for param in self._params}

    def parts(self, asked: bool = False) -> dict[Tensor, Tensor]:
        """This rank's part of each mean that is not whole in `.grad`. Call it once a step."""
        self._settle(asked)
        return self._buckets.take()

    def _exchange(self) -> None:
        super()._exchange()
        self._local = True

    @contextlib.contextmanager
    def _on_use(self, name: str, used: list[Tensor], args: Any) -> Iterator[None]:
        if name != watched.UNSCALE or not self._averaged:
            with super()._on_use(name, used, args):
                yield
            return
        # A scaler's check and factor can be applied to the parts, so it needs no whole mean.
        (_, found_inf, factor), ids = args, set(map(id, used))
        with torch_internals.without_subclasses():
            params = [p for p in self._buckets.parts if id(p.grad) in ids]
            current = [p for p in params if self._stamps[id(p)].holds_for(p)]
        getattr(torch, name)([self._buckets.parts[p] for p in params], found_inf, factor)
        yield
        with uncounted(self._backend), torch_internals.without_subclasses():
            found_inf.copy_(self._backend.all_reduce(found_inf, "max", name="overflow check"))
            self._stamps |= {id(param): Stamp.of(param) for param in current}


class _ScatteredBuckets(GradientBuckets):
    def __init__(self, config: StepConfig, division: FlatSharding) -> None:
        super().__init__(config.backend, config.fp16_exchange)
        self._division, self._in_flight = division, InFlight()
        self.parts: dict[Tensor, Tensor] = {}

    def begin(self, params: Sequence[Tensor]) -> None:
        super().begin(params)
        self.take()

    def take(self) -> dict[Tensor, Tensor]:
        """The last exchange's results, which it then forgets."""
        parts, self.parts = self.parts, {}
        return parts

    def _bucket(self, params: list[Tensor], name: str) -> Bucket:
        length = sum(self._division.length(param.numel()) + 1 for param in params)
        total = params[0].new_empty(length, dtype=self._wire_dtype(params[0]))
        return _ScatteredBucket(params, partial(self._send, params, name, total), self._keep)

    def _record(self) -> None:
        params = [param for param in self._params if param.grad is not None]
        runs = into_buckets(params, lambda p: p.numel() * p.element_size(), self._wire_dtype)
        with self._backend.graph(run=False):
            for index, members in enumerate(runs):
                name, dtype = f"{self._name}, bucket {index}", self._wire_dtype(members[0])
                total = self._scatter(self._columns(members), dtype, name).wait()
                self._keep(members, total, [1.0] * len(members))

    def _columns(self, params: list[Tensor]) -> list[Tensor]:
        """Of each gradient, a row for each rank."""
        grads: list[Any] = [
            p.grad if presence(p.grad) == 1 else torch.zeros_like(p) for p in params
        ]
        return list(map(self._division.rows, grads))

    def _scatter(self, columns: list[Tensor], dtype: torch.dtype, name: str) -> Pending:
        wide = [it.to(working_dtype(columns[0].dtype)) for it in columns]
        ranks = self._division.ranks  # dividing first keeps an fp16 sum in range
        rows = wide[0] / ranks if len(wide) == 1 else torch.cat(wide, dim=1).div_(ranks)
        return sum_scatter(self._backend, rows.to(dtype).reshape(-1), name)

    def _send(self, params: list[Tensor], name: str, total: Tensor, flags: list[float]) -> Pending:
        """Have `total` become this rank's part of every mean gradient, and then of the `flags`."""
        backend, complete = self._backend, all(flag == 1 for flag in flags)
        row = backend.ones((len(flags),)) if complete else backend.tensor(flags)  # an upload stalls
        columns = [*self._columns(params), row.expand(self._division.ranks, -1)]
        lengths = [it.shape[1] for it in columns]
        targets = total.split(lengths)
        for index, spans in enumerate(messages(backend, lengths)):
            pieces = [columns[place][:, entries] for place, entries in spans]
            self._send_one(pieces, [targets[p][it] for p, it in spans], f"{name}, message {index}")

        def finish() -> Tensor:
            self._in_flight.finish()
            return total

        return Pending(finish)

    def _send_one(self, pieces: list[Tensor], targets: list[Tensor], name: str) -> None:
        backend, rows, target = self._backend, pieces[0], targets[0]
        alone_on_cpu = len(pieces) == 1 and rows.is_cpu and target.dtype != torch.float16
        if alone_on_cpu and has_all_to_all(backend):  # which, unlike a sum, needs no copy
            flat, shares = as_bytes(rows.to(target.dtype).ravel()), [target.nbytes] * len(rows)
            pending = all_to_all(backend, flat, shares, shares, name)
            self._in_flight.add(pending, partial(_average, target))
        else:
            pending = self._scatter(pieces, target.dtype, name)
            self._in_flight.add(pending, partial(_spread, targets))

    def _keep(self, params: list[Tensor], total: Tensor, flags: list[float]) -> None:
        parts = total.split([self._division.length(param.numel()) for param in params])
        for param, part, flag in zip(params, parts, flags, strict=True):
            if flag > 0:
                self.parts[param] = part.to(param.dtype)  # as it would be rounded in `.grad`
                if param.grad is None:
                    param.grad = torch.zeros_like(param)


def _average(target: Tensor, received: Tensor) -> None:
    # On a CPU, `mean` over so few rows takes nearly three times as long.
    rows = received.view(target.dtype).split(len(target))
    torch.div(rows[0], len(rows), out=target)
    for row in rows[1:]:
        target.add_(row, alpha=1 / len(rows))


def _spread(targets: list[Tensor], sums: Tensor) -> None:
    for target, piece in zip(targets, sums.split(list(map(len, targets))), strict=True):
        target.copy_(piece)


class _ScatteredBucket(Bucket):
    def __init__(
        self,
        params: list[Tensor],
        send: Callable[[list[float]], Pending],
        keep: Callable[[list[Tensor], Tensor, list[float]], None],
    ) -> None:
        super().__init__(params)
        self._send, self._keep = send, keep

    def _launch(self, flags: list[float]) -> Pending:
        return self._send(flags)

    def _deliver(self, total: Tensor, flags: list[float]) -> None:
        self._keep(self.params, total[: -len(flags)], flags)
