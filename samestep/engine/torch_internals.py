"""Finds the parameters whose gradients a wrapper around the model has averaged already."""

from __future__ import annotations

import gc

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def in_process_group() -> bool:
    """Whether torch.distributed connects this process to others."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def ids_under_ddp() -> set[int]:
    """The ids of all parameters that DDP wraps. It leaves no mark on them, so this is slow."""
    if not in_process_group():
        return set()
    # Not isinstance, which would wake every lazy proxy in the process.
    wrappers = [o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel)]
    return {id(param) for wrapper in wrappers for param in wrapper.parameters()}
