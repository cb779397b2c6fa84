"""Gives the vendor a loader that resumes from a position, and the number of batches left.

That number is None if the loader has no length.
"""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
import operator
import sys
import zipfile
from collections.abc import Callable, Generator, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from cerebras.pytorch import distributed
from cerebras.pytorch.utils.data import DataLoader
from cerebras.pytorch.utils.data.utils import infer_batch_size
from cerebras.pytorch.utils.nest import visit_torch_tensors
from torch import Tensor

from samestep._errors import SetupError
from samestep.data import LoaderSource, Position, ReadPlan, stream
from samestep.data.digests import resemble, sketch
from samestep.data.loaders import epoch_of, is_indexed, length_of, open_loader, set_epoch
from samestep.quirks import wafer
from samestep.quirks.findings import PortabilityError
from samestep.utils.callers import NOWHERE, calling_site
from samestep.utils.rng import put_back
from samestep.utils.trees import tensors_in

_MAX_BYTES, _MAX_BATCHES = 1 << 30, 10_000  # how far `check_shapes` reads
_INSTALL = """
import atexit, importlib.util, io, shutil, sys, tempfile, zipfile
if importlib.util.find_spec("samestep") is None:
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    sys.path.append(folder)
"""


def for_this_process(
    source: LoaderSource, steps: int | None, position: Position, plan: ReadPlan
) -> tuple[DataLoader, int | None]:
    """For the CPU mode, where this process reads the loader and so advances `position`."""
    batches = stream(_Opener(source), steps, plan, position)
    first = list(itertools.islice(batches, 1))  # which opens the loader
    if first and next(visit_torch_tensors(first), None) is None:
        raise PortabilityError(wafer.ReplayedLoop().reshaped(first[0], calling_site()))
    total = length_of(position.cursor.loader) if steps is None else steps
    left = total and total - position.given(steps) + 1
    return DataLoader(partial(itertools.chain, first, batches)), left if first else 0


