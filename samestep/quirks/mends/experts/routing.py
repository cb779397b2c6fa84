"""Follows a step from its router on, and pads the rows that it selects for each expert."""

from __future__ import annotations

import dis
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from samestep.quirks.findings import Finding
from samestep.quirks.host_tensors import HOST_DEVICE
from samestep.quirks.mends.experts.expert_loop import ExpertLoop
from samestep.quirks.mends.experts.rows import PaddedRows, Selection, with_true_rows
from samestep.quirks.mends.experts.rowwise import Call, assign_by_mask, on_padded_rows
from samestep.utils.callers import Site, calling_site
from samestep.utils.torch_internals import version_of
from samestep.utils.trees import tensors_in

#: Before one of these has run, a mask selects its true rows, as it does anywhere else.
ROUTERS = {"topk", "argmax", "max", "multinomial", "one_hot"}


class Routing:
    """One step's, or one recomputation's.

    Args:
        report: is told of each reason why the host must read a mask. It may raise.

    Attributes:
        device: that of the router, once one has run.
        is_busy: the calls now being made are its own.
        has_padded: some rows were padded.
    """

    def __init__(self, report: Callable[[Finding], None]) -> None:
        self._counts: set[int] = set()  # how many experts there may be
        self.is_busy = self.has_padded = False
        self.device: torch.device | None = None
        self._report = report
        self._selections = WeakTensorKeyDictionary()
        self._made: weakref.WeakKeyDictionary[Selection, Site] = weakref.WeakKeyDictionary()
        self._loop: ExpertLoop | None = None  # the latest
        self._origins = WeakTensorKeyDictionary()

    def resumed(self) -> Routing:
        """One for recomputing what the step does next."""
        again = Routing(self._report)
        again._counts, again.device = set(self._counts), self.device
        again.has_padded = self.has_padded  # its arguments may be padded rows
        return again

    def note_router(self, name: str, args: object, result: object) -> None:
        """One of `ROUTERS` has returned."""
        for indices in tensors_in(result):
            if indices.dtype is torch.long and indices.device is not HOST_DEVICE:
                self.device = indices.device
                if name == "topk" and indices.ndim > 1:
                    count = next(tensors_in(args)).shape[-1]
                    self._counts |= {count, count + 1}  # some add an expert that stands for none

    def is_concerned(self, name: str, arguments: object) -> bool:
        """Whether a call must go through `run`."""
        if self._loop or name in ("nonzero", "argwhere", "where"):
            return True
        if name in ("__getitem__", "__setitem__") and any(map(_is_mask, tensors_in(arguments))):
            return True
        return self.has_padded and any(isinstance(t, PaddedRows) for t in tensors_in(arguments))

    def run(self, call: Call) -> Any:
        """The result of `call`, or `NotImplemented` if it is an ordinary one after all."""
        self._check_origins(call)
        loop = self._open_loop()
        call = call if loop is None else loop.admit(call)
        if (result := self._padded(call)) is not NotImplemented:
            if loop is not None:
                loop.note_padded(call, result)
            return result
        if loop is None:
            return call.run(with_true_rows) if call.rows else NotImplemented
        args, kwargs = with_true_rows((call.args, call.kwargs))
        return loop.run(call._replace(args=args, kwargs=kwargs))

    def _check_origins(self, call: Call) -> None:
        if self._loop is not None:
            self._loop.check_exit()
        for tensor in call.tensors if self._origins else ():
            key = tensor.selection.mask if isinstance(tensor, PaddedRows) else tensor
            loop, turn = self._origins.get(key, (None, None))
            if loop is not None and loop.turn != turn:
                loop.require([turn], "This line uses a tensor from one expert's turn")

    def finish(self) -> None:
        """The step is over. Rows that outlive it will be read, if only by the host."""
        if self._loop is not None:
            self._loop.check_exit()
        self._selections.clear()
        if any(not selection.is_read for selection in self._made):
            gc.collect()
        for selection, site in list(self._made.items()):
            if not selection.is_read:
                self._report(_uncounted(site, "The rows that this line selects outlive the step"))

    def _padded(self, call: Call) -> Any:
        if any(rows.selection.is_read for rows in call.rows):
            return NotImplemented
        if call.name in ("__getitem__", "__setitem__") and not isinstance(call.args[0], PaddedRows):
            index = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
            if index and _is_mask(index[0]):
                return self._by_mask(call, index[0], index[1:])
        if call.rows:
            return on_padded_rows(call)
        is_where = call.name == "where" and len(call.args) == 1 and not call.kwargs
        if is_where or (call.name in ("nonzero", "argwhere") and "out" not in call.kwargs):
            return self._nonzero(call.tensors[0], is_where or call.kwargs.get("as_tuple", False))
        return NotImplemented

    def _nonzero(self, mask: Tensor, as_tuple: bool) -> Any:
        if (selection := self._select(mask)) is None:
            return NotImplemented
        parts = selection.coordinates()
        parts = parts if as_tuple else [torch.stack(torch.broadcast_tensors(*parts), -1)]
        places = tuple(PaddedRows(selection, part) for part in parts)
        for rows in places:
            rows.is_places = True
        return places if as_tuple else places[0]

    def _by_mask(self, call: Call, mask: Tensor, rest: tuple[Any, ...]) -> Any:
        source, value = call.args[0], call.argument(2, "")
        is_read = call.name == "__getitem__"
        if source.shape[: mask.ndim] != mask.shape or source.device != mask.device:
            return NotImplemented
        if (
            not (is_read or isinstance(value, PaddedRows))
            or (selection := self._select(mask)) is None
        ):
            return NotImplemented
        if rest:
            index = (*(PaddedRows(selection, part) for part in selection.coordinates()), *rest)
            return on_padded_rows(call._replace(args=(source, index, *call.args[2:])))
        if is_read:
            return PaddedRows(selection, selection.filled(source, 1))
        return assign_by_mask(source, selection, value)

    def _select(self, mask: Tensor) -> Selection | None:
        """One for each mask, so that `x[mask]` and `weights[mask]` may meet."""
        if (
            not (mask.ndim and mask.numel())
            or mask.device != self.device
            or mask.device is HOST_DEVICE
        ):
            return None
        loop = self._open_loop()
        state = version_of(mask), loop, loop and loop.turn
        known, selection = self._selections.get(mask, (None, None))
        if known != state or mask.is_inference():
            true = mask.clone() if mask.dtype is torch.bool else mask != 0
            true = true if loop is None else loop.restricted(true)
            selection = Selection(true, self._on_read, self._iterate)
            self._selections[mask], self._made[selection] = (state, selection), calling_site()
            self.has_padded = True
        return None if selection.is_read else selection

    def _on_read(self) -> None:
        self._report(
            _uncounted(calling_site(), "This line needs the number of rows that were chosen")
        )
        if loop := self._open_loop():
            loop.settle()

    def _iterate(self, rows: PaddedRows) -> Iterator[Tensor] | None:
        selection = rows.selection
        is_experts = selection.ndim == 1 and len(selection.mask) in self._counts
        if selection.is_read or not (rows.is_places and is_experts) or self._open_loop():
            return None
        caller = sys._getframe(2)  # noqa: SLF001
        if caller.f_code.co_code[caller.f_lasti] != dis.opmap["GET_ITER"]:
            return None  # `enumerate`, `zip` and `list` would count the idle experts
        loop = self._loop = ExpertLoop(rows, self._origins, self._report)
        return loop.turns(caller)

    def _open_loop(self) -> ExpertLoop | None:
        return self._loop if self._loop and self._loop.turn is not None else None


def _is_mask(index: object) -> bool:
    return (
        isinstance(index, Tensor)
        and not isinstance(index, PaddedRows)
        and index.dtype is torch.bool
    )


def _uncounted(site: Site, what: str) -> Finding:
    reason = (
        f"{what}, which only the device knows. XLA must stop and run its graph so far, and a "
        "wafer has no such shapes."
    )
    fix = (
        "Give the chosen rows only to what treats each by itself, and put them back with "
        "`index_add_` or an assignment. For their width, use `.size(-1)`. "
        "To count or average them, sum over the mask."
    )
    return Finding("dynamic-shape", *site, reason, fix)
