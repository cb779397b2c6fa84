"""Gives the vendor a loader that goes on from a position, and the number of batches to take.

That number is None if the loader has no length.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from cerebras.pytorch.utils.data import DataLoader

from samestep.backends.batches import LoaderSource, Position, open_loader, stream


def for_this_process(
    source: LoaderSource, steps: int | None, position: Position
) -> tuple[DataLoader, int | None]:
    """In the CPU mode. Its passes are in sight, so they move `position` on themselves."""
    batches = stream(partial(_as_the_vendor_opens, source), steps, None, position)
    first = list(itertools.islice(batches, 1))  # which opens the loader
    total = _length(position.loader) if steps is None else steps
    left = total and total - (position.in_pass if steps is None else position.done) + 1
    return DataLoader(partial(itertools.chain, first, batches)), left if first else 0


def for_workers(
    source: LoaderSource, steps: int | None, position: Position
) -> tuple[DataLoader, int | None]:
    """On a cluster, whose workers each unpickle the loader and read it out of sight."""
    loader = DataLoader(partial(open_loader, source))
    total = _length(loader.dataloader) if steps is None else steps
    if not position.done:
        return loader, total
    left = total and max(total - position.done, 0)
    return DataLoader(partial(_resumed, source, steps, position.state())), left


def _as_the_vendor_opens(source: LoaderSource) -> Any:
    return DataLoader(partial(open_loader, source)).dataloader  # which starts no workers


def _resumed(source: LoaderSource, steps: int | None, state: Mapping[str, Any]) -> Iterator[Any]:
    position = Position(source)
    position.load(state)
    return stream(source, steps, None, position)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None