class Feed:
    """For a cluster, whose workers each unpickle the loader and read it in their own process."""

    def __init__(
        self,
        source: LoaderSource,
        steps: int | None,
        position: Position,
        plan: ReadPlan,
        sharded: bool,
    ) -> None:
        self._source, self._plan, self._sharded = source, plan, sharded
        self._state = position.state()  # with the RNG states by which all of them will shuffle
        position.load(self._state)
        total = length_of(_Opener(source)()) if steps is None else steps
        self.left = total and max(total - position.given(steps), 0)
        self._steps = steps
        self._host_sketch: list[float] = []

    def loader(self) -> DataLoader:
        """The vendor's loader, which it pickles for the workers."""
        return DataLoader(_WithPackage(self._read))

    def check_workers(self, wafers: int, workers_each: int) -> None:
        """Refuse a loader from which the workers would stream different rows than one process."""
        done, several = self._state["done"], wafers * workers_each > 1
        if self._sharded and done and workers_each > 1:
            raise SetupError(
                "With sharded=True, batches cannot be resumed on several workers for each wafer. "
                "Leave it out, or set `num_workers_per_csx=1`."
            )
        if self._sharded and several:
            self._host_sketch = self._first()[0]
        elif (several or done) and not resemble(self._first()[1], self._first()[1]):
            raise SetupError(
                "The loader gives other batches each time that it is made, so the cluster's "
                "workers would repeat some rows and miss others. Seed each generator that it makes."
            )

    def check_shapes(self, read: bool) -> None:
        """Refuse a short last batch that the run would reach. With `read`, any other shape too."""
        site, loader = calling_site(), _Opener(self._source)()
        length = length_of(loader)
        size = loader.batch_size if is_indexed(loader) and self._plan.split is None else None
        if size and length and length > 1 and not loader.drop_last and (self.left or 0) > 1:
            short, ahead = len(loader.sampler) % size, -(self._state["done"] + 1) % length
            if short and ahead < (self.left or 0):
                difference = f"The last batch of an epoch has {short} examples and not {size}"
                raise PortabilityError([wafer.other_shape(site, difference)])
        limit = min(filter(None, [self.left, length, _MAX_BATCHES])) if read else 1
        run, unread = wafer.ReplayedLoop(), _MAX_BYTES
        with put_back(), contextlib.closing(self._on_host()) as batches:
            for batch in itertools.islice(batches, limit):
                if findings := run.reshaped(batch, site):
                    raise PortabilityError(findings)
                if (unread := unread - sum(x.nbytes for x in tensors_in(batch))) < 0:
                    break

    def _first(self) -> tuple[list[float], list[float]]:
        """Sketches of the first batch, and of its rows without their augmentation."""
        position = Position(source := copy.deepcopy(self._source))
        position.load(self._state | {"done": 0} if self._state["passes"] is None else self._state)
        with put_back():
            batch = next(stream(_Opener(source), sys.maxsize, self._plan, position), None)
        state = position.state()
        return sketch(batch), state["sketch"] + state["layout"].get("data", [])

    def _on_host(self) -> Generator[Any]:
        position = Position(self._source)
        position.load(self._state)
        epoch = epoch_of(loader := _Opener(self._source)())
        try:
            yield from stream(_Opener(self._source), self._steps, self._plan, position)
        finally:
            if epoch is not None:  # the workers have yet to begin there
                set_epoch(loader, epoch)

    def _read(self) -> Iterator[Any]:
        if not distributed.is_streamer():  # the program itself, which traces the first batch
            return self._on_host()
        batches = self._on_worker()
        return batches if self._sharded or distributed.num_streamers() == 1 else _own_rows(batches)

    def _on_worker(self) -> Iterator[Any]:
        is_first = distributed.service_resolver().cluster_spec.task().rank == 0
        if self._host_sketch and not is_first and resemble(self._first()[0], self._host_sketch):
            raise SetupError(
                "With sharded=True, the loader must shard itself by cerebras.pytorch.distributed, "
                "but it gives this worker the same rows as the first. Leave sharded=True out."
            )
        position, state, run = Position(self._source), self._state, wafer.ReplayedLoop()
        # What a cluster saved has the host's RNG states, which its workers never had.
        position.load(state | {"alone": state["passes"] is None})
        endless = stream(self._source, sys.maxsize, self._plan, position)  # it reads past the end
        for number, batch in enumerate(endless):
            if number < (self.left or 0) and (findings := run.reshaped(batch, NOWHERE)):
                raise SetupError(f"{findings[0].reason} {findings[0].fix}")
            yield batch


def _own_rows(batches: Iterator[Any]) -> Iterator[Any]:
    """Each wafer takes a run of every step's rows, and its workers take turns by step.

    Rows are counted across batches, since the vendor fills a short batch from the next.
    """
    cluster = distributed.service_resolver().cluster_spec
    worker = cluster.task()
    sizes = {t.wse_id: distributed.get_streaming_batch_size(1, t.rank) for t in cluster.tasks}
    start = sum(size for wse_id, size in sizes.items() if wse_id < worker.wse_id)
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


class _Opener(NamedTuple):
    """Opens a loader as the vendor does in the program's process, where it starts no workers."""

    source: LoaderSource

    def __call__(self) -> Any:
        return DataLoader(partial(open_loader, self.source)).dataloader


class _WithPackage:
    """Stands for `function`, and is unpickled as that, even where samestep is not installed.

    The packages of a cluster's workers come from `pip freeze`, and no index has this one.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function

    def __call__(self) -> Any:
        return self._function()

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((_Package(), self._function), 1)  # unpickled in this order


class _Package:
    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_INSTALL, {"archive": _archive()})


@cache
def _archive() -> bytes:
    package, packed = Path(__file__).parents[2], io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in package.rglob("*"):
            if "__pycache__" not in path.parts:
                archive.write(path, path.relative_to(package.parent))
    return packed.getvalue()
