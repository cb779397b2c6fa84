"""`for expert in busy.nonzero()`, which the host runs for every expert without asking the device.

So an idle expert's turn must leave no trace: it selects no rows, and whatever else it could
leave behind is a reason to read which experts are busy after all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from samestep.quirks.findings import Finding, PortabilityError
from samestep.quirks.mends.experts import turn_flags
from samestep.quirks.mends.experts.rows import PaddedRows
from samestep.quirks.mends.experts.rowwise import Call
from samestep.utils.callers import Site, calling_site
from samestep.utils.torch_internals import memory_id, next_node_number, version_of
from samestep.utils.trees import map_tensors, tensors_in

_HIDDEN_WRITES = ("batch_norm", "instance_norm", "backward")


class ExpertLoop:
    """One such loop.

    Args:
        origins: gets the loop and the turn of each tensor that a turn makes.

    Attributes:
        turn: the expert whose turn it is, if any.
    """

    def __init__(
        self,
        places: PaddedRows,
        origins: WeakTensorKeyDictionary,
        report: Callable[[Finding], None],
    ) -> None:
        self.turn: int | None = None
        self._busy, self._shape, self._report = places.selection.mask, places.row_shape, report
        self._flag = self._busy
        self._truth: list[bool] | None = None
        self._site = calling_site()
        self._origins = origins
        self._numbers = WeakTensorKeyDictionary()  # the loop's variable, which is on the host
        self._own_memory: set[int] = set()
        self._has_selected = False
        self._left_at: int | None = None
        self._first_node = 0

    def turns(self, caller: FrameType) -> Iterator[Tensor]:
        before, taken = _python_state(caller), []
        try:
            for expert in range(len(self._busy)):
                if self._truth is not None and not self._truth[expert]:
                    continue
                self._flag, number = self._busy[expert], torch.tensor(expert).view(self._shape)
                self._numbers[number], self._origins[number] = None, (self, expert)
                self._own_memory, self._first_node = set(), next_node_number()
                self.turn = self._left_at = expert
                yield number
                self.turn = self._left_at = None
                taken.append(expert)
                now = _python_state(caller)
                for name in (name for name in before if now.get(name) != before[name]):
                    self.require(taken, f"This loop changes `{name}`", self._site)
        finally:
            self.turn = None
        if not self._has_selected:
            self.require(taken, "This loop selects no rows", self._site)

    def check_exit(self) -> None:
        """Judge a `break`, which the generator itself cannot raise for."""
        if self.turn is None and (last := self._left_at) is not None:
            self._left_at = None
            self.require([last], "This loop is left early", self._site)

    def restricted(self, mask: Tensor) -> Tensor:
        """`mask`, or nothing of it in an idle expert's turn."""
        mask = mask & self._flag.expand(mask.shape)
        self._origins[mask], self._has_selected = (self, self.turn), True
        return mask

    def settle(self) -> list[bool]:
        """Read which experts are busy. The idle ones get no more turns."""
        if self._truth is None:
            self._truth = self._busy.tolist()
        return self._truth

    def admit(self, call: Call) -> Call:
        """The call to make in this turn in place of `call`."""
        assert self.turn is not None
        if any(rows.selection.mask not in self._origins for rows in call.rows):
            self.require(range(self.turn + 1), "This line uses rows chosen outside the turn")
        if self._is_of_numbers(call) or not any(t in self._numbers for t in call.tensors):
            return call
        args, kwargs = map_tensors(partial(self._operand, call), (call.args, call.kwargs))
        return call._replace(args=args, kwargs=kwargs)

    def run(self, call: Call) -> Any:
        """Make a call without padded rows, in a turn."""
        assert self.turn is not None
        older = [t for t in call.tensors if memory_id(t) not in self._own_memory]
        what = "This line changes a tensor from outside the loop"
        if call.writes and older and older[0] is call.args[0]:
            if self._truth is None:
                self._report(_unread(what, calling_site()))
            return call.run() if self.settle()[self.turn] else call.args[0]
        if call.name in _HIDDEN_WRITES and call.tensors[0].numel():
            self.require([self.turn], what)
        versions = list(map(version_of, older))
        result = call.run()
        if list(map(version_of, older)) != versions:
            self.require([self.turn], what)
        if self._is_of_numbers(call):
            self._numbers.update({t: None for t in tensors_in(result) if t.numel() == 1})
        self._note(call.tensors, result)
        return result

    def note_padded(self, call: Call, result: object) -> None:
        """A call took padded rows. In an idle turn, one that puts them back changes nothing."""
        if call.name.strip("_") in ("index_add", "setitem"):
            turn_flags.flag_weights(call.rows[-1].padded, self._first_node, self._flag)
            if memory_id(call.args[0]) in self._own_memory:
                self._note(call.args[:1], result)

    def _note(self, inputs: Iterable[Tensor], result: object) -> None:
        given = {id(tensor): memory_id(tensor) for tensor in inputs}
        for tensor in (tensor for tensor in tensors_in(result) if id(tensor) not in given):
            self._origins[tensor] = self, self.turn
            self._own_memory |= {memory_id(tensor)} - set(given.values())

    def _is_of_numbers(self, call: Call) -> bool:
        return bool(call.tensors) and all(tensor in self._numbers for tensor in call.tensors)

    def _operand(self, call: Call, tensor: Tensor) -> Any:
        if isinstance(tensor, PaddedRows):
            return tensor
        if tensor in self._numbers:
            if call.name in ("__getitem__", "__setitem__") and not tensor.ndim:
                return tensor.item()
            device = self._busy.device
            return torch.full(tensor.shape, tensor.item(), dtype=tensor.dtype, device=device)
        return tensor

    def require(self, experts: Iterable[int], what: str, site: Site | None = None) -> None:
        """What has happened is right only if these experts are busy."""
        finding = _unread(what, site or calling_site())
        if self._truth is None:
            self._report(finding)
        if not all(self.settle()[expert] for expert in experts):
            raise PortabilityError([finding])


def _python_state(frame: FrameType) -> dict[str, object]:
    """The counters and lists that a loop's body could change. It only serves to refuse."""
    held = dict(frame.f_locals)
    for owner, module in list(held.items()):
        if isinstance(module, nn.Module):
            held |= {f"{owner}.{name}": value for name, value in vars(module).items()}

    def summary(value: object) -> object:
        if isinstance(value, list | set | dict):
            return [
                summary(item) for item in (value.values() if isinstance(value, dict) else value)
            ]
        return repr(value) if isinstance(value, int | float | str) else None

    return {name: state for name, value in held.items() if (state := summary(value)) is not None}


def _unread(what: str, site: Site) -> Finding:
    reason = (
        f"{what}, so it matters which experts are busy, which only the device knows. "
        "A loop over them gives a turn to idle ones too."
    )
    fix = (
        "In the loop, only choose rows, compute on them and put them back with `index_add_`. "
        "On XLA, looping over `.tolist()` reads the busy experts, at the price of a stop."
    )
    return Finding("dynamic-shape", *site, reason, fix)
