"""`save` and `load`: one checkpoint for every backend and any number of ranks."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from samestep.backends.base import Backend, local_backend
from samestep.distributed import replicas
from samestep.engine.checkpoints.objects import Loading, Saveable, saveables
from samestep.engine.lifecycle import ManagedOptimizer
from samestep.engine.sparsity import require_no_running_trace
from samestep.state import writing
from samestep.state.errors import CheckpointError
from samestep.state.participants import Participants
from samestep.state.reading import Checkpoint


def save(
    path: str | os.PathLike[str],
    model: nn.Module | None = None,
    optimizer: Any = None,
    *,
    backend: Backend | None = None,
    **more: Any,
) -> None:
    """Write a checkpoint to the folder `path`, replacing any that is there in one atomic step.

    Every rank calls it. Inside a `@backend.step` function, it waits until that step has run.

    Args:
        backend: needed only where no optimizer with a backend is among the objects.
        more: anything with a `state_dict`, a dict or a `torch.Generator`. None is left out.

    Raises:
        CheckpointError: on every rank. What was at `path` is still there.
    """
    path, objects = Path(path), _given(model=model, optimizer=optimizer, **more)
    backend = backend or _backend_of(objects)
    if not backend.capabilities.numbers:
        warnings.warn(f"{backend.name} computes nothing, so {path} was not saved.", stacklevel=2)
        return
    team = _team(backend, "samestep.save")
    origin = {
        "backend": backend.name,
        "device": backend.device_name,
        "evidence": backend.evidence,
        "versions": backend.versions(),
    }

    def write() -> None:
        parts = team.attempt(
            f"Saving {path}", lambda: {name: it.capture() for name, it in objects.items()}
        )
        writing.write(path, parts, origin, backend.to_host, team)

    backend.when_state_is_readable(write)


def load(
    path: str | os.PathLike[str],
    model: nn.Module | None = None,
    optimizer: Any = None,
    *,
    backend: Backend | None = None,
    **more: Any,
) -> None:
    """Check the checkpoint at `path` against these objects, then fill them in place.

    Every rank calls it, with the arguments of `save` or some of them. On another number
    of ranks than wrote it, each gets the mean of the saved ranks' residuals.

    Raises:
        CheckpointError: on every rank. The objects are as they were.
    """
    path, objects = Path(path), _given(model=model, optimizer=optimizer, **more)
    backend = backend or _backend_of(objects)
    require_no_running_trace(backend, "A checkpoint")
    team, doing = _team(backend, "samestep.load"), f"Loading {path}"
    loadings, identity = team.attempt(doing, partial(_check, path, objects, backend))
    if any(theirs != identity for theirs in team.gather(identity)):
        raise CheckpointError(f"The ranks see different checkpoints at {path}. Give all the same.")

    # Only trying tells whether a stranger's object takes its state, so those go first.
    tried: list[Loading] = []

    def try_strangers() -> None:
        for name, loading in loadings.items():
            if loading.undo is not None:
                tried.append(loading)
                try:
                    loading.apply()
                except Exception as error:
                    raise _misfit(path, name, f"{type(error).__name__}: {error}") from error

    try:
        team.attempt(doing, try_strangers)
    except BaseException:
        for loading in reversed(tried):
            assert loading.undo is not None
            loading.undo()
        raise
    for loading in loadings.values():
        if loading.undo is None:
            loading.apply()


def _check(
    path: Path, objects: Mapping[str, Saveable], backend: Backend
) -> tuple[dict[str, Loading], list[str]]:
    """How to load each object, and something that tells this checkpoint from others."""
    checkpoint = Checkpoint(path)
    manifest, loadings = checkpoint.manifest, {}
    for name, part in checkpoint.read(objects, backend.rank, backend.world_size).items():
        if part.kind != objects[name].kind:
            raise _misfit(path, name, f"It was saved from a {part.class_name or part.kind}.")
        try:
            loadings[name] = objects[name].check(part, backend)
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise _misfit(path, name, str(error)) from error
        if len(manifest.parts[name].states) > 1 and manifest.ranks != backend.world_size:
            warnings.warn(
                f"In {path}, {name} differs between {manifest.ranks} ranks. "
                f"Each of these {backend.world_size} gets rank 0's.",
                stacklevel=4,
            )
    return loadings, [entry.name for entry in manifest.files[:1]]


def _misfit(path: Path, name: str, reason: str) -> CheckpointError:
    return CheckpointError(f"The {name} in {path} does not fit, so nothing was loaded. {reason}")


def _given(**objects: Any) -> dict[str, Saveable]:
    given = {name: value for name, value in objects.items() if value is not None}
    if not given:
        raise CheckpointError("Pass a model, an optimizer, or something else with a state_dict.")
    return saveables(given)


def _backend_of(objects: Mapping[str, Saveable]) -> Backend:
    targets = (saveable.target for saveable in objects.values())
    backends = [it.step_config.backend for it in targets if isinstance(it, ManagedOptimizer)]
    # A plain `Backend` stands in for an optimizer that was given none.
    if backend := max(backends, key=lambda it: type(it) is not Backend, default=None):
        return backend
    modules = (it.target for it in objects.values() if isinstance(it.target, nn.Module))
    devices = (param.device for module in modules for param in module.parameters())
    return next(map(local_backend, devices), Backend())


def _team(backend: Backend, call: str) -> Participants:
    if backend.world_size == 1:
        return Participants()
    gather = partial(replicas.gather_json, backend, name=f"{call}, which every rank must call")
    return Participants(backend.rank, backend.world_size, gather)
