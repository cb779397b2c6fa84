"""Turns a user's loader into each rank's stream of batches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from samestep._errors import UsageError
from samestep.distributed.collectives import Group

LoaderSource = Callable[[], Iterable[Any]] | Iterable[Any]


def check_steps(steps: int | None) -> None:
    """Refuse a number of steps that no backend could run."""
    if steps is not None and (not isinstance(steps, int) or steps < 0):
        raise UsageError(f"steps must be a whole number, or None for one pass, not {steps!r}.")


def open_loader(source: LoaderSource) -> Iterable[Any]:
    """The loader itself, whether `source` is one or makes one."""
    return source() if callable(source) else source


def share_of(tensor: Tensor, rank: int, ranks: int) -> Tensor:
    """A rank's rows of one tensor in a global batch."""
    if ranks == 1 or tensor.ndim == 0:
        return tensor
    if len(tensor) % ranks:
        raise UsageError(
            f"A batch of {len(tensor)} cannot be split evenly among {ranks} ranks. Use a batch "
            f"size that is a multiple of {ranks}, with drop_last=True for a short last batch."
        )
    rows = len(tensor) // ranks
    return tensor[rank * rows : (rank + 1) * rows]


def stream(source: LoaderSource, steps: int | None, shuffled_with: Group | None) -> Iterator[Any]:
    """One pass over the loader, or `steps` batches from as many passes as that takes."""
    loader: Iterable[Any] | None = None
    remaining = steps
    while remaining != 0:
        # Samplers seed themselves from the global generator, as late as their first batch.
        borrowing = shuffled_with is not None and shuffled_with.rank != 0
        with torch.random.fork_rng(devices=[], enabled=borrowing):
            if shuffled_with is not None:
                state = torch.get_rng_state().to(shuffled_with.device)
                torch.set_rng_state(shuffled_with.broadcast(state, name="shuffle").cpu())
            if loader is None or isinstance(loader, Iterator):  # an iterator serves one pass
                loader = open_loader(source)
            batches = iter(loader)
            first = list(itertools.islice(batches, 1))
        if not first and steps is not None:
            raise UsageError(
                f"The loader gave no batch, with {remaining} of {steps} steps to go. "
                "Pass a function that makes a new, non-empty loader."
            )
        for batch in itertools.islice(itertools.chain(first, batches), remaining):
            yield batch
            remaining = None if remaining is None else remaining - 1
        if steps is None:
            return
