"""`save` and `load`: one checkpoint for every backend and any number of ranks."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from samestep._warnings import warn
from samestep.backends.base import Backend, local_backend
from samestep.engine.checkpoints import moments, teams
from samestep.engine.checkpoints.checkpointable import Checkpointable, Loading
from samestep.engine.checkpoints.loop import RandomState
from samestep.engine.checkpoints.modules import ModuleState, reshard
from samestep.engine.checkpoints.objects import adapter_for
from samestep.engine.checkpoints.optimizers import OptimizerState, WrappedOptimizerState
from samestep.engine.checkpoints.wrappers import unwrap
from samestep.engine.modes import collector_paused
from samestep.engine.preconditioner import Preconditioner
from samestep.engine.sparsity import require_no_running_trace
from samestep.engine.state_dicts import left_in_parts
from samestep.engine.torch_internals import in_process_group
from samestep.state import writing
from samestep.state.errors import CheckpointError, DamagedCheckpoint
from samestep.state.participants import Participants
from samestep.state.reading import Checkpoint
from samestep.state.slots import is_dtensor

_TORN = (
    "It was saved while a step was changing it, so it may mix two steps and not resume exactly. "
    "Save between steps, or give a thread copies that were made there."
)


def save(
    path: str | os.PathLike[str],
    model: nn.Module | None = None,
    optimizer: Any = None,
    *,
    backend: Backend | None = None,
    **more: Any,
) -> None:
    """Write a checkpoint to the folder `path`, replacing any that is there in one atomic step.

    Every rank calls it, and writes its own part of any sharded state. Inside a `@backend.step`
    function, it waits until that step has run.

    Args:
        backend: after `backend.seed`, its random state is saved too. Otherwise it is needed
            only where no optimizer with a backend is among the objects.
        more: anything with a `state_dict`, a dict or a `torch.Generator`. None is left out.

    Raises:
        CheckpointError: on every rank. What was at `path` is still there.
    """
    path, objects = Path(path), _given(model=model, optimizer=optimizer, **more)
    if backend is not None and (randomness := RandomState(backend)).exists:
        objects[randomness.name] = randomness
    _require_some(objects)
    backend = backend or _backend_of(objects)
    if not backend.capabilities.numbers:
        warn(f"{backend.name} computes nothing, so {path} was not saved.")
        return
    pending = [partial(_write, path, objects, backend)]
    backend.when_state_is_readable(lambda: pending.pop()() if pending else None)
    if pending and moments.interrupted_by_signal():  # which may well end the process now
        pending.clear()
        raise _mid_step(path, "a step")


def _write(path: Path, objects: Mapping[str, Checkpointable], backend: Backend) -> None:
    optimizers = [optimizer for it in objects.values() for optimizer in it.optimizers]
    origin = {
        "backend": backend.name,
        "device": backend.device_name,
        "evidence": backend.evidence,
        "versions": backend.versions(),
    }
    watch = moments.ChangeWatch(optimizers)

    def capture() -> dict[str, Any]:
        frames = moments.interrupted_by_signal()
        if moments.is_updating(frames, optimizers, no_grad=not torch.is_grad_enabled()):
            raise _mid_step(path, "a step")
        if any(frame.f_code is load.__code__ for frame in frames):
            raise _mid_step(path, "samestep.load")
        with left_in_parts():
            return {name: watch.add(it.capture()) for name, it in objects.items()}

    teams.require_own_paths(path, objects.values())
    with teams.team(backend, "samestep.save", path, objects.values()) as ranks:

        def remarks() -> list[str]:
            return [_TORN] if any(ranks.gather(watch.saw_a_step())) else []

        parts = ranks.attempt(f"Saving {path}", capture)
        caveats = writing.write(path, parts, origin, backend.to_host, ranks, remarks)
    _warn(path, objects, caveats)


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
    if backend is not None:  # last, since loading the others may move a device's generator on
        objects["backend"] = RandomState(backend)
    _require_some(objects)
    backend = backend or _backend_of(objects)
    require_no_running_trace(backend, "A checkpoint")
    team = teams.team(backend, "samestep.load", path, objects.values())
    with collector_paused(), left_in_parts(), team as ranks:
        check = partial(_check, path, objects, backend)
        loadings, identity = ranks.attempt(f"Loading {path}", check)
        if any(theirs != identity for theirs in ranks.gather(identity)):
            raise CheckpointError(
                f"The ranks see different checkpoints at {path}. Give all the same."
            )
        _try_strangers(path, loadings, ranks)
        for loading in loadings.values():
            if loading.undo is None:
                loading.apply()
            loading.finish()


def _check(
    path: Path, objects: Mapping[str, Checkpointable], backend: Backend
) -> tuple[dict[str, Loading], list[str]]:
    """How to load each object, and something that tells this checkpoint from others."""
    checkpoint = Checkpoint(path)
    wanted = _wanted(checkpoint, objects)
    loadings = checkpoint.of_the_latest(lambda: _loadings(checkpoint, wanted, objects, backend))
    _warn(path, objects, checkpoint.manifest.caveats())
    return loadings, [entry.name for entry in checkpoint.manifest.files[:1]]


def _loadings(
    checkpoint: Checkpoint,
    wanted: list[str],
    objects: Mapping[str, Checkpointable],
    backend: Backend,
) -> dict[str, Loading]:
    parts = checkpoint.read(wanted, backend.rank, backend.world_size, lazily=True)
    path, manifest, loadings = checkpoint.path, checkpoint.manifest, {}
    for name, part in parts.items():
        if not objects[name].takes(part):
            raise _misfit(path, name, f"It was saved from a {part.class_name or part.kind}.")
        try:
            loadings[name] = objects[name].check(part, backend)
        except DamagedCheckpoint:
            raise
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise _misfit(path, name, str(error)) from error
        if len(manifest.parts[name].states) > 1 and manifest.ranks != backend.world_size:
            objects[name].warnings.append(
                f"In {path}, {name} differs between {manifest.ranks} ranks. "
                f"Each of these {backend.world_size} gets rank 0's."
            )
    checkpoint.verify_reserved()
    return loadings


def _wanted(checkpoint: Checkpoint, objects: Mapping[str, Checkpointable]) -> list[str]:
    """All names, but for those that this checkpoint lacks and need not have."""
    wanted = []
    for name, it in objects.items():
        entry = checkpoint.manifest.parts.get(name)
        if isinstance(it, RandomState) and (entry is None or entry.class_name != it.CLASS_NAME):
            entry = None  # a converted file may have anything under that name
            if len(objects) == 1:
                _require_some({})
            if not it.exists:
                continue
        if entry is None and it.if_absent:
            it.warnings.append(f"{checkpoint.path} {it.if_absent}")
        else:
            wanted.append(name)
    return wanted


def _try_strangers(path: Path, loadings: Mapping[str, Loading], ranks: Participants) -> None:
    """Only trying tells whether a stranger's object takes its state, so those go first."""
    undos = []

    def try_each() -> None:
        for name, loading in loadings.items():
            if loading.undo is not None:
                undos.append(loading.undo)
                try:
                    loading.apply()
                except Exception as error:
                    raise _misfit(path, name, f"{type(error).__name__}: {error}") from error

    try:
        ranks.attempt(f"Loading {path}", try_each)
    except BaseException:
        for undo in reversed(undos):
            undo()
        raise


