"""K-FAC's factors on one rank: updating and decomposing them, and preconditioning gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from samestep.backends.base import Backend
from samestep.distributed.assignment import Assignment, ByOwner, InLockstep, rounds
from samestep.distributed.buckets import send
from samestep.engine.gradients.dense import SPARSE_GRADIENT, is_sparse
from samestep.engine.rules.rule import commit
from samestep.optimizers.kfac import placement
from samestep.optimizers.kfac.estimates import Tally
from samestep.optimizers.kfac.methods import Method, Parts
from samestep.optimizers.kfac.selection import FACTORS, Block
from samestep.optimizers.kfac.symmetric import pack, unpack
from samestep.state.slots import Slot
from samestep.utils.torch_internals import has_unscaled

T = TypeVar("T")


class Curvature:
    """Every layer's factors, and the decompositions of the layers that this rank works on.

    Attributes:
        factors: each layer's "A" and "G", which are the same on every rank.
        decompositions: by layer index, for this rank's layers only.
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
        self._index_of = {block.weight: index for index, block in enumerate(blocks)}
        self.factors: list[Parts] = []
        self.decompositions: dict[int, Parts] = {}
        row, column = backend.subgroup(grid.rows), backend.subgroup(grid.columns)
        sides, self._column = [block.sides for block in blocks], column
        self._layers: Assignment
        self._my_factors: Assignment
        if backend.world_size > 1 and not backend.capabilities.eager:
            self._layers = InLockstep(row, sides, backend.tensor)
            self._my_factors = InLockstep(column, self._my_sides(), backend.tensor)
            self.workers = placement.workers_in_lockstep(sides, grid)
            # Ranks that run one graph must allocate in one order, so all of them store a round's
            # decomposition with the same weight: that of its first layer.
            homes = [layers[0] for layers in rounds(sides, row.world_size)]
        else:
            placements = placement.assign(sides, grid, strategy, split_factors)
            self._layers = ByOwner(row, [placed.column for placed in placements])
            owners = [owner for layer in self._layers.mine for owner in placements[layer].owners]
            self._my_factors = ByOwner(column, [owner // grid.width for owner in owners])
            self.workers = [tuple(grid.columns[placed.column]) for placed in placements]
            homes = self._layers.mine
        self._layer_stored_with = dict(zip(homes, self._layers.mine, strict=True))

    def slots(self, param: Tensor, damping: float) -> list[Slot]:
        """A weight's slots. They start as identities, which stay if a first decomposition fails."""
        if (layer := self._index_of.get(param)) is None:
            return []
        sides = self.blocks[layer].sides
        parts = dict(zip(FACTORS, map(torch.eye, sides), strict=True))
        if layer in self._layer_stored_with:
            a, g = (self.method.of_identity(side, damping) for side in sides)
            parts |= decomposition_of(a, g, torch.tensor(damping))
        return [Slot(key, part.shape, torch.float32, part) for key, part in parts.items()]

    def bind(self, state: Mapping[Tensor, Parts]) -> None:
        """Point `factors` and `decompositions` at the allocated slots."""
        self.factors = [{key: state[block.weight][key] for key in FACTORS} for block in self.blocks]
        for home, layer in self._layer_stored_with.items():
            block = self.blocks[home]
            self.decompositions[layer] = {k: state[block.weight][k] for k in self.shapes(block)}

    def as_slots(self, layers: Sequence[Parts]) -> list[Parts]:
        """The value of each weight's slots, given what this rank keeps of each layer."""
        slots = [{key: parts[key] for key in FACTORS} for parts in layers]
        for home, layer in self._layer_stored_with.items():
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
            updated = [unpack(mean, len(old)) for mean, old in zip(means, stored, strict=True)]
        pairs = zip(stored, updated, strict=True)
        commit([(factor, new) for factor, new in pairs if new is not factor], due)
        return counts if due is None else counts * due.float()

    def refresh(self, damping: Tensor, due: Tensor | None) -> Tensor:
        """Decompose the factors. Returns 1 for each layer that kept its old decomposition."""
        method, sides = self.method, self._my_sides()
        a, g = (self._layers.take([factors[name] for factors in self.factors]) for name in FACTORS)
        mine = self._my_factors.take([factor for pair in zip(a, g, strict=True) for factor in pair])
        parts = [method.decompose(factor, damping) for factor in mine]
        if self._column.world_size > 1:
            shapes = [(method.message_size(side),) for side in sides]
            messages = list(map(method.to_message, parts))
            messages = self._my_factors.share(messages, shapes, "K-FAC decompositions")
            parts = list(map(method.from_message, messages, sides))
        failed = []
        for index, stored in enumerate(self.decompositions.values()):
            # Every worker tests the same numbers, so all agree without communicating.
            new = decomposition_of(parts[2 * index], parts[2 * index + 1], damping)
            good = torch.isfinite(torch.stack([part.sum() for part in new.values()]).sum())
            commit([(stored[key], new[key]) for key in stored], good if due is None else good & due)
            failed.append(1 - good.float())
        scalars = [()] * len(self.blocks)
        failures = torch.stack(self._layers.share(failed, scalars, "K-FAC failures"))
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


def rewrite_grads(curvature: Curvature, lr: Tensor, kl_clip: Tensor | None, scaler: Any) -> Tensor:
    """Replace each layer's D with νP, where ν is the KL clip's factor. Any loss scale is kept.

    Returns False, and changes no gradient, if any is not finite.
    """
    blocks = curvature.blocks
    if any(is_sparse(param.grad) for block in blocks for param in block.params):
        raise RuntimeError(SPARSE_GRADIENT)
    found = [block.read_gradient() for block in blocks]
    # Zeros stand in for an unused layer, so that the ranks' messages keep their sizes.
    gradients = [
        lr.new_zeros(block.sides[::-1]) if gradient is None else gradient
        for block, gradient in zip(blocks, found, strict=True)
    ]
    results = curvature.precondition(gradients)
    pairs = list(zip(results, gradients, strict=True))
    if isinstance(scaler, torch.amp.GradScaler) and not has_unscaled(scaler):
        loss_scale = scaler.scale(lr.new_ones(()))  # P is linear in D, and only ν is not
        pairs = [(p / loss_scale, d / loss_scale) for p, d in pairs]
    inner = torch.stack([(p * d).sum() for p, d in pairs]).sum()
    finite = torch.isfinite(inner)
    scale = None if kl_clip is None else (kl_clip / (lr * lr * inner).abs()).sqrt().clamp(max=1)
    for block, gradient, result in zip(blocks, found, results, strict=True):
        if gradient is not None:
            block.write_gradient(result if scale is None else result * scale, finite)
    return finite
