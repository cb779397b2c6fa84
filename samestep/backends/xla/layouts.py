"""How a tensor lies on the devices of an SPMD mesh, and how to keep it there."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import Tensor

_XLAC = torch_xla._XLAC  # noqa: SLF001 (its public calls take a mesh, which a tensor has not kept)


def device_count() -> int:
    return int(xr.global_runtime_device_count())


@functools.cache
def mesh() -> Any:
    """All devices, along one axis."""
    return xs.Mesh(list(range(device_count())), (device_count(),), ("data",))


@dataclass(frozen=True)
class MeshLayout:
    """One of XLA's shardings, and the text by which it is compared."""

    text: str
    sharding: Any = field(compare=False)

    @property
    def has_copies(self) -> bool:
        """Whether several devices hold the same elements."""
        return "replicate" in self.text

    def upload(self, host: Tensor, device: torch.device) -> Tensor:
        """A copy of `host`, of which each device is sent only its shard."""
        tensor = host.detach().to(device, copy=True)
        self.mark(tensor)
        return tensor

    def mark(self, tensor: Tensor) -> None:
        """Lay out a tensor that `is_new`."""
        if tensor.ndim and tensor.numel():
            _XLAC._xla_mark_sharding(tensor, self.sharding)  # noqa: SLF001

    def pin(self, tensor: Tensor) -> None:
        """Have the graph that is being recorded leave `tensor` in this layout."""
        if tensor.ndim and tensor.numel():
            # Marking alone would take data that no operation has touched through the host.
            _XLAC._xla_annotate_custom_sharding(tensor, self.sharding)  # noqa: SLF001
            self.mark(tensor)


def is_new(tensor: Tensor) -> bool:
    """Whether it has no layout yet. Until a graph needs it, XLA keeps such data on the host."""
    return not _XLAC._get_xla_sharding_spec(tensor)  # noqa: SLF001


def layout_of(tensor: Tensor) -> MeshLayout:
    """The layout that `tensor` has now."""
    text = _XLAC._get_xla_sharding_spec(tensor)  # noqa: SLF001
    if "devices=" not in text:
        return whole()
    return MeshLayout(text, _XLAC._get_xla_op_sharding(tensor))  # noqa: SLF001


@functools.cache
def whole() -> MeshLayout:
    """A copy on every device."""
    return MeshLayout("{replicated}", mesh().get_op_sharding(()))


@functools.cache
def _split(ndim: int, dim: int, shards: int) -> MeshLayout:
    """So many equal runs of `dim`, each on as many devices. XLA pads what does not divide."""
    if ndim == 0 or shards == 1:
        return whole()
    grid = xs.Mesh(mesh().device_ids, (shards, device_count() // shards), ("data", "copies"))
    sample = torch.zeros([shards if d == dim else 1 for d in range(ndim)]).to(torch_xla.device())
    axes = tuple("data" if d == dim else None for d in range(ndim))
    xs.mark_sharding(sample, mesh() if shards == device_count() else grid, axes)
    return layout_of(sample)


def by_rows(shape: torch.Size) -> MeshLayout:
    """As many runs of rows as need no padding, on which an embedding's gradient aborts XLA."""
    return _split(len(shape), 0, math.gcd(shape[0], device_count()))


def spread(shape: torch.Size) -> MeshLayout:
    """Over all devices, along the first of the dimensions that need the least padding."""
    shares = [math.ceil(size / device_count()) / max(size, 1) for size in shape]
    dim = min(range(len(shape)), key=shares.__getitem__, default=0)
    return _split(len(shape), dim, device_count())
