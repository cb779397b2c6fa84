"""Gives each rank its shard of the mean gradient, and all of it to whoever uses `.grad`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samestep.backends.base import Backend
from samestep.distributed.buckets import BUCKET_BYTES, into_buckets, send_in_turn
from samestep.distributed.collectives import Pending, all_to_all, has_all_to_all, sum_scatter
from samestep.distributed.fingerprints import uncounted
from samestep.distributed.transport import as_bytes
from samestep.engine.config import StepConfig
from samestep.engine.gradients import watched
from samestep.engine.gradients.averaging import GradientAverager
from samestep.engine.gradients.dense import Bucket, GradientBuckets, Stamp, presence
from samestep.engine.sharding.shards import LARGE, InFlight
from samestep.state.flat_sharding import FlatSharding, joined
from samestep.state.slots import working_dtype
from samestep.utils import torch_internals

# On a CPU, a copy of more elements would leave the cache, and malloc would take fresh pages for it.
_CACHED = 1 << 20


class GradientScatterer(GradientAverager):
    """Reduce-scatters during `backward()`, and leaves this rank's own `.grad` guarded."""

    _buckets: _ScatteredBuckets

    def __init__(
        self, config: StepConfig, source: Callable[[], list[Tensor] | None], sharding: FlatSharding
    ) -> None:
        super().__init__(config, source)
        self._buckets = _ScatteredBuckets(config, sharding)

    @torch.no_grad()
    def ensure_averaged(self, asked: bool = False) -> None:
        if not (shards := self.grad_shards(asked)):
            return
        backend, params = self._backend, list(shards)

        def gather(flat: Tensor, _: object, name: str) -> Pending:
            return backend.all_gather_async(flat, name=name)

        with backend.graph(run=False):
            for index, rows in send_in_turn(list(shards.values()), gather, "mean gradients"):
                grad: Any = params[index].grad
                grad.copy_(joined(rows, grad.shape))
        self._local = False
        self._stamps = {id(param): Stamp.of(param) for param in self._params}

    def grad_shards(self, asked: bool = False) -> dict[Tensor, Tensor]:
        """This rank's shard of each mean that is not whole in `.grad`. Call it once a step."""
        super().ensure_averaged(asked)
        shards, self._buckets.shards = self._buckets.shards, {}
        return shards

    def _exchange(self) -> None:
        super()._exchange()
        self._local = True

    @contextlib.contextmanager
    def _on_use(self, name: str, used: list[Tensor], args: Any) -> Iterator[None]:
        if name != watched.UNSCALE or not self._averaged:
            with super()._on_use(name, used, args):
                yield
            return
        # A scaler's check and factor can be applied to the shards, so it needs no whole mean.
        (_, found_inf, factor), ids = args, set(map(id, used))
        with torch_internals.without_subclasses():
            params = [p for p in self._buckets.shards if id(p.grad) in ids]
            current = [p for p in params if self._stamps[id(p)].holds_for(p)]
        getattr(torch, name)([self._buckets.shards[p] for p in params], found_inf, factor)
        yield
        with uncounted(self._backend), torch_internals.without_subclasses():
            found_inf.copy_(self._backend.all_reduce(found_inf, "max", name="overflow check"))
            self._stamps |= {id(param): Stamp.of(param) for param in current}


