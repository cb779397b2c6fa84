"""`save` and `load`: one checkpoint for every backend and any number of ranks."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from samestep._errors import CheckpointError, DamagedCheckpoint
from samestep.backends.base import Backend, local_backend
from samestep.checkpoint import coordination, interrupts
from samestep.checkpoint.format import writing
from samestep.checkpoint.format.folder import local_path
from samestep.checkpoint.format.manifest import Manifest
from samestep.checkpoint.format.participants import Participants
from samestep.checkpoint.format.reading import Checkpoint
from samestep.checkpoint.format.saved_objects import SavedObject
from samestep.checkpoint.objects.base import Checkpointable, Loading
from samestep.checkpoint.objects.generic import DictState, OwnState, adapter_for, address
from samestep.checkpoint.objects.modules import ModuleState, reshard
from samestep.checkpoint.objects.optimizers import OptimizerState, WrappedOptimizerState
from samestep.checkpoint.objects.rng import RandomState
from samestep.checkpoint.objects.wrappers import unwrap
from samestep.engine.lifecycle import ManagedOptimizer
from samestep.engine.precision import collector_paused
from samestep.engine.preconditioner import Preconditioner
from samestep.engine.sparsity import require_no_running_trace
from samestep.engine.state_dicts import left_in_parts
from samestep.loop import seeding
from samestep.loop.loop_state import loop_state, preparer_of
from samestep.state import changes
from samestep.state.slots import is_dtensor
from samestep.utils.callers import warn
from samestep.utils.torch_internals import in_process_group
from samestep.utils.trees import map_tensors, tensors_in

Objects = Mapping[str, Checkpointable]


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
        backend: by default the objects' own. After `backend.seed`, its random state is saved too.
        more: anything with a `state_dict`, a dict or a `torch.Generator`. None is left out.

    Raises:
        CheckpointError: on every rank. What was at `path` is still there.
    """
    path, objects = local_path(path), _given(model=model, optimizer=optimizer, **more)
    if (random_state := _random_state(objects, backend)) is not None and random_state.exists:
        objects[random_state.name] = random_state
    _require_some(objects)
    backend = backend or _backend_of(objects)
    if not backend.capabilities.numbers:
        warn(f"{backend.name} computes nothing, so {path} was not saved.")
        return
    pending = [partial(_write, path, objects, backend)]
    backend.when_state_is_readable(lambda: pending.pop()() if pending else None)
    if pending and interrupts.interrupted_by_signal():  # which may well end the process now
        pending.clear()
        raise interrupts.half_changed(path, "A signal interrupted a step")


def _write(path: Path, objects: Objects, backend: Backend) -> None:
    origin = {
        "backend": backend.name,
        "device": backend.device_name,
        "evidence": backend.evidence,
        "versions": backend.versions(),
    }
    watch = interrupts.ChangeWatch(path, objects.values())

    def capture() -> dict[str, SavedObject]:
        watch.require_whole()
        interrupts.require_no_open_window(path, objects.values())
        with left_in_parts():
            parts = {name: each.capture() for name, each in objects.items()}
        _put_own_weights(parts, objects)
        return {name: watch.add(part) for name, part in parts.items()}

    coordination.require_own_paths(path, objects.values())
    with coordination.team(backend, "samestep.save", path, objects.values()) as ranks:
        parts = ranks.attempt(f"Saving {path}", capture)
        writing.write(path, parts, origin, backend.to_host, ranks, watch.require_whole)
    _warn(path, objects, [])


def _put_own_weights(parts: Mapping[str, SavedObject], objects: Objects) -> None:
    """Inside `ema.applied()`, a run needs its own weights. A model alone is an export."""
    own = changes.own_weights()
    if not own or not _is_a_run(objects):
        return
    held = {id(tensor) for part in parts.values() for tensor in tensors_in(part.state)}
    if (own.keys() - held) & {id(weight) for each in objects.values() for weight in each.weights()}:
        raise CheckpointError(
            "Inside ema.applied(), these objects do not show which of their tensors are the "
            "averages. Save after the block."
        )
    for part in parts.values():
        part.state = map_tensors(lambda tensor: own.get(id(tensor), tensor), part.state)