def _warn(path: Path, objects: Mapping[str, Checkpointable], caveats: list[str]) -> None:
    texts = [text for it in objects.values() for text in it.warnings]
    for text in [*texts, *(f"{path}: {caveat}" for caveat in caveats)]:
        warn(text)


def _misfit(path: Path, name: str, reason: str) -> CheckpointError:
    return CheckpointError(f"The {name} in {path} does not fit, so nothing was loaded. {reason}")


def _mid_step(path: Path, doing: str) -> CheckpointError:
    return CheckpointError(
        f"A signal interrupted {doing}, so the state is half changed and {path} was left alone. "
        "Have the handler set a flag, and save between steps."
    )


def _require_some(objects: Mapping[str, Checkpointable]) -> None:
    if not objects:
        raise CheckpointError("Pass a model, an optimizer, or something else with a state_dict.")


def _given(**objects: Any) -> dict[str, Checkpointable]:
    given = {name: value for name, value in objects.items() if value is not None}
    modules = {name: it for name, it in given.items() if isinstance(it, nn.Module)}
    for module in modules.values():
        reshard(module)

    def checkpointable(name: str, target: Any) -> Checkpointable:
        if name in modules:
            return ModuleState(name, target)
        wrappers, inner = unwrap(target, name)
        if isinstance(inner, Preconditioner) or not isinstance(inner, torch.optim.Optimizer):
            return adapter_for(inner if isinstance(target, torch.optim.Optimizer) else target, name)
        if wrappers:
            return WrappedOptimizerState(name, inner, modules, wrappers)
        return OptimizerState(name, inner, modules)

    return {name: checkpointable(name, target) for name, target in given.items()}


def _backend_of(objects: Mapping[str, Checkpointable]) -> Backend:
    backends = [it.backend for it in objects.values() if it.backend is not None]
    # A plain `Backend` stands in for an optimizer that was given none.
    backend = max(backends, key=lambda it: type(it) is not Backend, default=None)
    if (backend is None or backend.world_size == 1) and in_process_group():
        weights = (tensor for it in objects.values() for tensor in it.weights())
        if (sharded := next(filter(is_dtensor, weights), None)) is not None:
            return teams.process_group(cast(Any, sharded).device_mesh.device_type)
    if backend is not None:
        return backend
    modules = (it.target for it in objects.values() if isinstance(it.target, nn.Module))
    devices = (param.device for module in modules for param in module.parameters())
    return next(map(local_backend, devices), Backend())
