"""Dropout masks as a hash of the seed, the step, the call, and an entry's place in the whole batch.

It uses only int64 `+`, `*` and `%`: the wafer has no shifts, and XLA divides in floats.
"""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from samestep._errors import SetupError
from samestep._warnings import warn
from samestep.backends.loop.records import Carried
from samestep.backends.loop.rows import LOST, Rows, unseen

_PRIME = 2**31 - 1  # so that a product of two residues fits in int64


def residue(*parts: object) -> int:
    """A number that looks random, and that int32 can hold."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest(), "big") % _PRIME


def _fifth_power(x: Tensor) -> Tensor:
    # It permutes the residues, since 5 does not divide _PRIME - 1.
    square = x * x % _PRIME
    return square * square % _PRIME * x % _PRIME


class Masks:
    """The masks of one step.

    Each example counts its own calls, so it gets the same masks in any micro-batch.
    """

    def __init__(self, state: Carried, ranks: int, size: int) -> None:
        """Each of `ranks` ranks has `size` examples, where that is known."""
        self._state, self._ranks, self._size = state, ranks, size
        self._counts: Counter[int | None] = Counter()
        self._calls: dict[int, tuple[int, Rows | None]] = {}
        self._key: Tensor | None = None

    @property
    def were_drawn(self) -> bool:
        return bool(self._calls)

    def draw(self, shape: Sequence[int], rows: Rows | None, chance: float) -> Tensor:
        """A bool tensor on the device, in which each entry is True with this `chance`."""
        if torch._guards.active_fake_mode() is not None:  # noqa: SLF001
            raise SetupError(
                f"torch {torch.__version__} would compile dropout with masks of its own. Use a "
                "newer torch, an uncompiled model, or backend.seed(n, portable=False)."
            )
        call, rows = self._identify(shape, rows)
        if self._key is None:
            seed, step = self._state["seed"].long(), self._state["step"].long()
            self._key = _fifth_power((_fifth_power(seed) + step + residue("step")) % _PRIME)
        stride, start = (
            self._key * residue(call, part, rows is None) + residue(call, part) for part in "ab"
        )
        places = self._places(math.prod(shape), rows)
        draws = _fifth_power((places * (stride % (_PRIME - 1) + 1) + start % _PRIME) % _PRIME)
        return (draws < round(chance * _PRIME)).view(shape)

    def _identify(self, shape: Sequence[int], rows: Rows | None) -> tuple[int, Rows | None]:
        # Gradient checkpointing rewinds torch's generator to repeat a mask. So a draw from it
        # serves as the name of a call, though it never enters the mask.
        with unseen():
            name = int(torch.randint(2**62, (), device="cpu"))
        if torch._C._current_graph_task_id() != -1:  # noqa: SLF001
            if name not in self._calls:
                raise SetupError(
                    "Portable dropout ran during backward(), and repeats no call of this step's "
                    "forward pass. Checkpoint with preserve_rng_state=True, and call backward() "
                    "in the same step."
                )
            return self._calls[name]
        rows = self._settled(shape, rows)
        owners: Sequence[int | None] = [None] if rows is None else rows.examples
        owners = owners or range(self._size or 1)
        if name in self._calls:
            return self._calls[name][0], rows
        call = max(self._counts[owner] for owner in owners)
        for owner in owners:
            self._counts[owner] = call + 1
        self._calls[name] = call, rows
        return call, rows

    def _settled(self, shape: Sequence[int], rows: Rows | None) -> Rows | None:
        if rows is None and self._size:  # such as a weight, whose mask all ranks share
            return None
        if rows and rows is not LOST and math.prod(shape) % (rows.outer * len(rows.examples)) == 0:
            return rows
        if self._ranks > 1:
            warn(
                f"Portable dropout cannot tell where the examples are in a tensor of shape "
                f"{tuple(shape)}. Unless they come first in it, and in order, its masks differ "
                "from those on another number of ranks. They are followed from the tensors among "
                "the step's arguments."
            )
        return LOST

    def _places(self, entries: int, rows: Rows | None) -> Tensor:
        """For each entry, where it would be if one rank had the whole batch."""
        rank = self._state["rank"].long()

        def count(stop: int) -> Tensor:
            return torch.arange(stop, device=rank.device)

        if rows is None:
            return count(entries)
        if rows is LOST:
            return count(entries) + rank * entries
        examples, each = rows.examples, entries // len(rows.examples)
        own = count(len(examples)) * examples.step + examples.start + rank * self._size
        return own.view(1, -1, 1) * each + count(each).view(rows.outer, 1, -1)