def load(
    path: str | os.PathLike[str],
    model: nn.Module | None = None,
    optimizer: Any = None,
    *,
    backend: Backend | None = None,
    strict: bool = True,
    **more: Any,
) -> dict[str, str] | None:
    """Check the checkpoint at `path` against these objects, then fill them in place.

    Every rank calls it, with the arguments of `save` or some of them. On another number
    of ranks than wrote it, each gets the mean of the saved ranks' residuals.

    Args:
        strict: False fills what matches, and returns what did not: the reason for each
            keyword, or for each key such as "model/head.weight".

    Raises:
        CheckpointError: on every rank. The objects are as they were.
    """
    if not isinstance(strict, int):  # a part may have any name
        more["strict"], strict = strict, True
    path, objects = local_path(path), _given(model=model, optimizer=optimizer, **more)
    # Last, since loading the others may move a device's generator on.
    if (random_state := _random_state(objects, backend)) is not None:
        objects[random_state.name] = random_state
    _require_some(objects)
    backend = backend or _backend_of(objects)
    require_no_running_trace(backend, "A checkpoint")
    unmatched: dict[str, str] | None = None if strict else {}
    for each in objects.values():
        each.unmatched = unmatched
    team = coordination.team(backend, "samestep.load", path, objects.values())
    with collector_paused(), left_in_parts(), team as ranks:
        check = partial(_check, path, objects, backend)
        loadings, manifest = ranks.attempt(f"Loading {path}", check)
        identity = [entry.name for entry in manifest.files[:1]]
        if any(theirs != identity for theirs in ranks.gather(identity)):
            raise CheckpointError(
                f"The ranks see different checkpoints at {path}. Give all the same."
            )
        shared_out = loadings if ranks.size > 1 and manifest.ranks != ranks.size else ()
        generators = [generator for name in shared_out for generator in objects[name].generators]
        before = [ranks.gather(seeding.fingerprint(generator)) for generator in generators]
        _fill(path, objects, loadings, ranks)
        for generator, earlier in zip(generators, before, strict=True):
            after = ranks.gather(seeding.fingerprint(generator))
            seeding.keep_apart(generator, ranks.rank, earlier, after)
    return unmatched


def _check(path: Path, objects: Objects, backend: Backend) -> tuple[dict[str, Loading], Manifest]:
    """How to load each object, and from what."""
    own = changes.own_weights()
    if own and any(id(weight) in own for each in objects.values() for weight in each.weights()):
        raise CheckpointError(
            "The end of ema.applied() would overwrite what is loaded in it. Load outside the block."
        )
    checkpoint = Checkpoint(path)
    loadings = checkpoint.of_the_latest(lambda: _loadings(checkpoint, objects, backend))
    _warn(path, objects, checkpoint.manifest.caveats())
    return loadings, checkpoint.manifest


def _loadings(checkpoint: Checkpoint, objects: Objects, backend: Backend) -> dict[str, Loading]:
    path, saved_ranks, loadings = checkpoint.path, checkpoint.manifest.ranks, {}
    if dicts := [each for each in objects.values() if isinstance(each, DictState)]:
        others = (each for each in objects.values() if each not in dicts)
        owners: Any = {address(weight): each for each in others for weight in each.weights()}
        for filled in dicts:
            filled.owners = owners
    wanted = _wanted(checkpoint, objects)
    parts = checkpoint.read(wanted, backend.rank, backend.world_size, lazily=True)
    for name, part in parts.items():
        each = objects[name]
        with _fitting(path, each, (ValueError, TypeError, KeyError, OverflowError)):
            if not each.takes(part):
                raise ValueError(f"The checkpoint has a {part.class_name or part.kind} there.")
            if part.per_rank and saved_ranks != backend.world_size:
                remark = (
                    f"{name} differs between {saved_ranks} ranks, and on {backend.world_size} "
                    "each would get rank 0's."
                )
                if each.generators:
                    source = backend.rank % saved_ranks
                    part = checkpoint.read([name], source, saved_ranks)[name]
                elif isinstance(each, DictState):
                    each.warnings.append(f"In {path}, {remark}")
                elif not each.fits_any_ranks:
                    each.mismatch(remark)
            loadings[name] = each.check(part, backend)
    checkpoint.verify_reserved()
    return loadings


