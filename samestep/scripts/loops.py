"""What a loop over a `DataLoader` becomes: a wafer's run, XLA's graphs, or the ranks' shares."""

from __future__ import annotations

import weakref
from collections.abc import Generator, Iterator
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from samestep.backends.inspector import Inspector
from samestep.quirks.findings import PortabilityError
from samestep.scripts import optimizers
from samestep.scripts.placement import Original
from samestep.scripts.state import ScriptRun, script_site

_END = object()
_runs: weakref.WeakSet[Generator[Any]] = weakref.WeakSet()


def iterate(run: ScriptRun, original: Original, loader: Any) -> Any:
    if run.inside or run.is_forked:
        return original(loader)
    run.stop_if_refused()
    if not run.capabilities.retrace:
        optimizers.port_all(run)
        if run.open_loops and run.is_vendors_cpu:  # it runs one loop at a time, and needs none
            with run.working():
                return LoopIterator(loader, _fetched(run, original(loader)))
        _runs.add(one_run := _as_one_run(run, loader))
        return LoopIterator(loader, one_run)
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


def _fetched(run: ScriptRun, batches: Iterator[Any]) -> Generator[Any]:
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
    site, inspector = script_site(), run.backend.inspector or Inspector()
    earlier = inspector.lowering
    with run.working():
        batches = run.backend.batches(loader)
    run.open_loops += 1
    try:
        with optimizers.scheduling_ports():
            yield from _fetched(run, batches)
    finally:
        run.open_loops -= 1
        try:
            with run.working():
                batches.close()
        except PortabilityError as error:  # after `break`, Python would only print it
            run.keep_refusal(error.findings)
        if (lowering := inspector.lowering) is not None and lowering is not earlier:
            run.lowered.setdefault(site, len(lowering.carried))


def close_all(run: ScriptRun) -> None:
    """End the runs whose iterators the script has kept."""
    for batches in list(_runs):
        batches.close()


def require_loops(run: ScriptRun) -> None:
    """Refuse a call of a model outside a loop, on which the vendor's tracer would crash."""

    reported: list[nn.Module] = []  # the call in progress, whose parts need no finding

    def before_forward(module: nn.Module, args: object) -> None:
        if run.open_loops or run.inside or run.is_forked or reported:
            return
        if any(module is part for _, model in run.live_models() for part in model.modules()):
            optimizers.without_loader(run)
            reported.append(module)

    def after_forward(module: nn.Module, args: object, output: object) -> None:
        if reported and reported[0] is module:
            reported.clear()

    register_module_forward_pre_hook(before_forward)
    register_module_forward_hook(after_forward, always_call=True)
