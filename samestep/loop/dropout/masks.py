"""Dropout masks as a hash of the seed, the step, the call and an element's index in the batch.

It uses only int64 `+`, `*` and `%`: the wafer has no shifts, and XLA divides in floats.
"""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from samestep._errors import SetupError
from samestep.loop.dropout.rows import LOST, Rows, Trail
from samestep.loop.loop_state import Carried
from samestep.quirks.mends.detours import unseen
from samestep.utils.torch_internals import in_backward

_PRIME = 2**31 - 1  # so that a product of two residues fits in int64


def residue(*parts: object) -> int:
    """A number that looks random, and that int32 can hold."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest(), "big") % _PRIME


def _fifth_power(x: Tensor) -> Tensor:
    # It permutes the residues, since 5 does not divide _PRIME - 1.
    square = x * x % _PRIME
    return square * square % _PRIME * x % _PRIME


class DropoutMasks:
    """The masks of one step.

    Each example counts its own calls, so it gets the same masks in any micro-batch.

    Gradient checkpointing repeats a mask by rewinding torch's RNG. So a call is identified by
    that RNG's state and by `position`, which rewinds with it. Neither enters the mask.

    Attributes:
        position: the masks drawn since the step began or the generator was seeded.
        saved_positions: `position` as each state was returned by `torch.get_rng_state`.
    """

    def __init__(self, state: Carried, ranks: int, size: int, on_key: Callable[[], object]) -> None:
        """Each of `ranks` ranks has `size` examples, where that is known.

        `on_key` is called once the step's number has been read.
        """
        self._state, self._ranks, self._size = state, ranks, size
        self._on_key = on_key
        self._counts: Counter[int | None] = Counter()
        self._calls: dict[tuple[int, int], tuple[int, Rows | None]] = {}
        self._key: Tensor | None = None
        self.position, self.saved_positions = 0, WeakIdKeyDictionary()

    @property
    def were_drawn(self) -> bool:
        return bool(self._calls)

    def close(self) -> None:
        """A live tensor is an output of XLA's graph, which must not depend on the collector."""
        self._key = None

    def draw(self, shape: Sequence[int], trail: Trail, probability: float) -> Tensor:
        """A bool tensor on the device, in which each element is True with this `probability`."""
        if torch._guards.active_fake_mode() is not None:  # noqa: SLF001
            raise SetupError(
                f"torch {torch.__version__} would compile dropout with masks of its own. Use a "
                "newer torch, an uncompiled model, or backend.seed(n, portable=False)."
            )
        call, rows = self._identify(shape, trail)
        if self._key is None:
            seed, step = self._state["seed"].long(), self._state["step"].long()
            self._key = _fifth_power((_fifth_power(seed) + step + residue("step")) % _PRIME)
            self._on_key()
        stride, start = (
            self._key * residue(call, part, rows is None) + residue(call, part) for part in "ab"
        )
        indices = self._indices(math.prod(shape), rows)
        draws = _fifth_power((indices * (stride % (_PRIME - 1) + 1) + start % _PRIME) % _PRIME)
        return (draws < round(probability * _PRIME)).view(shape)

    def _identify(self, shape: Sequence[int], trail: Trail) -> tuple[int, Rows | None]:
        with unseen():
            name = hash(torch.default_generator.get_state().numpy().tobytes()), self.position
        self.position += 1
        if in_backward():
            if name not in self._calls:
                raise SetupError(
                    "Portable dropout ran during backward(), and repeats no call of this step's "
                    "forward pass. Checkpoint with preserve_rng_state=True, and call backward() "
                    "in the same step."
                )
            return self._calls[name]
        rows = self._checked_rows(shape, trail)
        examples: Sequence[int | None] = [None] if rows is None else rows.examples
        examples = examples or range(self._size or 1)
        if name in self._calls:
            call = self._calls[name][0]
        else:
            call = max(self._counts[example] for example in examples)
            for example in examples:
                self._counts[example] = call + 1
        self._calls[name] = call, rows
        return call, rows

    def _checked_rows(self, shape: Sequence[int], trail: Trail) -> Rows | None:
        rows, is_sure = trail
        if rows is None:  # such as a weight, whose mask all ranks share
            rows = None if self._size else LOST
        elif rows is not LOST and math.prod(shape) % (rows.outer * len(rows.examples)):
            rows = LOST
        # On one rank, any numbering of the elements gives a sound mask.
        if self._ranks > 1 and (rows is LOST or not is_sure):
            raise SetupError(
                f"Portable dropout cannot tell where the examples are in a tensor of shape "
                f"{tuple(shape)}, so its mask would depend on the number of ranks. Pass the batch "
                "as the step's arguments, and compute this tensor from them, as torch.ones_like(x) "
                "does, or from parameters alone. Or give each rank masks of its own, with "
                "backend.seed(n + backend.rank)."
            )
        return rows

    def _indices(self, numel: int, rows: Rows | None) -> Tensor:
        """The index that each element would have if one rank had the whole batch."""
        rank = self._state["rank"].long()

        def count(stop: int) -> Tensor:
            return torch.arange(stop, device=rank.device)

        if rows is None:
            return count(numel)
        if rows is LOST:
            return count(numel) + rank * numel
        examples, per_example = rows.examples, numel // len(rows.examples)
        own = count(len(examples)) * examples.step + examples.start + rank * self._size
        return own.view(1, -1, 1) * per_example + count(per_example).view(rows.outer, 1, -1)
