"""Makes a function's kernel when it is first needed, or says why there can be none."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from samestep._errors import SetupError
from samestep.engine.fusion import native, self_test, tensor_table
from samestep.engine.fusion.kernel import LAUNCHERS, Columns, Kernel, is_plain
from samestep.engine.fusion.recording import Constants, Tape, Unfit
from samestep.engine.fusion.tracing import Lacking, Signature, tape_of, trace

Function = Callable[..., Tensor | None]

_MOST_GRAPHS = 32  # for one set of parameters. More would spend the run on compiling

_kernels: dict[Hashable, Kernel | Unfit] = {}  # by graph, so that it holds nothing of a user's
_known: dict[Signature, tuple[Kernel | Unfit, Constants]] = {}
_building = threading.RLock()


def has_kernels(device: torch.device, required: bool) -> bool:
    """Whether `device` can run any. If not, it says why: once, or by an error if `required`."""
    if device.type not in LAUNCHERS:
        native.give_up(f"A step on a {device.type} device cannot be fused.", required=False)
        return False
    return tensor_table.is_available(required)


class Kernels:
    """Those of functions whose operands are `vectors` or not, on a device that `has_kernels`.

    Args:
        required: what could be compiled but is not raises an error, and no mere warning.
        private: the functions are remembered only as long as this lasts.
    """

    def __init__(self, vectors: tuple[bool, ...], required: bool, private: bool = False) -> None:
        self._vectors, self._required = vectors, required
        self._known = {} if private else _known

    def get(
        self, function: Function, columns: Columns, shared: list[Tensor]
    ) -> tuple[Kernel, list[Tensor]] | None:
        """The kernel for the first parameter's dtypes, and all the scalars that it takes.

        A function's `constants`, if it has any, are those that a recording of it would have now.
        """
        dtypes = tuple(tensor.dtype for tensor in (*(column[0] for column in columns), *shared))
        signature = Signature(function, columns[0][0].device, self._vectors, dtypes)
        if (known := self._known.get(signature)) is None:
            if len(self._known) >= _MOST_GRAPHS and self._known is not _known:
                native.give_up(f"{function} keeps changing its operations.", required=False)
                return None
            known = self._known[signature] = _find(signature, shared)
        found, constants = known
        if isinstance(found, Kernel):
            constants = getattr(function, "constants", constants)
            return found, shared + [_uploaded(*pair, signature.device) for pair in constants]
        native.give_up(f"{function} {found.reason}", self._required and found.is_error)
        return None

    def run(
        self, function: Function, columns: Columns, shared: list[Tensor]
    ) -> list[Tensor] | None:
        """Do `function(*operands, *shared)` for each parameter. See `Signature`.

        Returns its results in some vectors, or None if there is no kernel and nothing was done.
        """
        if (found := self.get(function, columns, shared)) is None:
            return None
        kernel, scalars = found
        results, misfits = kernel(columns, scalars)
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
            if found := self.get(function, copies, shared):
                kernel, scalars = found
                results, still_misfits = kernel(copies, scalars)
                if not still_misfits:
                    for place in filter(flags.__getitem__, kernel.written):
                        operands[place].copy_(copies[place][0])
                    return results
        native.give_up("A kernel takes only plain tensors, of one shape and device.", False)
        result = function(*operands, *shared)
        return [] if result is None else [result.reshape(1)]


@functools.lru_cache(maxsize=1024)
def _uploaded(text: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(
        (float if dtype.is_floating_point else int)(text), dtype=dtype, device=device
    )


def _find(signature: Signature, shared: list[Tensor]) -> tuple[Kernel | Unfit, Constants]:
    try:
        tape = tape_of(signature)
    except Unfit as unfit:
        return Unfit(unfit.reason, unfit.is_error), ()  # without the frames
    if getattr(signature.function, "constants", tape.constants) != tape.constants:
        return Unfit("does something else at each call."), ()
    graph = tape.nodes, tape.result, *signature[1:]
    with _building:
        if graph not in _kernels:
            _kernels[graph] = _build(signature, tape, shared)
    return _kernels[graph], tape.constants


def _build(signature: Signature, tape: Tape, shared: list[Tensor]) -> Kernel | Unfit:
    constants = [_uploaded(*pair, signature.device) for pair in tape.constants]
    whole = signature._replace(dtypes=(*signature.dtypes, *(value.dtype for value in constants)))

    def run(columns: Columns, scalars: list[Tensor]) -> tuple[list[Tensor], object]:
        return kernel(columns, scalars + constants)

    try:
        traced = trace(whole, tape)
        kernel = Kernel(whole, traced)
        if self_test.agrees(run, signature, shared, traced.coarsest):
            return kernel
    except Lacking as lack:
        return Unfit(f"uses {lack}, which kernels lack.")
    except (SetupError, OSError) as error:
        return Unfit(f"has no kernel. {error}", is_error=True)
    return Unfit("has a kernel that differs from it on dummy data. Please report this.", True)
