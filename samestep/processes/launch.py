"""Runs one function on every local rank."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from samestep._errors import SetupError
from samestep.backends.registry import get_backend
from samestep.distributed.launchers import current_job
from samestep.processes.pool import RankPool

R = TypeVar("R")


def launch(
    fn: Callable[..., R],
    backend: str | None = "cpu",
    ranks: int = 1,
    args: Sequence[Any] = (),
    **options: Any,
) -> list[R]:
    """Run `fn(backend, *args)` on `ranks` local ranks, and return the results in rank order.

    One rank runs in this process. Several run in new ones, so `fn`, `args` and the results
    must be picklable, and a script needs an `if __name__ == "__main__":` guard. A rank's
    exception is raised here, and no process is left behind.

    Under torchrun, horovodrun, mpirun or srun the ranks exist already: `fn` runs in this
    process, and the list holds this rank's result alone.

    Args:
        options: as for `get_backend`.
    """
    started = job.size if (job := current_job()) else 1
    if started > 1 and ranks not in (1, started):
        raise SetupError(
            f"{ranks} ranks were asked for, inside a launcher that has started {started}. "
            "Set the number in one place."
        )
    if started > 1 or (ranks == 1 and not isinstance(ranks, bool)):
        here = get_backend(backend, **options)
        with _selected(here.name):
            return [fn(here, *args)]
    with RankPool(backend, ranks, **options) as pool:
        return pool.run(fn, *args, last=True)


@contextlib.contextmanager
def _selected(name: str) -> Iterator[None]:
    """Make `name` the default backend for a while, as it is in a launched process."""
    before = os.environ.get("SAMESTEP_BACKEND")
    os.environ["SAMESTEP_BACKEND"] = name
    try:
        yield
    finally:
        os.environ.pop("SAMESTEP_BACKEND", None)
        if before is not None:
            os.environ["SAMESTEP_BACKEND"] = before
