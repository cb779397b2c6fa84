"""Runs a function for many parameters in one call, on tensors that were checked just before."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from samestep._errors import SetupError
from samestep.engine.fusion import native, survey, trial
from samestep.engine.fusion.cpu import CpuLauncher
from samestep.engine.fusion.gpu import GpuLauncher
from samestep.engine.fusion.source import generate
from samestep.engine.fusion.survey import CHUNK, Job
from samestep.engine.fusion.tracing import Lacking, Signature, Trace, trace
from samestep.engine.torch_internals import advance_versions

Function = Callable[..., Tensor | None]
Columns = list[list[Tensor]]  # for each operand, its tensor for each parameter

_LAUNCHERS = {"cpu": CpuLauncher} | ({"cuda": GpuLauncher} if torch.version.cuda else {})
_OVER_RANKS: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.sum,
    "LARGER": torch.amax,
    "SMALLER": torch.amin,
}


class Parts(NamedTuple):
    """Says that the operands are one rank's parts, while reductions are over whole tensors."""

    lengths: Sequence[int]  # without their padding
    counts: Sequence[int]  # of the wholes
    gather: Callable[[Tensor], Tensor]  # stacks what each rank gives it


class Kernel:
    """A compiled function."""

    def __init__(self, signature: Signature, traced: Trace) -> None:
        self.signature, self.written = signature, list(traced.writes)
        self._code, self._result = generate(signature, traced), traced.result
        self._launch = _LAUNCHERS[signature.device.type](self._code, signature.device)
        self._wanted = survey.wanting(signature.dtypes, signature.device, signature.vectors)

    def __call__(
        self, columns: Columns, shared: list[Tensor], parts: Parts | None = None
    ) -> tuple[list[Tensor], dict[int, Sequence[int]]]:
        """Handles the parameters whose operands all fit it, and leaves the others alone.

        Returns any results in one tensor, and for each of those others which operands do not fit.
        """
        width = len(columns)
        misfits: dict[int, Sequence[int]] = {}
        if (width, len(shared)) != (self._code.operands, self._code.shared):
            raise TypeError(f"{self.signature.function} got the wrong number of arguments.")
        job = Job(columns, shared, self._wanted)
        for place in range(len(columns[0])) if len(job) < len(columns[0]) else ():
            if any(flags := job.misfits[place * width : (place + 1) * width]):
                misfits[place] = flags
                for column in compress(columns, flags):
                    require_memory(column[place])
        if not job or (misfits and parts is not None):
            return [], misfits
        for place in self.written:
            advance_versions(columns[place])
        return self._run(job, parts), misfits

    def _run(self, job: Job, parts: Parts | None) -> list[Tensor]:
        code, rows = self._code, len(job)
        if parts is not None:
            lengths = job.rows[:, 0] = np.minimum(job.rows[:, 0], parts.lengths)
            job.rows[:, 1], job.rows[1:, 2] = parts.counts, np.cumsum(-(-lengths // CHUNK))[:-1]
        if not code.totals:
            self._launch(job, code.phases)
            return []
        size = (rows + job.chunks, code.totals)
        sums = torch.empty(size, dtype=torch.float64, device=self.signature.device)
        job.words[1], job.words[2] = sums.data_ptr(), sums.data_ptr() + 8 * code.totals * rows
        if parts is None:
            self._launch(job, code.phases)
        else:
            self._run_on_all_ranks(job, sums[:rows], parts)
        return [sums[:rows, -1].to(self._result.dtype)] if self._result else []

    def _run_on_all_ranks(self, job: Job, totals: Tensor, parts: Parts) -> None:
        for phase in self._code.phases:
            self._launch(job, [phase])
            if combines := self._code.combines.get(phase):
                everyones = parts.gather(totals)
                for place, combine in combines.items():
                    totals[:, place] = _OVER_RANKS[combine](everyones[..., place], 0)


def run_fused(
    function: Function,
    vectors: tuple[bool, ...],
    columns: Columns,
    shared: list[Tensor],
    required: bool,
) -> list[Tensor] | None:
    """Do `function(*operands, *shared)` for each parameter. See `Signature`.

    Returns its results in some vectors, or None if there is no kernel and nothing was done.
    """
    if (kernel := kernel_for(function, vectors, columns, shared, required)) is None:
        return None
    results, misfits = kernel(columns, shared)
    for place, flags in misfits.items():
        results += _run_misfit(kernel, [it[place] for it in columns], flags, shared, required)
    return results


def _run_misfit(
    kernel: Kernel,
    operands: list[Tensor],
    misfits: Sequence[int],
    shared: list[Tensor],
    required: bool,
) -> list[Tensor]:
    """Tensors with gaps, or with another layout than the first, go through copies."""
    function, device, vectors, _ = kernel.signature
    models = [operands[0] if vector else it for it, vector in zip(operands, vectors, strict=True)]
    pairs = list(zip(operands, models, strict=True))
    if all(is_plain(it) and it.shape == like.shape and it.device == device for it, like in pairs):
        copies = [
            [torch.empty_like(like, dtype=it.dtype).copy_(it) if misfit else it]
            for (it, like), misfit in zip(pairs, misfits, strict=True)
        ]
        if own := kernel_for(function, vectors, copies, shared, required):
            results, still_misfits = own(copies, shared)
            if not still_misfits:
                for place in filter(misfits.__getitem__, own.written):
                    operands[place].copy_(copies[place][0])
                return results
    native.give_up("A kernel takes only plain tensors, of one shape and device.", required=False)
    result = function(*operands, *shared)
    return [] if result is None else [result.reshape(1)]


def is_plain(tensor: Tensor) -> bool:
    """Whether it is no subclass, to which operations might mean something else."""
    return type(tensor) in (Tensor, nn.Parameter)


def require_memory(tensor: Tensor) -> None:
    """Raise if its storage is too small for it, where torch itself would crash."""
    if not is_plain(tensor) or tensor.layout != torch.strided or not tensor.numel():
        return
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
    if tensor.untyped_storage().nbytes() < (last + 1) * tensor.element_size():
        raise RuntimeError(
            f"The memory of a weight, gradient or slot of shape {tuple(tensor.shape)} has been "
            "freed or shrunk, as offloading does. Bring it back before the step."
        )


class _Failure(NamedTuple):
    reason: str
    can_be_cured: bool = True


_kernels: dict[Signature, Kernel | _Failure] = {}
_building = threading.RLock()  # torch's tracer is not for two threads at once


def has_kernels(device: torch.device, required: bool) -> bool:
    """Whether `device` can run any. If not, it says why: once, or by an error if `required`."""
    if device.type not in _LAUNCHERS:
        native.give_up(f"A step on a {device.type} device cannot be fused.", required=False)
        return False
    return survey.is_available(required)


def kernel_for(
    function: Function,
    vectors: tuple[bool, ...],
    columns: Columns,
    shared: list[Tensor],
    required: bool,
) -> Kernel | None:
    """The kernel for the first parameter's dtypes, on a device that `has_kernels`."""
    dtypes = tuple(it.dtype for it in (*(column[0] for column in columns), *shared))
    signature = Signature(function, columns[0][0].device, vectors, dtypes)
    if (found := _kernels.get(signature)) is None:
        with _building:
            found = _kernels[signature] = _build(signature, shared)
    if isinstance(found, Kernel):
        return found
    native.give_up(found.reason, required and found.can_be_cured)
    return None


def _build(signature: Signature, shared: list[Tensor]) -> Kernel | _Failure:
    name = str(signature.function)
    try:
        traced = trace(signature)
    except Lacking as lack:
        return _Failure(f"{name} uses {lack}, which kernels lack.", can_be_cured=False)
    except Exception as error:  # running it eagerly will show a real fault for what it is
        brief = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        return _Failure(f"{name} cannot be fused ({brief}). `samestep check` finds such faults.")
    try:
        kernel = Kernel(signature, traced)
        agrees = trial.agrees(kernel, signature, shared, traced.coarsest)
    except (SetupError, OSError) as error:
        return _Failure(str(error))
    if not agrees:
        return _Failure(f"The kernel for {name} differs from it on dummy data. Please report this.")
    return kernel
