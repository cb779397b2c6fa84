"""Gives each rank its part of the mean gradient, and refuses a clip that would miss that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samestep.distributed.buckets import into_buckets
from samestep.distributed.collectives import Pending, all_to_all, has_all_to_all, sum_scatter
from samestep.distributed.fingerprints import checksum, uncounted
from samestep.distributed.transport import as_bytes
from samestep.engine.averaging import GradientAverager
from samestep.engine.config import StepConfig, reads_freely, shows_values
from samestep.engine.gradients import (
    SPARSE_GRADIENT,
    Bucket,
    GradientBuckets,
    is_sparse,
    presence,
)
from samestep.engine.sharding.edits import Values, common_factor
from samestep.engine.sharding.messages import InFlight, messages
from samestep.state.sharding import Division
from samestep.state.slots import working_dtype

LOCAL_EDIT = (
    "`.grad` was changed after `backward()`, as by `clip_grad_norm_`. With shard_state it holds "
    "only this rank's gradient, so that would not be the step of one rank. To clip, pass "
    "`max_grad_norm=` to the optimizer. Or call `optimizer.average_gradients()` on every rank "
    "before you touch the gradients. No weight or state has changed."
)
# An edit through `.data` leaves no trace but in the values. A loop repeats itself, so all are
# compared in the first steps. After that a few are, where it is free: a clip changes them all.
_FULL_COMPARISONS, _SAMPLED = 4, 4


class GradientScatterer(GradientAverager):
    """Reduce-scatters during `backward()`, and leaves `.grad` as this rank computed it.

    For as long as every step asks for `ensure_averaged`, it averages as its base class does.
    """

    def __init__(
        self, config: StepConfig, source: Callable[[], list[Tensor] | None], division: Division
    ) -> None:
        super().__init__(config, source)
        self._averaging = self._buckets
        self._scattering = self._buckets = _ScatteredBuckets(config, division)
        self._steps, self._asked = 0, False

    def reset(self) -> None:
        super().reset()
        self._edited = False
        self._values: dict[Tensor, Values] = {}

    def ensure_averaged(self) -> None:
        self._asked = True
        if self._buckets is self._scattering:
            self._refuse_edits(maybe_unscaled=True)
            self._scattering.begin(())
            self._buckets, self._averaged = self._averaging, False
        super().ensure_averaged()

    def parts(self, unscaled: bool) -> dict[Tensor, Tensor]:
        """This rank's part of each mean that is not whole in `.grad`. Call it once a step.

        Args:
            unscaled: a `GradScaler` has divided the gradients, which leaves no trace either.
        """
        if self._buckets is self._averaging:
            super().ensure_averaged()
            if not self._asked:
                self._averaging.begin(())
                self._buckets = self._scattering
            self._asked = False
            return {}
        dropped = self._refuse_edits(maybe_unscaled=unscaled)
        if self._follow_params() or dropped or unscaled or not self._averaged:
            self._warn_of_early_edits()
            self._buckets.begin(self._params)
            self._exchange()
        self._steps += 1
        if not self._dense:
            self.reset()
            raise RuntimeError(SPARSE_GRADIENT)
        return self._scattering.take()

    def _begin_pass(self, first: Tensor) -> None:
        if shows_values(self._backend):  # an edit between passes may also be a clearing
            edited = (param.grad for param in self._changed() if param is not first)
            self._edited |= any(g is not None and not is_sparse(g) and g.any() for g in edited)
        super()._begin_pass(first)

    def _end_pass(self) -> None:
        super()._end_pass()
        if self._buckets is self._scattering:
            self._values = {param: Values.of(grad) for param, grad in self._sample()}

    def _sample(self) -> list[tuple[Tensor, Tensor]]:
        if not self._compares:
            return []
        dense = [(p, p.grad) for p in self._params if p.grad is not None and not is_sparse(p.grad)]
        if self._steps < _FULL_COMPARISONS:
            return dense
        return sorted(dense, key=lambda it: it[0].numel())[:_SAMPLED]

    @property
    def _compares(self) -> bool:
        """Whether this step reads values on the host."""
        backend = self._backend
        return reads_freely(backend) or (self._steps < _FULL_COMPARISONS and shows_values(backend))

    def _changed(self) -> list[Tensor]:
        if self._buckets is self._averaging or not self._passes:
            return []
        stamps = ((param, self._stamps.get(id(param))) for param in self._params)
        return [param for param, stamp in stamps if stamp and not stamp.holds_for(param)]

    def _refuse_edits(self, maybe_unscaled: bool) -> bool:
        """Returns whether a gradient has been dropped or added, which is no local decision."""
        backend, changed = self._backend, self._changed()
        held = [p for p in changed if p.grad is not None and self._stamps[id(p)].grad is not None]
        sampled = () if held else self._values.items()
        values = [(param.grad, it) for param, it in sampled if param.grad is not None]
        edited = self._edited or bool(held)
        edited |= not maybe_unscaled and any(checksum(g, True) != it.checksum for g, it in values)
        # Multiplying every rank's gradients by one factor does the same to their mean.
        least, most = common_factor(values if maybe_unscaled else ())
        dropped = bool(changed)
        if self._compares:  # elsewhere, a rank that raises ends the job
            with uncounted(backend):
                own = backend.tensor([edited, dropped, least, most], dtype=torch.float32)
                found = backend.all_gather(own, name="gradient edits").cpu()
            edits, drops, leasts, mosts = found.T.tolist()
            edited, dropped, least, most = any(edits), any(drops), max(leasts), min(mosts)
        if edited or least > most:
            self._scattering.begin(())
            self.reset()
            raise RuntimeError(LOCAL_EDIT)
        return dropped


class _ScatteredBuckets(GradientBuckets):
    def __init__(self, config: StepConfig, division: Division) -> None:
        super().__init__(config.backend, config.fp16_exchange)
        self._division, self._in_flight = division, InFlight()
        self._parts: dict[Tensor, Tensor] = {}

    def begin(self, params: Sequence[Tensor]) -> None:
        super().begin(params)
        self.take()

    def take(self) -> dict[Tensor, Tensor]:
        """The last exchange's results, which it then forgets."""
        parts, self._parts = self._parts, {}
        return parts

    def _bucket(self, params: list[Tensor], name: str) -> Bucket:
        length = sum(self._division.length(param.numel()) + 1 for param in params)
        total = params[0].new_empty(length, dtype=self._wire_dtype(params[0]))
        return _ScatteredBucket(params, partial(self._send, params, name, total), self._keep)

    def _record(self) -> bool:
        params = [param for param in self._params if param.grad is not None]
        if any(is_sparse(param.grad) for param in params):
            return False
        runs = into_buckets(params, lambda p: p.numel() * p.element_size(), self._wire_dtype)
        with self._backend.graph(run=False):
            for index, members in enumerate(runs):
                name, dtype = f"{self._name}, bucket {index}", self._wire_dtype(members[0])
                total = self._scatter(self._columns(members), dtype, name).wait()
                self._keep(members, total, [1.0] * len(members))
        return True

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
                self._parts[param] = part.to(param.dtype)  # as it would be rounded in `.grad`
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