class _ScatteredBuckets(GradientBuckets):
    def __init__(self, config: StepConfig, sharding: FlatSharding) -> None:
        super().__init__(config.backend, config.fp16_exchange)
        self._sharding, self._in_flight = sharding, InFlight()
        self.shards: dict[Tensor, Tensor] = {}  # the last exchange's results

    def begin(self, params: Sequence[Tensor]) -> None:
        super().begin(params)
        self.shards = {}

    def _bucket(self, params: list[Tensor], name: str) -> Bucket:
        length = sum(self._sharding.length(param.numel()) + 1 for param in params)
        total = params[0].new_empty(length, dtype=self._wire_dtype(params[0]))
        send = partial(self._send, params, name, total)
        return Bucket(params, send, partial(self._deliver, params))

    def _record(self) -> None:
        params = [param for param in self._params if param.grad is not None]
        runs = into_buckets(params, lambda p: p.numel() * p.element_size(), self._wire_dtype)
        with self._backend.graph(run=False):
            for index, members in enumerate(runs):
                name, dtype = f"{self._name}, bucket {index}", self._wire_dtype(members[0])
                total = self._scatter(self._columns(members), dtype, name).wait()
                self._keep(members, total, [1.0] * len(members))

    def _columns(self, params: list[Tensor]) -> list[Tensor]:
        """Each gradient as a matrix with a row for each rank."""
        grads: Any = (p.grad if presence(p.grad) == 1 else torch.zeros_like(p) for p in params)
        return list(map(self._sharding.rows, grads))

    def _scatter(self, columns: list[Tensor], dtype: torch.dtype, name: str) -> Pending:
        wide = [column.to(working_dtype(columns[0].dtype)) for column in columns]
        ranks = self._sharding.ranks  # dividing first keeps an fp16 sum in range
        rows = wide[0] / ranks if len(wide) == 1 else torch.cat(wide, dim=1).div_(ranks)
        return sum_scatter(self._backend, rows.to(dtype).reshape(-1), name)

    def _send(
        self, params: list[Tensor], name: str, total: Tensor, flags: list[float], complete: bool
    ) -> Pending:
        """Have `total` become this rank's shard of every mean gradient, and then of the `flags`."""
        backend = self._backend
        row = backend.ones((len(flags),)) if complete else backend.tensor(flags)  # an upload stalls
        columns = [*self._columns(params), row.expand(self._sharding.ranks, -1)]
        lengths = [column.shape[1] for column in columns]
        targets = total.split(lengths)
        for number, spans in enumerate(_messages(backend, lengths)):
            pieces = [columns[index][:, span] for index, span in spans]
            self._send_one(pieces, [targets[i][s] for i, s in spans], f"{name}, message {number}")

        def finish() -> Tensor:
            self._in_flight.finish()
            return total

        return Pending(finish)

    def _send_one(self, pieces: list[Tensor], targets: list[Tensor], name: str) -> None:
        backend, rows, target = self._backend, pieces[0], targets[0]
        alone_on_cpu = len(pieces) == 1 and rows.is_cpu and target.dtype != torch.float16
        if alone_on_cpu and has_all_to_all(backend):  # which, unlike a sum, needs no copy
            flat, sizes = as_bytes(rows.to(target.dtype).ravel()), [target.nbytes] * len(rows)
            pending = all_to_all(backend, flat, sizes, sizes, name)
            self._in_flight.add(pending, partial(_average, target))
        else:
            pending = self._scatter(pieces, target.dtype, name)
            self._in_flight.add(pending, partial(_spread, targets))

    def _deliver(self, params: list[Tensor], total: Tensor, flags: list[float]) -> None:
        self._keep(params, total[: -len(flags)], flags)

    def _keep(self, params: list[Tensor], total: Tensor, flags: list[float]) -> None:
        shards = total.split([self._sharding.length(param.numel()) for param in params])
        for param, shard, flag in zip(params, shards, flags, strict=True):
            if flag > 0:
                self.shards[param] = shard.to(param.dtype)  # as it would be rounded in `.grad`
                if param.grad is None:
                    param.grad = torch.zeros_like(param)


def _messages(backend: Backend, lengths: Sequence[int]) -> list[list[tuple[int, slice]]]:
    """Cut and join shards into messages of one size. Each lists (shard's index, elements)."""
    bucket, on_cpu = BUCKET_BYTES // 4, backend.device.type == "cpu"
    uncut, cut, limit = (
        max(elements // backend.world_size, 1)
        for elements in ((bucket, _CACHED, LARGE) if on_cpu else (bucket,) * 3)
    )
    spans = [
        (index, slice(start, min(start + stride, length)))
        for index, length in enumerate(lengths)
        for stride in [uncut if length <= uncut else cut]
        for start in range(0, length, stride)
    ]
    return into_buckets(spans, lambda span: span[1].stop - span[1].start, lambda _: None, limit)


def _average(target: Tensor, received: Tensor) -> None:
    # On a CPU, `mean` over so few rows takes nearly three times as long.
    rows = received.view(target.dtype).split(len(target))
    torch.div(rows[0], len(rows), out=target)
    for row in rows[1:]:
        target.add_(row, alpha=1 / len(rows))


def _spread(targets: list[Tensor], sums: Tensor) -> None:
    for target, piece in zip(targets, sums.split(list(map(len, targets))), strict=True):
        target.copy_(piece)
