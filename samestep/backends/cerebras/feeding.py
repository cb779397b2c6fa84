"""Gives the vendor a loader that goes on from a position, and the number of batches to take.

That number is None if the loader has no length.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from cerebras.pytorch import distributed
from cerebras.pytorch.utils.data import DataLoader
from cerebras.pytorch.utils.data.utils import infer_batch_size
from cerebras.pytorch.utils.nest import visit_torch_tensors
from torch import Tensor

from samestep._errors import SetupError
from samestep._warnings import warn
from samestep.backends.batches import LoaderSource, Position, open_loader, stream
from samestep.backends.cerebras.shipping import WithPackage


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
    source: LoaderSource, steps: int | None, position: Position, sharded: bool = False
) -> tuple[DataLoader, int | None]:
    """On a cluster, whose workers each unpickle the loader and read it out of sight."""
    state = position.state()  # with the random states by which all of them will shuffle
    position.load(state)
    total = _length(_as_the_vendor_opens(source)) if steps is None else steps
    left = total and max(total - position.done, 0)
    return DataLoader(WithPackage(partial(_read, source, steps, state, sharded))), left


def check_own_shards(cluster: Any, position: Position) -> None:
    """For `sharded=True`, where the loader must divide its rows among the workers itself."""
    if position.done and cluster.num_workers_per_csx > 1:
        raise SetupError(
            "With sharded=True, batches cannot be resumed on several workers for each wafer. "
            "Leave it out, or set `num_workers_per_csx=1`."
        )
    if (workers := cluster.num_csx * cluster.num_workers_per_csx) > 1:
        warn(
            f"With sharded=True, each of the cluster's {workers} workers streams all that its "
            "loader gives. Rows will repeat unless the loader shards itself by "
            "cerebras.pytorch.distributed. If it does not, leave sharded=True out."
        )


def _read(
    source: LoaderSource, steps: int | None, state: Mapping[str, Any], sharded: bool
) -> Iterator[Any]:
    position = Position(source)
    if not distributed.is_streamer():  # the program itself, which traces the first batch
        position.load(state)
        return stream(partial(_as_the_vendor_opens, source), steps, None, position)
    # What a cluster saved has the host's random states, which its workers never had.
    skipped = state["done"] if state["passes"] is None else 0
    position.load({**state, "done": state["done"] - skipped})
    endless = stream(source, sys.maxsize, None, position)  # a worker reads past the last step
    batches = itertools.islice(endless, skipped, None)
    return batches if sharded or distributed.num_streamers() == 1 else _own_rows(batches)


def _own_rows(batches: Iterator[Any]) -> Iterator[Any]:
    """Each wafer takes a run of every step's rows, and its workers take turns by step.

    Rows are counted across batches, since the vendor fills a short batch from the next.
    """
    cluster = distributed.service_resolver().cluster_spec
    worker = cluster.task()
    sizes = {it.wse_id: distributed.get_streaming_batch_size(1, it.rank) for it in cluster.tasks}
    start = sum(size for wafer, size in sizes.items() if wafer < worker.wse_id)
    start += worker.local_rank * sum(sizes.values())
    own = range(start, start + sizes[worker.wse_id])
    cycle, seen = cluster.num_workers_per_csx * sum(sizes.values()), 0
    for batch in batches:
        count = infer_batch_size(batch)
        rows = [row for row in range(count) if (seen + row) % cycle in own]
        seen += count
        if rows:
            yield batch if len(rows) == count else _picked(batch, rows)


def _picked(batch: Any, rows: list[int]) -> Any:
    if isinstance(batch, Tensor):
        return batch[rows]
    # The vendor knows an input by its joined path alone, whatever held it.
    return {"_".join(path): tensor[rows] for path, tensor in visit_torch_tensors(batch)}


def _as_the_vendor_opens(source: LoaderSource) -> Any:
    return DataLoader(partial(open_loader, source)).dataloader  # which starts no workers


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None
