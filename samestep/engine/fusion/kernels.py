"""Makes a function's kernel when it is first needed, or says why there can be none."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from samestep._errors import SetupError
from samestep.engine.fusion import native, survey, trial
from samestep.engine.fusion.kernel import LAUNCHERS, Columns, Kernel, is_plain
from samestep.engine.fusion.tracing import BySize, Lacking, Signature, trace

Function = Callable[..., Tensor | None]

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), "<")


class _Failure(NamedTuple):
    reason: str
    is_error: bool = True  # under fused=True


_kernels: dict[Signature, Kernel | _Failure] = {}
_building = threading.RLock()  # torch's tracer is not for two threads at once


def has_kernels(device: torch.device, required: bool) -> bool:
    """Whether `device` can run any. If not, it says why: once, or by an error if `required`."""
    if device.type not in LAUNCHERS:
        native.give_up(f"A step on a {device.type} device cannot be fused.", required=False)
        return False
    return survey.is_available(required)


class Kernels:
    """Those of functions whose operands are `vectors` or not, on a device that `has_kernels`.

    Args:
        required: what could be compiled but is not raises an error, and no mere warning.
        private: they, and so their functions, last only as long as this does.
    """

    def __init__(self, vectors: tuple[bool, ...], required: bool, private: bool = False) -> None:
        self._vectors, self._required = vectors, required
        self._built = {} if private else _kernels

    def get(self, function: Function, columns: Columns, shared: list[Tensor]) -> Kernel | None:
        """The kernel for the first parameter's dtypes."""
        dtypes = tuple(it.dtype for it in (*(column[0] for column in columns), *shared))
        signature = Signature(function, columns[0][0].device, self._vectors, dtypes)
        if (found := self._built.get(signature)) is None:
            with _building:
                found = self._built[signature] = _build(signature, shared)
        if isinstance(found, Kernel):
            return found
        native.give_up(found.reason, self._required and found.is_error)
        return None

    def run(
        self, function: Function, columns: Columns, shared: list[Tensor]
    ) -> list[Tensor] | None:
        """Do `function(*operands, *shared)` for each parameter. See `Signature`.

        Returns its results in some vectors, or None if there is no kernel and nothing was done.
        """
        if (kernel := self.get(function, columns, shared)) is None:
            return None
        results, misfits = kernel(columns, shared)
        for place, flags in misfits.items():
            results += self._run_misfit(function, [it[place] for it in columns], flags, shared)
        return results

    def _run_misfit(
        self, function: Function, operands: list[Tensor], flags: Sequence[int], shared: list[Tensor]
    ) -> list[Tensor]:
        """Tensors with gaps, or with another layout than the first, go through copies."""
        first, kinds = operands[0], zip(operands, self._vectors, strict=True)
        pairs = [(it, first if is_vector else it) for it, is_vector in kinds]
        if all(is_plain(a) and a.shape == b.shape and a.device == first.device for a, b in pairs):
            copies = [
                [torch.empty_like(like, dtype=it.dtype).copy_(it) if misfit else it]
                for (it, like), misfit in zip(pairs, flags, strict=True)
            ]
            if kernel := self.get(function, copies, shared):
                results, still_misfits = kernel(copies, shared)
                if not still_misfits:
                    for place in filter(flags.__getitem__, kernel.written):
                        operands[place].copy_(copies[place][0])
                    return results
        native.give_up("A kernel takes only plain tensors, of one shape and device.", False)
        result = function(*operands, *shared)
        return [] if result is None else [result.reshape(1)]


def _build(signature: Signature, shared: list[Tensor]) -> Kernel | _Failure:
    name = str(signature.function)
    try:
        traced = trace(signature)
    except Lacking as lack:
        return _Failure(f"{name} uses {lack}, which kernels lack.", is_error=False)
    except BySize:
        remedy = "Branch in `rule_for`, and write `n ** 0.5` for `math.sqrt(n)`."
        return _Failure(f"{name} branches on the size of a tensor, or converts it. {remedy}")
    except Exception as error:  # running it eagerly will show a real fault for what it is
        remedy = "Have it use only the tensors that it is given, and read no value from them."
        return _Failure(f"{name} cannot be traced{_described(error)}. {remedy}")
    if trial.depends_on_shapes(signature, shared, traced.coarsest):
        reason = f"{name} looks at shapes, though it is declared `elementwise` or `any_shape`."
        return _Failure(f"{reason} Look at them in `rule_for`.", is_error=False)
    try:
        kernel = Kernel(signature, traced)
        agrees = trial.agrees(kernel, signature, shared, traced.coarsest)
    except (SetupError, OSError) as error:
        return _Failure(str(error))
    if not agrees:
        remedy = "Unless the rule draws random numbers or branches on a size, please report this."
        return _Failure(f"The kernel for {name} differs from it on dummy data. {remedy}")
    return kernel


def _described(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [it for it in frames if not it.filename.startswith(_LIBRARIES)]
    where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    return f"{where} ({type(error).__name__}: {' '.join(str(error).split())[:120]})"
