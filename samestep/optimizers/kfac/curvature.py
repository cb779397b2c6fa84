"""K-FAC's tensors on one rank, and the three things that a step does with them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from samestep.backends.base import Backend
from samestep.distributed.assignment import Assignment, ByOwner, InLockstep, rounds
from samestep.distributed.buckets import send
from samestep.engine.rules.rule import commit
from samestep.optimizers.kfac import placement
from samestep.optimizers.kfac.estimates import Tally
from samestep.optimizers.kfac.methods import Method, Parts
from samestep.optimizers.kfac.selection import FACTORS, Block
from samestep.optimizers.kfac.symmetric import pack, unpack
from samestep.state.slots import Slot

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
        self._numbers = {block.weight: number for number, block in enumerate(blocks)}
        self.factors: list[Parts] = []
        self.decompositions: dict[int, Parts] = {}
        row, column = backend.subgroup(grid.rows), backend.subgroup(grid.columns)
        sides, self._column = [block.sides for block in blocks], column
        self._layers: Assignment
        self._their_factors: Assignment
        if backend.world_size > 1 and not backend.capabilities.eager:
            self._layers = InLockstep(row, sides, backend.tensor)
            self._their_factors = InLockstep(column, self._my_sides(), backend.tensor)
            self.workers = placement.workers_in_lockstep(sides, grid)
            # Ranks that run one graph must make their tensors in one order, so beside one weight.
            homes = [layers[0] for layers in rounds(sides, row.world_size)]
        else:
            places = placement.assign(sides, grid, strategy, split_factors)
            self._layers = ByOwner(row, [place.column for place in places])
            owners = [owner for layer in self._layers.mine for owner in places[layer].owners]
            self._their_factors = ByOwner(column, [owner // grid.width for owner in owners])
            self.workers = [tuple(grid.columns[place.column]) for place in places]
            homes = self._layers.mine
        self._kept_beside = dict(zip(homes, self._layers.mine, strict=True))

    def slots(self, param: Tensor, damping: float) -> list[Slot]:
        """Identities, which also stand in if the first decomposition fails, beside each weight."""
        if (layer := self._numbers.get(param)) is None:
            return []
        sides = self.blocks[layer].sides
        parts = dict(zip(FACTORS, map(torch.eye, sides), strict=True))
        if layer in self._kept_beside:
            a, g = (self.method.of_identity(side, damping) for side in sides)
            parts |= decomposition_of(a, g, torch.tensor(damping))
        return [Slot(key, part.shape, torch.float32, part) for key, part in parts.items()]

    def work_on(self, state: Mapping[Tensor, Parts]) -> None:
        """Take the tensors of those slots."""
        self.factors = [{key: state[it.weight][key] for key in FACTORS} for it in self.blocks]
        for home, layer in self._kept_beside.items():
            block = self.blocks[home]
            self.decompositions[layer] = {k: state[block.weight][k] for k in self.shapes(block)}

    def as_slots(self, layers: Sequence[Parts]) -> list[Parts]:
        """The value of each weight's slots, given what this rank keeps of each layer."""
        slots = [{key: parts[key] for key in FACTORS} for parts in layers]
        for home, layer in self._kept_beside.items():
            slots[home] = layers[layer] | slots[home]
        return slots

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
        backend, counts = self.backend, torch.stack(dropped)
        if backend.world_size > 1:
            # Divided first, since a sum could overflow.
            shares = [pack(factor) / backend.world_size for factor in updated]
            *means, counts = send(
                [*shares, counts],
                lambda flat, _, name: backend.sum_in_place(flat, name),
                "K-FAC factors",
            )
            updated = [
                unpack(mean, len(factor)) for mean, factor in zip(means, stored, strict=True)
            ]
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


def decomposition_of(a: Mapping[str, T], g: Mapping[str, T], damping: T) -> dict[str, T]:
    """The parts of a layer's two factors and its damping, under their stored names."""
    parts = {f"A_{key}": a[key] for key in a} | {f"G_{key}": g[key] for key in g}
    return parts | {"damping": damping}
