"""What a loop over a `DataLoader` becomes: a wafer's run, XLA's graphs, or the ranks' shares."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from samestep.scripts import optimizers
from samestep.scripts.placement import Original
from samestep.scripts.state import ScriptRun, script_site

_END = object()


def iterate(run: ScriptRun, original: Original, loader: Any) -> Any:
    if run.inside or run.is_forked:
        return original(loader)
    run.stop_if_refused()
    if not run.capabilities.retrace:
        optimizers.port_all(run)
        return LoopIterator(loader, _as_one_run(run, loader))
    if run.shares is not None and run.shares.is_driven:
        return original(loader)
    loop = run.shares and run.shares.open(loader)
    with run.working():
        batches = original(loader)
    return LoopIterator(loader, _shared(run, loop, batches) if loop else _in_graphs(run, batches))


class LoopIterator(Iterator[Any]):
    """Has a length, as torch's own iterator does."""

    def __init__(self, loader: Any, batches: Generator[Any]) -> None:
        self._loader, self._batches = loader, batches

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)


def _fetched(run: ScriptRun, batches: Iterator[Any]) -> Iterator[Any]:
    """`batches`, which may themselves come from a loader."""
    while True:
        run.stop_if_refused()
        with run.working():
            batch = next(batches, _END)
        if batch is _END:
            return
        yield batch


def _in_graphs(run: ScriptRun, batches: Iterator[Any]) -> Generator[Any]:
    """End a graph with each iteration, also where no update does.

    Batches stay on the host, unless the rank has a mesh of devices among which to divide them.
    """
    for batch in _fetched(run, batches):
        yield run.backend.upload_early(batch) if hasattr(run.backend, "mesh") else batch
        with run.backend.graph():
            pass


def _shared(run: ScriptRun, loop: Any, batches: Iterator[Any]) -> Generator[Any]:
    try:
        for batch in _fetched(run, batches):
            yield run.shares.give(loop, batch)
    finally:
        run.shares.close(loop)
    run.shares.require_equal_replicas(loop)
    run.stop_if_refused()


def _as_one_run(run: ScriptRun, loader: Any) -> Generator[Any]:
    site, inspector = script_site(), run.backend.inspector
    earlier = inspector and inspector.lowering
    with run.working():
        run.loops.append(batches := run.backend.batches(loader))
    try:
        yield from _fetched(run, batches)
    finally:
        run.loops.remove(batches)
        try:
            with run.working():
                batches.close()
        finally:
            if inspector and (lowering := inspector.lowering) and lowering is not earlier:
                where = {"file": site.file, "line": site.line, "carried": len(lowering.carried)}
                run.lowered += [] if where in run.lowered else [where]  # type: ignore[list-item]


def close_all(run: ScriptRun) -> None:
    """End the runs whose iterators the script has kept."""
    with contextlib.ExitStack() as stack:
        for batches in run.loops:
            stack.callback(batches.close)


def require_loops(run: ScriptRun) -> None:
    """Refuse a call of a model outside a loop, on which the vendor's tracer would crash."""

    def before_forward(module: nn.Module, args: object) -> None:
        param = None if run.loops or run.inside else next(module.parameters(), None)
        if param is not None and param.device.type == "lazy":
            optimizers.without_loader(run)

    register_module_forward_pre_hook(before_forward)
