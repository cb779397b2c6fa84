"""Runs a function over a loader, and gives every rank its results for each example."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from samestep._errors import UsageError
from samestep.backends.batches import LoaderSource, Sharing, generators
from samestep.backends.batches.padding import Padded
from samestep.backends.loop.records import Runner, models_of, record_of, require_between_runs
from samestep.state.trees import leaves, map_tensors, tensors_in

_ROW_EACH = "It must return tensors with a row for each example: average them afterwards."


def evaluate(
    backend: Runner, fn: Callable[[Any], Any], source: LoaderSource, sharing: Sharing | None
) -> Any:
    """See `Backend.evaluate`."""
    require_between_runs(backend, "backend.evaluate")
    can = backend.capabilities
    if record_of(backend).in_step:
        raise UsageError("backend.evaluate runs steps of its own. Call it outside @backend.step.")
    results: list[Any] = []

    @backend.step
    def step(batch: Any) -> Any:
        result = _checked(fn(batch), padded.rows)
        if backend.world_size == 1:
            return result
        return map_tensors(lambda it: backend.all_gather(it, name="evaluate").flatten(0, 1), result)

    def keep(result: Any) -> None:
        count = padded.counts[len(results)]
        results.append(map_tensors(lambda it: it[:count].clone(), result))

    # A loader draws as it starts, which must not change the order of the training data.
    with generators.put_back(), _in_eval_mode(models_of(backend)), torch.no_grad():
        padded = Padded(source, sharing, same_size=not can.eager)
        steps = None if can.retrace else padded.measure()
        batches = backend.batches(padded.again, steps, sharded=backend.world_size > 1)
        with contextlib.closing(batches):
            for batch in batches:
                backend.on_host(keep, last := step(batch))
    if not padded.counts:
        raise UsageError("The loader gave no batch to evaluate. Pass a function that makes one.")
    if not can.numbers:
        return map_tensors(lambda it: torch.empty(0, *it.shape[1:], dtype=it.dtype), last)
    return _joined(results)


@contextlib.contextmanager
def _in_eval_mode(models: Sequence[nn.Module]) -> Iterator[None]:
    modes = [(module, module.training) for model in models for module in model.modules()]
    wholes = [(model, model.training) for model in models]
    try:
        for model in models:
            model.eval()
        yield
    finally:
        for model, training in wholes:
            model.train(training)  # which a model may override
        for module, training in modes:  # some parts may have been in the other mode
            module.training = training


def _checked(result: Any, rows: int | None) -> Any:
    for path, leaf in leaves(result):
        if isinstance(leaf, Tensor) and leaf.ndim and rows in (None, len(leaf)):
            continue
        if leaf is not None:
            is_tensor = isinstance(leaf, Tensor)
            what = f"shape {tuple(leaf.shape)}" if is_tensor else f"a {type(leaf).__name__}"
            batch = "a batch" if rows is None else f"{rows} examples"
            raise UsageError(f"For {batch}, fn gave {what}{_at(path)}. {_ROW_EACH}")
    if next(tensors_in(result), None) is None:
        raise UsageError(f"fn gave no tensor. {_ROW_EACH}")
    return result


def _joined(results: list[Any]) -> Any:
    forms = [
        {path: tuple(leaf.shape[1:]) for path, leaf in leaves(result) if leaf is not None}
        for result in results
    ]
    for number, form in enumerate(forms, start=1):
        for path in forms[0] | form:
            if form.get(path) != forms[0].get(path):
                raise UsageError(
                    f"fn gave rows of shape {forms[0].get(path)}{_at(path)} for batch 1, and of "
                    f"{form.get(path)} for batch {number}. Reduce or pad them to one shape."
                )
    found = [dict(leaves(result)) for result in results]
    joined = (torch.cat([each[path] for each in found]) for path in forms[0])
    return map_tensors(lambda _: next(joined), results[0])


def _at(path: tuple[Any, ...]) -> str:
    return " at " + "".join(f"[{key!r}]" for key in path) if path else ""
