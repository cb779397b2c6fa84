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
from samestep.checkpoint.objects.generic import DictState, OwnState, RandomState, adapter_for
from samestep.checkpoint.objects.modules import ModuleState, reshard
from samestep.checkpoint.objects.optimizers import OptimizerState, WrappedOptimizerState
from samestep.checkpoint.objects.wrappers import unwrap
from samestep.engine.lifecycle import ManagedOptimizer
from samestep.engine.precision import gc_paused
from samestep.engine.preconditioner import Preconditioner
from samestep.engine.sparsity import require_no_running_trace
from samestep.engine.state_dicts import without_gathering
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

    Every rank calls it, and writes its own shards of any sharded state. Inside a `@backend.step`
    function, it waits until that step has run.

    Args:
        backend: by default the objects' own. After `backend.seed`, the RNG states are saved too.
        more: anything with a `state_dict`, a dict or a `torch.Generator`. None is left out.

    Raises:
        CheckpointError: on every rank. What was at `path` is still there.
    """
    path, objects = local_path(path), _adapters(model=model, optimizer=optimizer, **more)
    if (random_state := _random_state(objects, backend)) is not None and random_state.exists:
        objects[random_state.name] = random_state
    _require_objects(objects)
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
        with without_gathering():
            parts = {name: obj.capture() for name, obj in objects.items()}
        _put_own_weights(parts, objects)
        return {name: watch.add(part) for name, part in parts.items()}

    coordination.require_own_paths(path, objects.values())
    with coordination.participants(backend, "samestep.save", path, objects.values()) as ranks:
        parts = ranks.attempt(f"Saving {path}", capture)
        writing.write(path, parts, origin, backend.to_host, ranks, watch.require_whole)
    _warn(path, objects, [])


def _put_own_weights(parts: Mapping[str, SavedObject], objects: Objects) -> None:
    """Inside `ema.applied()`, a run needs its own weights. A model alone is an export."""
    own = changes.own_weights()
    if not own or not _is_training_run(objects):
        return
    held = {id(tensor) for part in parts.values() for tensor in tensors_in(part.state)}
    if (own.keys() - held) & {id(weight) for obj in objects.values() for weight in obj.weights()}:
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
    path, objects = local_path(path), _adapters(model=model, optimizer=optimizer, **more)
    # Last, since loading the others may move a device's generator on.
    if (random_state := _random_state(objects, backend)) is not None:
        objects[random_state.name] = random_state
    _require_objects(objects)
    backend = backend or _backend_of(objects)
    require_no_running_trace(backend, "A checkpoint")
    unmatched: dict[str, str] | None = None if strict else {}
    for obj in objects.values():
        obj.unmatched = unmatched
    participants = coordination.participants(backend, "samestep.load", path, objects.values())
    with gc_paused(), without_gathering(), participants as ranks:
        check = partial(_check, path, objects, backend)
        loadings, manifest = ranks.attempt(f"Loading {path}", check)
        identity = [entry.name for entry in manifest.files[:1]]
        if any(theirs != identity for theirs in ranks.gather(identity)):
            raise CheckpointError(
                f"The ranks see different checkpoints at {path}. Give all the same."
            )
        resharded = loadings if ranks.size > 1 and manifest.ranks != ranks.size else ()
        generators = [generator for name in resharded for generator in objects[name].generators]
        before = [ranks.gather(seeding.fingerprint(generator)) for generator in generators]
        _fill(path, objects, loadings, ranks)
        for generator, earlier in zip(generators, before, strict=True):
            after = ranks.gather(seeding.fingerprint(generator))
            seeding.keep_apart(generator, ranks.rank, earlier, after)
    return unmatched


def _check(path: Path, objects: Objects, backend: Backend) -> tuple[dict[str, Loading], Manifest]:
    """How to load each object, and from what."""
    own = changes.own_weights()
    if own and any(id(weight) in own for obj in objects.values() for weight in obj.weights()):
        raise CheckpointError(
            "The end of ema.applied() would overwrite what is loaded in it. Load outside the block."
        )
    checkpoint = Checkpoint(path)
    loadings = checkpoint.retry_if_replaced(lambda: _loadings(checkpoint, objects, backend))
    _warn(path, objects, checkpoint.manifest.caveats())
    return loadings, checkpoint.manifest


def _loadings(checkpoint: Checkpoint, objects: Objects, backend: Backend) -> dict[str, Loading]:
    path, saved_ranks, loadings = checkpoint.path, checkpoint.manifest.ranks, {}
    DictState.find_owners(objects.values())
    wanted = _wanted(checkpoint, objects)
    parts = checkpoint.read(wanted, backend.rank, backend.world_size, lazily=True)
    for name, part in parts.items():
        obj = objects[name]
        with _checking(path, obj, (ValueError, TypeError, KeyError, OverflowError)):
            if not obj.takes(part):
                raise ValueError(
                    f"The checkpoint has the state of {part.class_name or part.kind} there. "
                    "Pass each object under the keyword that it was saved with."
                )
            if part.per_rank and saved_ranks != backend.world_size:
                remark = (
                    f"{name} differs between {saved_ranks} ranks, and on {backend.world_size} "
                    "each would get rank 0's."
                )
                if obj.generators:
                    source = backend.rank % saved_ranks
                    part = checkpoint.read([name], source, saved_ranks)[name]
                elif isinstance(obj, DictState):
                    obj.warnings.append(f"In {path}, {remark}")
                elif not obj.fits_any_ranks:
                    obj.mismatch(remark)
            loadings[name] = obj.check(part, backend)
    checkpoint.verify_reserved()
    return loadings


def _wanted(checkpoint: Checkpoint, objects: Objects) -> list[str]:
    """All names, but for those that this checkpoint lacks and need not have."""
    wanted = []
    for name, obj in objects.items():
        entry = checkpoint.manifest.parts.get(name)
        # A converted file may have anything under the name of the RNG states.
        if isinstance(obj, RandomState) and (entry is None or entry.class_name != obj.CLASS_NAME):
            if len(objects) == 1:
                _require_objects({})
            if obj.exists:
                obj.warnings.append(f"{checkpoint.path} has no random state. The seed's goes on.")
        elif entry is None and obj.unmatched is not None:
            obj.mismatch("The checkpoint has no such part.")
        else:
            wanted.append(name)
    return wanted


@contextlib.contextmanager
def _checking(path: Path, obj: Checkpointable, errors: Any) -> Iterator[None]:
    """Report these `errors` as an object that does not fit the checkpoint."""
    try:
        yield
    except DamagedCheckpoint:
        raise
    except errors as error:
        reason = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        if obj.unmatched is None:
            raise CheckpointError(
                f"The {obj.name} in {path} does not fit, so nothing was loaded. {reason}"
            ) from error
        obj.mismatch(reason)


def _fill(path: Path, objects: Objects, loadings: dict[str, Loading], ranks: Participants) -> None:
    """Only loading shows whether a third-party object accepts its state, so those go first."""

    def load_with_rollback() -> None:
        for name, loading in list(loadings.items()):
            if loading.undo is not None:
                with (
                    _checking(path, objects[name], Exception),
                    contextlib.ExitStack() as attempt,
                ):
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
        for obj in objects.values():
            changes.begin(obj)
            marks.callback(changes.end, obj)
        with contextlib.ExitStack() as undos:
            ranks.attempt(f"Loading {path}", load_with_rollback)
            undos.pop_all()
        try:
            fill_the_rest()
        except (KeyboardInterrupt, SystemExit):  # the old values are gone, so finish first
            fill_the_rest()
            raise


def _warn(path: Path, objects: Objects, caveats: list[str]) -> None:
    texts = [text for obj in objects.values() for text in obj.warnings]
    for text in [*texts, *(f"{path}: {caveat}" for caveat in caveats)]:
        warn(text)


def _require_objects(objects: Objects) -> None:
    if not objects:
        raise CheckpointError("Pass a model, an optimizer, or something else with a state_dict.")


def _adapters(**objects: Any) -> dict[str, Checkpointable]:
    given = {name: value for name, value in objects.items() if value is not None}
    modules = {name: value for name, value in given.items() if isinstance(value, nn.Module)}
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


def _is_training_run(objects: Objects) -> bool:
    """Whether training will resume from these objects, as an optimizer, EMA or position shows."""
    return any(obj.optimizers or isinstance(obj, OwnState) for obj in objects.values())


def _backends(objects: Objects) -> list[Backend]:
    """The backends that the objects were built with. A model's counts only in a training run."""
    backends = [obj.backend for obj in objects.values()]
    if _is_training_run(objects):
        models = (obj.target for obj in objects.values() if isinstance(obj, ModuleState))
        backends += map(preparer_of, models)
    # A plain `Backend` stands in for an optimizer that was given none.
    return sorted(filter(None, backends), key=lambda backend: type(backend) is Backend)


def _random_state(objects: Objects, backend: Backend | None) -> RandomState | None:
    """The RNG states of `backend`, or else of a training run's. Weights alone have none."""
    if backend is None and _is_training_run(objects):
        # `get_backend` may have made one for each caller.
        real = [backend for backend in _backends(objects) if type(backend) is not Backend]
        backend = max(reversed(real), key=lambda backend: loop_state(backend).seeded, default=None)
    return None if backend is None else RandomState(backend)


def _backend_of(objects: Objects) -> Backend:
    backend = next(iter(_backends(objects)), None)
    if (backend is None or backend.world_size == 1) and in_process_group():
        weights = (tensor for obj in objects.values() for tensor in obj.weights())
        if (sharded := next(filter(is_dtensor, weights), None)) is not None:
            return coordination.process_group(cast(Any, sharded).device_mesh.device_type)
    if backend is not None:
        return backend
    modules = (obj.target for obj in objects.values() if isinstance(obj.target, nn.Module))
    devices = (param.device for module in modules for param in module.parameters())
    return next(map(local_backend, devices), Backend())