def _wanted(checkpoint: Checkpoint, objects: Objects) -> list[str]:
    """All names, but for those that this checkpoint lacks and need not have."""
    wanted = []
    for name, each in objects.items():
        entry = checkpoint.manifest.parts.get(name)
        # A converted file may have anything under the random state's name.
        if isinstance(each, RandomState) and (entry is None or entry.class_name != each.CLASS_NAME):
            if len(objects) == 1:
                _require_some({})
            if each.exists:
                each.warnings.append(f"{checkpoint.path} has no random state. The seed's goes on.")
        elif entry is None and each.unmatched is not None:
            each.mismatch("The checkpoint has no such part.")
        else:
            wanted.append(name)
    return wanted


@contextlib.contextmanager
def _fitting(path: Path, each: Checkpointable, errors: Any) -> Iterator[None]:
    """These `errors` say that an object does not fit."""
    try:
        yield
    except DamagedCheckpoint:
        raise
    except errors as error:
        reason = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        if each.unmatched is None:
            raise CheckpointError(
                f"The {each.name} in {path} does not fit, so nothing was loaded. {reason}"
            ) from error
        each.mismatch(reason)


def _fill(path: Path, objects: Objects, loadings: dict[str, Loading], ranks: Participants) -> None:
    """Only trying tells whether a stranger's object takes its state, so those go first."""

    def load_with_rollback() -> None:
        for name, loading in list(loadings.items()):
            if loading.undo is not None:
                with _fitting(path, objects[name], Exception), contextlib.ExitStack() as attempt:
                    attempt.callback(loading.undo)
                    del loadings[name]
                    loading.apply()
                    undos.push(attempt.pop_all())
                    loadings[name] = loading

    def fill_the_rest() -> None:
        for name, loading in loadings.items():
            if loading.undo is None:
                loading.apply()
            loading.finish()
            changes.end(objects[name].target)

    with contextlib.ExitStack() as marks:
        for each in objects.values():
            changes.begin(each)
            marks.callback(changes.end, each)
        with contextlib.ExitStack() as undos:
            ranks.attempt(f"Loading {path}", load_with_rollback)
            undos.pop_all()
        try:
            fill_the_rest()
        except (KeyboardInterrupt, SystemExit):  # the old values are gone, so finish first
            fill_the_rest()
            raise


def _warn(path: Path, objects: Objects, caveats: list[str]) -> None:
    texts = [text for it in objects.values() for text in it.warnings]
    for text in [*texts, *(f"{path}: {caveat}" for caveat in caveats)]:
        warn(text)


def _require_some(objects: Objects) -> None:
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
        if not isinstance(inner, ManagedOptimizer):
            interrupts.mark_steps(inner)
        if wrappers:
            return WrappedOptimizerState(name, inner, modules, wrappers)
        return OptimizerState(name, inner, modules)

    return {name: checkpointable(name, target) for name, target in given.items()}


def _is_a_run(objects: Objects) -> bool:
    """Whether training is to go on from them, as an optimizer, an EMA or a position shows."""
    return any(each.optimizers or isinstance(each, OwnState) for each in objects.values())


def _backends(objects: Objects) -> list[Backend]:
    """Those that the objects were built with. A model's counts only in a run."""
    backends = [each.backend for each in objects.values()]
    if _is_a_run(objects):
        models = (each.target for each in objects.values() if isinstance(each, ModuleState))
        backends += map(preparer_of, models)
    # A plain `Backend` stands in for an optimizer that was given none.
    return sorted(filter(None, backends), key=lambda backend: type(backend) is Backend)


def _random_state(objects: Objects, backend: Backend | None) -> RandomState | None:
    """That of the backend which is given, or else of a run's. Weights alone have none."""
    if backend is None and _is_a_run(objects):
        # `get_backend` may have made one for each caller.
        real = [backend for backend in _backends(objects) if type(backend) is not Backend]
        backend = max(reversed(real), key=lambda backend: loop_state(backend).seeded, default=None)
    return None if backend is None else RandomState(backend)


def _backend_of(objects: Objects) -> Backend:
    backend = next(iter(_backends(objects)), None)
    if (backend is None or backend.world_size == 1) and in_process_group():
        weights = (tensor for it in objects.values() for tensor in it.weights())
        if (sharded := next(filter(is_dtensor, weights), None)) is not None:
            return coordination.process_group(cast(Any, sharded).device_mesh.device_type)
    if backend is not None:
        return backend
    modules = (it.target for it in objects.values() if isinstance(it.target, nn.Module))
    devices = (param.device for module in modules for param in module.parameters())
    return next(map(local_backend, devices), Backend())
