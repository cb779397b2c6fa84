"""Calls a compiled function for many parameters, on tensors that were checked just before."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from samestep.engine.fusion import native, tensor_table
from samestep.engine.fusion.gpu import GpuLauncher
from samestep.engine.fusion.source import Code, generate
from samestep.engine.fusion.tensor_table import CHUNK, TensorTable
from samestep.engine.fusion.tracing import KernelTrace, Signature


class CpuLauncher:
    """Compiles `code`, or raises a `SetupError`."""

    def __init__(self, code: Code, device: torch.device) -> None:
        self._run = native.build(code.whole("cpu.c", rows=1 << 32)).run
        self._run.argtypes = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int
        self._run.restype = None

    def __call__(self, job: TensorTable, phases: Sequence[int]) -> None:
        bits = sum(1 << phase for phase in phases)
        self._run(job.words.buffer_info()[0], bits, native.threads())


Columns = list[list[Tensor]]  # for each operand, its tensor for each parameter

LAUNCHERS = {"cpu": CpuLauncher} | ({"cuda": GpuLauncher} if torch.version.cuda else {})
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

    def __init__(self, signature: Signature, traced: KernelTrace) -> None:
        self._device, self.written = signature.device, list(traced.writes)
        self._code, self._result = generate(signature, traced), traced.result
        self._launch = LAUNCHERS[signature.device.type](self._code, signature.device)
        self._wanted = tensor_table.wanting(
            signature.dtypes, signature.device, signature.vectors, self._code.touched
        )

    def __call__(
        self, columns: Columns, shared: list[Tensor], parts: Parts | None = None
    ) -> tuple[list[Tensor], dict[int, Sequence[int]]]:
        """Handles the parameters whose operands all fit it, and leaves the others alone.

        Returns any results in one tensor, and for each of those others which operands do not fit.
        """
        width = len(columns)
        misfits: dict[int, Sequence[int]] = {}
        if (width, len(shared)) != (self._code.operands, self._code.shared):
            raise TypeError("A kernel got the wrong number of arguments.")
        job = TensorTable(columns, shared, self._wanted)
        for place in range(len(columns[0])) if len(job) < len(columns[0]) else ():
            if any(flags := job.misfits[place * width : (place + 1) * width]):
                misfits[place] = flags
                for column in compress(columns, flags):
                    require_memory(column[place])
        if not job or (misfits and parts is not None):
            return [], misfits
        for place in self.written:
            tensor_table.advance_versions(columns[place])
        return self._run(job, parts), misfits

    def _run(self, job: TensorTable, parts: Parts | None) -> list[Tensor]:
        code, rows = self._code, len(job)
        if parts is not None:
            lengths = job.rows[:, 0] = np.minimum(job.rows[:, 0], parts.lengths)
            job.rows[:, 1], job.rows[1:, 2] = parts.counts, np.cumsum(-(-lengths // CHUNK))[:-1]
        if not code.totals:
            self._launch(job, code.phases)
            return []
        size = (rows + job.chunks, code.totals)
        sums = torch.empty(size, dtype=torch.float64, device=self._device)
        job.words[1], job.words[2] = sums.data_ptr(), sums.data_ptr() + 8 * code.totals * rows
        if parts is None:
            self._launch(job, code.phases)
        else:
            self._run_on_all_ranks(job, sums[:rows], parts)
        return [sums[:rows, -1].to(self._result.dtype)] if self._result else []

    def _run_on_all_ranks(self, job: TensorTable, totals: Tensor, parts: Parts) -> None:
        for phase in self._code.phases:
            self._launch(job, [phase])
            if combines := self._code.combines.get(phase):
                everyones = parts.gather(totals)
                for place, combine in combines.items():
                    totals[:, place] = _OVER_RANKS[combine](everyones[..., place], 0)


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
