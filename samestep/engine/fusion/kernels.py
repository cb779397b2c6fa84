"""Runs a function for many parameters in one call, on tensors that were checked just before."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from samestep._errors import SetupError
from samestep.engine.fusion import native, survey, trial
from samestep.engine.fusion.cpu import CpuLauncher
from samestep.engine.fusion.gpu import GpuLauncher
from samestep.engine.fusion.source import CHUNK, generate
from samestep.engine.fusion.survey import ADDRESS, KIND, LAYOUT, LENGTH
from samestep.engine.fusion.tracing import Lacking, Signature, Trace, trace
from samestep.engine.torch_internals import advance_versions

Function = Callable[..., Tensor | None]
Columns = Sequence[Sequence[Tensor]]  # for each operand, its tensor for each parameter

_LAUNCHERS = {"cpu": CpuLauncher} | ({"cuda": GpuLauncher} if torch.version.cuda else {})
_OVER_RANKS = {"SUM": torch.sum, "LARGER": torch.amax, "SMALLER": torch.amin}


class Parts(NamedTuple):
    """Says that the operands are one rank's parts, while reductions are over whole tensors."""

    lengths: Sequence[int]  # without their padding
    counts: Sequence[int]  # of the wholes
    gather: Callable[[Tensor], Tensor]  # stacks what each rank gives it


class Kernel:
    """A compiled function."""

    def __init__(self, signature: Signature, traced: Trace) -> None:
        self.signature, self.written = signature, list(traced.writes)
        self._code, self._returns = generate(signature, traced), traced.result is not None
        self._launch = _LAUNCHERS[signature.device.type](self._code, signature.device)
        self._result_dtype = traced.result and traced.result.dtype
        examples = [torch.empty(1, dtype=it, device=signature.device) for it in signature.dtypes]
        self._kinds = survey.survey(examples)[:, KIND]
        self._vectors = np.array(signature.vectors)[:, None]

    def __call__(
        self, columns: Columns, shared: Sequence[Tensor], parts: Parts | None = None
    ) -> tuple[list[Tensor], np.ndarray]:
        """Handles the parameters whose operands all fit it, and leaves the others alone.

        Returns any results in one tensor, and for each operand of each parameter whether it fits.
        """
        width, count = len(columns), len(columns[0])
        found = survey.survey([*chain.from_iterable(columns), *shared])
        own, common = found[: width * count].reshape(width, count, 4), found[width * count :]
        lengths = own[0, :, LENGTH]
        alike = (own[..., LENGTH] == lengths) & (own[..., LAYOUT] == own[0, :, LAYOUT])
        fits = np.where(self._vectors, alike & (lengths > 0), own[..., LENGTH] == 1)
        fits &= own[..., KIND] == self._kinds[:width, None]
        fits &= ((common[:, LENGTH] == 1) & (common[:, KIND] == self._kinds[width:])).all()
        chosen = fits.all(axis=0)
        if not chosen.all():
            for column, misfits in zip(columns, ~fits, strict=True):
                for place in np.flatnonzero(misfits):
                    _require_memory(column[place])
            if parts is not None or not chosen.any():
                return [], fits
            own = own[:, chosen]
        advance_versions([*chain.from_iterable(columns[place] for place in self.written)])
        return self._run(own, common[:, ADDRESS], parts), fits

    def _run(self, own: np.ndarray, shared: np.ndarray, parts: Parts | None) -> list[Tensor]:
        code, lengths = self._code, own[0, :, LENGTH]
        rows = np.zeros((len(lengths), 4 + code.operands), np.int64)  # see `Row` in c/common.h
        rows[:, 0] = lengths if parts is None else np.minimum(lengths, parts.lengths)
        rows[:, 1] = lengths if parts is None else parts.counts
        ends = np.cumsum(-(-rows[:, 0] // CHUNK))
        rows[1:, 2], rows[:, 4:] = ends[:-1], own[..., ADDRESS].T
        head = [0, *(shared.tolist() or [0])]
        if not code.totals:
            self._launch(head, rows, code.phases)
            return []
        size = (len(rows) + int(ends[-1]), code.totals)
        sums = torch.empty(size, dtype=torch.float64, device=self.signature.device)
        totals, head[0] = sums[: len(rows)], sums.data_ptr() + 8 * code.totals * len(rows)
        rows[:, 3] = sums.data_ptr() + 8 * code.totals * np.arange(len(rows))
        if parts is None:
            self._launch(head, rows, code.phases)
        for phase in code.phases if parts is not None else ():
            self._launch(head, rows, [phase])
            if parts is not None and phase in code.combines:
                everyones = parts.gather(totals)
                for place, combine in code.combines[phase].items():
                    totals[:, place] = _OVER_RANKS[combine](everyones[..., place], 0)  # type: ignore[operator]
        return [totals[:, -1].to(self._result_dtype)] if self._returns else []


def run_fused(
    function: Function,
    vectors: tuple[bool, ...],
    columns: Columns,
    shared: Sequence[Tensor],
    required: bool,
) -> list[Tensor] | None:
    """Do `function(*operands, *shared)` for each parameter. See `Signature`.

    Returns its results in some vectors, or None if there is no kernel and nothing was done.
    """
    if (kernel := kernel_for(function, vectors, columns, shared, required)) is None:
        return None
    results, fits = kernel(columns, shared)
    for place in np.flatnonzero(~fits.all(axis=0)):
        operands = [column[place] for column in columns]
        results += _run_misfit(kernel, operands, fits[:, place], shared, required)
    return results


def _run_misfit(
    kernel: Kernel,
    operands: list[Tensor],
    fits: np.ndarray,
    shared: Sequence[Tensor],
    required: bool,
) -> list[Tensor]:
    """Tensors with gaps, or with another layout than the first, go through copies."""
    function, device, vectors, _ = kernel.signature
    models = [operands[0] if vector else it for it, vector in zip(operands, vectors, strict=True)]
    pairs = list(zip(operands, models, strict=True))
    if all(is_plain(it) and it.shape == like.shape and it.device == device for it, like in pairs):
        copies = [
            [it if fit else torch.empty_like(like, dtype=it.dtype).copy_(it)]
            for (it, like), fit in zip(pairs, fits, strict=True)
        ]
        own = kernel_for(function, vectors, copies, shared, required)
        results, fit_now = own(copies, shared) if own else ([], fits)
        if own and fit_now.all():
            for place in own.written:
                if not fits[place]:
                    operands[place].copy_(copies[place][0])
            return results
    native.give_up("A kernel takes only plain tensors, of one shape and device.", required=False)
    result = function(*operands, *shared)
    return [] if result is None else [result.reshape(1)]


def is_plain(tensor: Tensor) -> bool:
    """Whether it is no subclass, to which operations might mean something else."""
    return type(tensor) in (Tensor, nn.Parameter)


def _require_memory(tensor: Tensor) -> None:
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
    shared: Sequence[Tensor],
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


def _build(signature: Signature, shared: Sequence[Tensor]) -> Kernel | _Failure:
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
