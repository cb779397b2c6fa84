"""Checksums and sketches of batches, by which two ranks or two runs can compare their data."""

from __future__ import annotations

import itertools
import math
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.data.batch_tree import as_tree, tensor_nodes
from samestep.utils.trees import leaves


def checksums(value: Any) -> list[int]:
    """One for each leaf. Of a large array it reads a sample."""
    return [zlib.crc32(_bytes_of(leaf)) for _, leaf in leaves(value)]


def checksum(value: Any) -> int:
    """`checksums` as one number."""
    return zlib.crc32(repr(checksums(value)).encode())


def _bytes_of(leaf: Any) -> bytes:
    if isinstance(leaf, str | bytes | int | float):
        return ascii(leaf).encode()
    if isinstance(leaf, Tensor) and _is_dense(leaf):
        sample = _sample(leaf.detach().cpu()).clone(memory_format=torch.contiguous_format)
        return bytes(sample.view(torch.uint8).numpy()) + bytes(str(leaf.shape), "ascii")
    if isinstance(leaf, np.ndarray | np.generic):
        return b"" if leaf.dtype.kind == "O" else bytes(_sample(np.asarray(leaf)).tobytes())
    inside = (node.value for node in as_tree(leaf).arrays() if node.value is not leaf)
    return b"".join(map(_bytes_of, inside))


def _sample(array: Any) -> Any:
    flat = array.reshape(-1)
    return flat[:: len(flat) // (1 << 16) | 1]  # an odd stride visits all columns


def _is_dense(tensor: Tensor) -> bool:
    unusual = tensor.is_nested or tensor.is_meta or tensor.is_quantized
    return tensor.layout is torch.strided and not unusual


def sketch(batch: Any) -> list[float]:
    """A few numbers that depend on what is in `batch` and on its order, but hardly on rounding.

    Saved positions hold these, so they are a stored format.
    """
    numbers: list[float] = []
    for _, leaf in itertools.islice(leaves(batch), 16):
        on_host = type(leaf) is Tensor and leaf.is_cpu and _is_dense(leaf) and not leaf.is_complex()
        if isinstance(leaf, str | int):
            numbers.append(zlib.crc32(ascii(leaf).encode()))
        elif on_host or type(leaf) is np.ndarray:
            flat = leaf.reshape(-1)
            sample = flat[:: len(flat) // 1024 + 1]
            sample = sample.detach().float().numpy() if isinstance(sample, Tensor) else sample
            if sample.dtype.kind in "biuf":
                finite = np.nan_to_num(sample.astype(np.float64), posinf=0, neginf=0)
                numbers.append(float(np.sum(finite * np.cos(np.arange(finite.size)))))
    return numbers


def resemble(ours: list[float], theirs: list[float]) -> bool:
    """Whether two sketches are of the same data."""
    pairs = zip(ours, theirs, strict=False)
    return all(math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-4) for a, b in pairs)


def shapes_in(batch: Any) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor, by its path."""
    return {node.path: tuple(node.value.shape) for node in tensor_nodes(batch)}
