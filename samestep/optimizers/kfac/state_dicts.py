"""The `layers` of a state dict, which depend neither on the index of ranks nor on placement."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from samestep.engine.precision import full_precision
from samestep.optimizers.kfac.curvature import Curvature, decomposition_of
from samestep.optimizers.kfac.methods import Inverse, Parts
from samestep.optimizers.kfac.selection import FACTORS


def export(curvature: Curvature) -> dict[str, Parts]:
    """A copy, on the host, of each layer's factors and decomposition. A collective."""

    def copy(tensor: Tensor) -> Tensor:
        return curvature.backend.to_host(tensor).clone(memory_format=torch.contiguous_format)

    layers = [{name: copy(factors[name]) for name in FACTORS} for factors in curvature.factors]
    for key in curvature.shapes(curvature.blocks[0]):
        for layer, tensor in zip(layers, curvature.gather(key), strict=True):
            layer[key] = copy(tensor)
    return {block.name: layer for block, layer in zip(curvature.blocks, layers, strict=True)}


def check(curvature: Curvature, layers: Any) -> list[str]:
    """Raise a `ValueError` unless `layers` fits. Returns those that lack our decomposition."""
    if not isinstance(layers, Mapping):
        raise ValueError("The state dict is not K-FAC's: `layers` must map names to factors.")
    names = [block.name for block in curvature.blocks]
    missing, extra = [n for n in names if n not in layers], [n for n in layers if n not in names]
    if missing or extra:
        raise ValueError(
            f"K-FAC's saved layers are not this model's: missing {missing}, unexpected {extra}. "
            "Build K-FAC on the same model, with the same skip_layers and max_factor_size."
        )
    undecomposed = []
    for block in curvature.blocks:
        saved = layers[block.name] if isinstance(layers[block.name], Mapping) else {}
        a, g = block.sides
        shapes: dict[str, tuple[int, ...]] = {"A": (a, a), "G": (g, g)}
        decomposition = curvature.shapes(block)
        if (decomposition.keys() - {"damping"}) & saved.keys():
            shapes |= decomposition
        else:
            undecomposed.append(block.name)
        for key, shape in shapes.items():
            value, what = saved.get(key), f"K-FAC's saved {key} of layer {block.name!r}"
            if not isinstance(value, Tensor) or not value.is_floating_point():
                raise ValueError(f"{what} is missing, or is not a tensor of floats.")
            if value.shape != shape:
                raise ValueError(f"{what} has shape {tuple(value.shape)}, but must have {shape}.")
            if not curvature.backend.to_host(value).float().isfinite().all():
                raise ValueError(f"{what} is not finite. Load an earlier checkpoint.")
    return undecomposed


def _with_decomposition(curvature: Curvature, saved: Parts, damping: float) -> Parts:
    """A saved layer, with a decomposition made from its factors on the host."""
    method = curvature.method
    if isinstance(method, Inverse):
        method = Inverse(matmuls_only=False)
    gamma, parts = torch.tensor(damping, dtype=torch.float32), []
    for name in FACTORS:
        factor = curvature.backend.to_host(saved[name]).float()
        with full_precision(factor.device):
            found = method.decompose(factor, gamma)
        good = all(part.isfinite().all() for part in found.values())
        parts.append(found if good else method.of_identity(len(factor), damping))
    return {**saved, **decomposition_of(parts[0], parts[1], gamma)}


def local_slots(curvature: Curvature, layers: Mapping[str, Parts], damping: float) -> list[Parts]:
    """What this rank keeps of the checked `layers`, as the slots of each weight."""
    kept = []
    for index, block in enumerate(curvature.blocks):
        saved, keys = layers[block.name], curvature.tensors(index).keys()
        if keys - saved.keys():
            saved = _with_decomposition(curvature, saved, damping)
        kept.append({key: saved[key] for key in keys})
    return curvature.as_slots(kept)
