"""Compares the ranks' first gradients with those of a one-rank rehearsal of the script."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.scripts.job import Probe, Rehearsal, Shape
from samestep.scripts.state import ScriptRun, params_of

ACCEPT = "pass `--reduction unchecked` to accept the difference."
_MOST_UPDATES = 16  # that the rehearsal waits for an optimizer, as a WGAN's generator makes it do
_FOLD = 127  # a prime, so that rows of any width are spread over all of a fold's sums
#: Relative errors of a loss and of a gradient. Synchronized batch norm rounds differently, which
#: a deep network magnifies in its gradients. 16 bits and TF32 round both.
_EXACT, _NORMALIZED, _ROUNDED = (1e-4, 1e-3), (1e-4, 3e-2), (1e-2, 5e-2)


def fold(tensor: Tensor) -> list[float]:
    """A tensor's norm, and a few sums whose errors have about the norm of the tensor's."""
    dense = tensor.detach().to_dense()
    flat = (torch.view_as_real(dense) if dense.is_complex() else dense).reshape(-1).float()
    sums = F.pad(flat, (0, -len(flat) % _FOLD)).view(-1, _FOLD).sum(0)[: len(flat)]
    return torch.cat([flat.norm()[None], sums]).tolist()


def _params(run: ScriptRun) -> dict[str, Tensor]:
    return {
        f"gradient {number}.{index}": param
        for number, optimizer in run.live_optimizers()
        for index, param in enumerate(params_of(optimizer))
    }


def _gradients(run: ScriptRun) -> dict[str, list[float]]:
    return {key: fold(param.grad) for key, param in _params(run).items() if param.grad is not None}


def _buffers(run: ScriptRun) -> dict[str, list[float]]:
    models = [model for _, model in run.live_models() if next(model.buffers(), None) is not None]
    return {
        f"buffer {number}.{name}": fold(buffer)
        for number, model in enumerate(models)
        for name, buffer in model.named_buffers()
    }


def _described(run: ScriptRun, key: str) -> str:
    if key.startswith("buffer"):
        return f"the buffer `{key.partition('.')[2]}`"
    param, models = _params(run).get(key), (model for _, model in run.live_models())
    names = (name for model in models for name, own in model.named_parameters() if own is param)
    return f"the gradient of `{next(names, 'a parameter')}`"


def _number_of(run: ScriptRun, optimizer: Any) -> int | None:
    return next((number for number, known in run.live_optimizers() if known is optimizer), None)


class Rehearser:
    """Fills a `Rehearsal`, and calls `finish` once every optimizer has made an update."""

    loops: frozenset[int] = frozenset()

    def __init__(self, run: ScriptRun, record: Rehearsal, finish: Callable[[], NoReturn]) -> None:
        self._run, self._record, self.finish = run, record, finish
        self._shapes: list[tuple[str, Shape]] = []

    def axis(self, operation: str, shape: Shape, rows: list[int]) -> None:
        self._record.shapes.append((operation, shape))

    def after_backward(self, output: Tensor, is_split: bool) -> None:
        loss = output.detach().item() if output.numel() == 1 else None
        self._record.probes.append(Probe("backward", loss, _gradients(self._run)))

    def after_update(self, optimizer: Any, loops: set[int]) -> None:
        run, record = self._run, self._record
        record.probes.append(Probe("update", None, _gradients(run) | _buffers(run)))
        record.loops |= loops
        record.optimizers |= {_number_of(run, optimizer) or 0}
        is_waiting = any(number not in record.optimizers for number, _ in run.live_optimizers())
        if not is_waiting or run.updates >= _MOST_UPDATES:
            self.finish()


class GradientAudit:
    """Follows a rank through what the rehearsal recorded, and learns which draws are per example.

    Attributes:
        loops: the numbers of those that the rehearsal trained on.
    """

    def __init__(self, run: ScriptRun, rehearsal: Rehearsal) -> None:
        self._run, self.loops, self._audited = run, rehearsal.loops, rehearsal.optimizers
        self._shapes, self._probes = deque(rehearsal.shapes), deque(rehearsal.probes)
        self._axes: dict[tuple[Any, ...], int | None] = {}
        self._axes_by_ndim: dict[tuple[str, int], int] = {}  # for shapes that come later
        self._tolerance = _EXACT if run.backend.device.type == "cpu" else _ROUNDED

    def expect_rounding(self) -> None:
        """The script computes in 16 bits."""
        self._tolerance = _ROUNDED

    def axis(self, operation: str, shape: Shape, rows: list[int]) -> int | None:
        """Which axis of a draw, or of a batch norm's input, has only this rank's `rows`."""
        if operation == "batch_norm":
            self._tolerance = max(self._tolerance, _NORMALIZED)
        key = operation, shape, *rows
        if self._shapes and self._shapes[0][0] == operation:
            whole = self._shapes.popleft()[1]
            if rows and len(whole) == len(shape):
                axis = next((n for n, size in enumerate(shape) if size != whole[n]), None)
                self._axes.setdefault(key, axis)
                if axis is not None:
                    self._axes[key] = self._axes_by_ndim[operation, len(shape)] = axis
                return axis
        if rows and key not in self._axes:  # once, so that a recomputation gets the same answer
            # A wider draw is as random, so a wrong answer changes only which numbers come.
            like = self._axes_by_ndim.get((operation, len(shape)))
            fits = bool(shape) and any(shape[like or 0] % count == 0 for count in rows)
            is_likely = like is not None or torch.is_grad_enabled()  # else it may set a weight
            self._axes[key] = (like or 0) if fits and is_likely else None
        return self._axes.get(key)

    def after_backward(self, output: Tensor, is_split: bool) -> None:
        if (probe := self._next("backward")) is None:
            return
        run, loss = self._run, None
        if output.dtype in (torch.float16, torch.bfloat16):
            self.expect_rounding()
        if probe.loss is not None and output.numel() == 1:
            reduction: Any = "sum" if is_split and run.job.reduction == "sum" else "mean"
            own = output.detach().to(run.backend.device, torch.float32)
            loss = run.backend.all_reduce(own, reduction, name="audit").item()
        self._compare(probe, loss, _gradients(run))

    def after_update(self, optimizer: Any, loops: set[int]) -> None:
        run = self._run
        if (probe := self._next("update")) is not None:
            self._compare(probe, None, _gradients(run) | _buffers(run))
        elif run.job.reduction is None and (_number_of(run, optimizer) or 0) not in self._audited:
            run.refuse(
                "ranks",
                f"This {type(optimizer).__name__} steps too late for the one-rank rehearsal, so "
                "nothing shows how its loss combines the examples of a batch.",
                "Declare that with `--reduction mean` or `--reduction sum`.",
            )

    def _next(self, event: str) -> Probe | None:
        if not self._probes or self._run.job.reduction == "unchecked":
            return None
        if (probe := self._probes.popleft()).event != event:
            reason = f"Here the ranks reach a {event}, and one rank reached a {probe.event}."
            self._run.refuse("ranks", reason, f"Decide alike on all ranks, or {ACCEPT}")
        return probe

    def _compare(self, whole: Probe, loss: float | None, ours: dict[str, list[float]]) -> None:
        run, (loss_tolerance, tolerance) = self._run, self._tolerance
        errors = _errors(whole.tensors, ours, factor=1)
        worst = max(errors, key=errors.__getitem__, default="")
        if errors.get(worst, 0) > tolerance:
            found = f"{_described(run, worst)} differs by {errors[worst]:.2%}"
        elif loss and whole.loss and abs(loss - whole.loss) > loss_tolerance * max(1, abs(loss)):
            found = f"their loss is {loss:.6g} and not {whole.loss:.6g}"
        else:
            return
        ranks, is_sum = run.backend.world_size, run.job.reduction == "sum"
        other = _errors(whole.tensors, ours, factor=1 / ranks if is_sum else ranks)
        if other and max(other.values()) <= tolerance:
            kind = "mean" if is_sum else "sum"
            fix = f"The loss is a {kind} over the examples. Declare that with `--reduction {kind}`."
        else:
            fix = (
                "A weighted, masked or contrastive loss is not the mean of its parts, and neither "
                f"is one that mixes examples or is not seeded. Change that, or {ACCEPT}"
            )
        reason = f"{ranks} ranks do not take the step of one with the whole batch: {found}."
        run.refuse("ranks", reason, fix)


def _errors(
    whole: dict[str, list[float]], ours: dict[str, list[float]], factor: float
) -> dict[str, float]:
    """Each tensor's relative error. A gradient near zero is judged by the size of them all."""
    finite = {name: sums for name, sums in whole.items() if all(map(math.isfinite, sums))}
    floor = 0.01 * math.hypot(*(sums[0] for name, sums in finite.items() if "gradient" in name))
    errors = {}
    for name, (norm, *sums) in finite.items():
        if len(theirs := ours.get(name, [0.0] * (len(sums) + 1))[1:]) != len(sums):
            theirs = [math.inf] * len(sums)
        if name in ours or name.startswith("gradient"):  # a model may have been collected
            error = math.dist(sums, [factor * value for value in theirs])
            errors[name] = error / max(norm, floor, 1e-12) if math.isfinite(error) else math.inf
    return errors
