"""Runs a function over a loader, and gives every rank its results for each example."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from samestep._errors import UsageError
from samestep.data import LoaderSource, ReadPlan
from samestep.data.digests import shapes_in
from samestep.data.epochs import PaddedLoader
from samestep.distributed.objects import all_gather_json
from samestep.loop.interface import Runner
from samestep.loop.loop_state import loop_state, models_of, require_between_runs
from samestep.utils.rng import put_back
from samestep.utils.trees import leaves, map_tensors, tensors_in

_ROW_EACH = "fn must return tensors with a row for each example: average them afterwards."


def evaluate(
    backend: Runner, fn: Callable[[Any], Any], source: LoaderSource, plan: ReadPlan
) -> Any:
    """See `Backend.evaluate`."""
    require_between_runs(backend, "backend.evaluate")
    capabilities = backend.capabilities
    if loop_state(backend).in_step:
        raise UsageError("backend.evaluate runs steps of its own. Call it outside @backend.step.")
    results: list[Any] = []
    refusals: list[str] = []

    @backend.step
    def step(batch: Any) -> Any:
        rows, real = padded.latest or (None, None)
        # A collate function may drop examples, or make several of one.
        others = {shape[0] for shape in shapes_in(batch).values()} if real in (0, rows) else set()
        if refusal := _refusal_of(result := fn(batch), rows, others):
            if backend.world_size == 1:
                raise UsageError(refusal)
            refusals.append(refusal)  # the other ranks may have none, and hear of it at the end
        return result

    def keep(result: Any) -> None:
        rows, real = padded.sizes[len(results)] or (None, None)
        own = slice(None if real == rows else real)
        results.append(None if refusals else map_tensors(lambda x: x[own].clone(), result))

    # A loader uses the RNGs as it starts, which must not change the order of the training data.
    with put_back(), _in_eval_mode(models_of(backend)), torch.no_grad():
        padded = PaddedLoader(source, plan, same_size=not capabilities.eager)
        steps = None if capabilities.retrace else padded.measure()
        batches = backend.batches(padded.make_loader, steps, sharded=backend.world_size > 1)
        with contextlib.closing(batches):
            for batch in batches:
                backend.on_host(keep, last := step(batch))
    if not padded.sizes:
        raise UsageError("The loader gave no batch to evaluate. Pass a function that makes one.")
    if not capabilities.numbers:
        return map_tensors(lambda x: torch.empty(0, *x.shape[1:], dtype=x.dtype), last)
    return _joined(backend, results, refusals[:1])


@contextlib.contextmanager
def _in_eval_mode(models: Sequence[nn.Module]) -> Iterator[None]:
    modes = [(module, module.training) for model in models for module in model.modules()]
    model_modes = [(model, model.training) for model in models]
    try:
        for model in models:
            model.eval()
        yield
    finally:
        for model, training in model_modes:
            model.train(training)  # which a model may override
        for module, training in modes:  # some submodules may have been in the other mode
            module.training = training


def _refusal_of(result: Any, rows: int | None, others: set[int]) -> str | None:
    for path, leaf in leaves(result):
        if isinstance(leaf, Tensor) and leaf.ndim and (not rows or len(leaf) in {rows, *others}):
            continue
        if leaf is not None:
            is_tensor = isinstance(leaf, Tensor)
            what = f"shape {tuple(leaf.shape)}" if is_tensor else f"a {type(leaf).__name__}"
            batch = "a batch" if rows is None else f"{rows} examples"
            return f"For {batch}, fn gave {what}{_at(path)}. {_ROW_EACH}"
    return f"fn gave no tensor. {_ROW_EACH}" if next(tensors_in(result), None) is None else None


def _joined(backend: Runner, results: list[Any], refusals: list[str]) -> Any:
    """The rows of all ranks. They are sent last, so that no step needs a collective."""
    found = [{_at(path): x for path, x in leaves(result) if x is not None} for result in results]
    own = [{key: list(x.shape) for key, x in tensors.items()} for tensors in found]
    everyone: list[Any] = [own]
    if backend.world_size > 1:
        everyone = all_gather_json(backend, refusals or own, "evaluate")
    if refusals := [theirs[0] for theirs in everyone if isinstance(theirs[0], str)]:
        raise UsageError(refusals[0])
    first = {key: tuple(shape[1:]) for key, shape in everyone[0][0].items()}
    columns: dict[str, list[Tensor]] = {key: [] for key in first}
    for number, (tensors, *shapes) in enumerate(zip(found, *everyone, strict=True), start=1):
        for form in ({key: tuple(shape[1:]) for key, shape in s.items()} for s in shapes):
            for key in (k for k in first | form if form.get(k) != first.get(k)):
                raise UsageError(
                    f"fn gave rows of shape {first.get(key)}{key} for batch 1, and of "
                    f"{form.get(key)} for batch {number}. Reduce or pad them to one shape."
                )
        for name, column in columns.items():
            column += _gathered(backend, tensors[name], [s[name][0] for s in shapes])
    joined = (torch.cat(columns[key]) for key in found[0])
    return map_tensors(lambda _: next(joined), results[0])


def _gathered(backend: Runner, rows: Tensor, counts: list[int]) -> list[Tensor]:
    if len(counts) == 1 or not any(counts):
        return [rows]
    filled = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])])
    everyone = backend.to_host(backend.all_gather(backend.tensor(filled), name="evaluate"))
    return [theirs[:count] for theirs, count in zip(everyone, counts, strict=True)]


def _at(path: tuple[Any, ...]) -> str:
    return " at " + "".join(f"[{key!r}]" for key in path) if path else ""
