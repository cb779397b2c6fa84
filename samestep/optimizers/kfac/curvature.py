"""K-FAC's tensors on one rank, and the three things that a step does with them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from samestep.backends.base import Backend
from samestep.distributed.assignment import Assignment, ByOwner, InLockstep
from samestep.distributed.buckets import into_buckets, join
from samestep.engine.rules import commit
from samestep.optimizers.kfac import placement
from samestep.optimizers.kfac.estimates import Tally
from samestep.optimizers.kfac.methods import Method, Parts
from samestep.optimizers.kfac.selection import FACTORS, Block
from samestep.optimizers.kfac.symmetric import pack, triangle_size, unpack

T = TypeVar("T")


class Curvature:
    """Every layer's factors, and the decompositions of the layers that this rank works on.

    Attributes:
        factors: each layer's "A" and "G", which are the same on every rank.
        decompositions: by layer number, for this rank's layers only.
        workers: for each layer, the ranks that hold its decomposition.
    """

    def __init__(
        self,
        backend: Backend,
        blocks: Sequence[Block],
        method: Method,
        grid: placement.Grid,
        strategy: str,
        split_factors: bool,
    ) -> None:
        self.backend, self.blocks, self.method = backend, blocks, method
        self.factors: list[Parts] = []
        self.decompositions: dict[int, Parts] = {}
        row, column = backend.subgroup(grid.rows), backend.subgroup(grid.columns)
        sides, self._column = [block.sides for block in blocks], column
        self._layers: Assignment
        self._their_factors: Assignment
        if backend.world_size > 1 and not backend.capabilities.eager:
            self._layers = InLockstep(backend, row, sides)
            self._their_factors = InLockstep(backend, column, self._my_sides())
            self.workers = placement.workers_in_lockstep(sides, grid)
        else:
            places = placement.assign(sides, grid, strategy, split_factors)
            self._layers = ByOwner(row, [place.column for place in places])
            owners = [owner for layer in self._layers.mine for owner in places[layer].owners]
            self._their_factors = ByOwner(column, [owner // grid.width for owner in owners])
            self.workers = [tuple(grid.columns[place.column]) for place in places]

    def allocate(self, damping: float) -> None:
        """Start from identities, which also stand in if the first decomposition fails."""

        def upload(parts: Parts) -> Parts:
            return {key: self.backend.tensor(part, torch.float32) for key, part in parts.items()}

        for block in self.blocks:
            self.factors.append(
                upload(dict(zip(FACTORS, map(torch.eye, block.sides), strict=True)))
            )
        for layer in self._layers.mine:
            a, g = (self.method.of_identity(side, damping) for side in self.blocks[layer].sides)
            self.decompositions[layer] = upload(decomposition_of(a, g, torch.tensor(damping)))

    def update_factors(
        self, tallies: Mapping[tuple[Block, str], Tally], decay: Tensor, due: Tensor | None
    ) -> Tensor:
        """A ← αA + (1 − α)Â and the same for G, averaged over the ranks.

        Returns how many of each layer's estimates were dropped, on all ranks together.
        """
        stored, updated, dropped = [], [], []
        for block, factors in zip(self.blocks, self.factors, strict=True):
            lost = torch.zeros_like(decay)
            for name, factor in factors.items():
                new = factor
                if tally := tallies.get((block, name)):
                    # Without a finite estimate the total is 0, and the factor stays as it is.
                    share = (1 - decay) * tally.finite.clamp(max=1)
                    weight = share / tally.finite.clamp(min=1)
                    new = torch.addcmul(factor * (1 - share), tally.total, weight)
                    lost = lost + (tally.seen - tally.finite)
                stored.append(factor)
                updated.append(new)
            dropped.append(lost)
        counts = torch.stack(dropped)
        if self.backend.world_size > 1:
            updated, counts = self._average(updated, counts)
        pairs = zip(stored, updated, strict=True)
        commit([(factor, new) for factor, new in pairs if new is not factor], due)
        return counts if due is None else counts * due.float()

    def refresh(self, damping: Tensor, due: Tensor | None) -> Tensor:
        """Decompose the factors. Returns 1 for each layer that kept its old decomposition."""
        method, sides = self.method, self._my_sides()
        a, g = (self._layers.take([factors[name] for factors in self.factors]) for name in FACTORS)
        mine = self._their_factors.take(
            [factor for pair in zip(a, g, strict=True) for factor in pair]
        )
        parts = [method.decompose(factor, damping) for factor in mine]
        if self._column.world_size > 1:
            shapes = [(method.message_size(side),) for side in sides]
            messages = list(map(method.to_message, parts))
            messages = self._their_factors.share(messages, shapes, "K-FAC decompositions")
            parts = list(map(method.from_message, messages, sides))
        failed = []
        for index, stored in enumerate(self.decompositions.values()):
            # Every worker judges the same numbers, so they agree without asking each other.
            new = decomposition_of(parts[2 * index], parts[2 * index + 1], damping)
            good = torch.isfinite(torch.stack([part.sum() for part in new.values()]).sum())
            commit([(stored[key], new[key]) for key in stored], good if due is None else good & due)
            failed.append(1 - good.float())
        failures = torch.stack(
            self._layers.share(failed, [()] * len(self.blocks), "K-FAC failures")
        )
        return failures if due is None else failures * due.float()

    def precondition(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """P for every layer, from its D."""
        mine = zip(self._layers.take(gradients), self.decompositions.values(), strict=True)
        results = [self.method.precondition(*pair) for pair in mine]
        return self._layers.share(results, [tuple(d.shape) for d in gradients], "K-FAC gradients")

    def tensors(self, layer: int) -> Parts:
        """All that this rank keeps for a layer."""
        return self.factors[layer] | self.decompositions.get(layer, {})

    def shapes(self, block: Block) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor in a layer's decomposition."""
        a, g = map(self.method.shapes, block.sides)
        return decomposition_of(a, g, ())

    def gather(self, key: str) -> list[Tensor]:
        """One tensor of every layer's decomposition, wherever it is held. A collective."""
        mine = [stored[key] for stored in self.decompositions.values()]
        shapes = [self.shapes(block)[key] for block in self.blocks]
        with self.backend.graph():
            return self._layers.share(mine, shapes, f"K-FAC {key}")

    def _my_sides(self) -> list[int]:
        return [side for layer in self._layers.mine for side in self.blocks[layer].sides]

    def _average(self, factors: list[Tensor], counts: Tensor) -> tuple[list[Tensor], Tensor]:
        """The mean of each factor over the ranks, and the sum of `counts`."""
        ranks, sizes = self.backend.world_size, [triangle_size(len(f)) for f in factors]
        buckets = into_buckets(range(len(factors)), lambda item: 4 * sizes[item], lambda _: None)
        pending = []
        for index, bucket in enumerate(buckets):
            shares = join([pack(factors[item]) for item in bucket]) / ranks  # a sum could overflow
            flat = torch.cat([shares, counts]) if index == 0 else shares
            pending.append(self.backend.sum_in_place(flat, f"K-FAC factors, bucket {index}"))
        means = []
        for bucket, message in zip(buckets, pending, strict=True):
            total, start = message.wait(), 0
            for item in bucket:
                means.append(unpack(total[start : start + sizes[item]], len(factors[item])))
                start += sizes[item]
        return means, pending[0].wait()[-len(counts) :]


def decomposition_of(a: Mapping[str, T], g: Mapping[str, T], damping: T) -> dict[str, T]:
    """The parts of a layer's two factors and its damping, under their stored names."""
    parts = {f"A_{key}": a[key] for key in a} | {f"G_{key}": g[key] for key in g}
    return parts | {"damping": damping}
