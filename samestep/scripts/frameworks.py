"""Has Trainer, Lightning and Accelerate drive one "cuda" device, as a plain script does."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Iterator
from typing import Any

from samestep.distributed import launchers
from samestep.distributed.objects import broadcast_json
from samestep.scripts.files import write_once
from samestep.scripts.losses import whole_loss
from samestep.scripts.placement import Original
from samestep.scripts.state import ScriptRun

_LAUNCHERS = (launchers.TORCHRUN, launchers.OPEN_MPI, launchers.HYDRA, launchers.OTHER_PMI)


def name_the_device(run: ScriptRun) -> None:
    """transformers and Accelerate would choose for themselves, and XLA whenever it is installed."""
    os.environ.update(USE_TORCH_XLA="0", ACCELERATE_TORCH_DEVICE="cuda")


@contextlib.contextmanager
def _outside_any_job(run: ScriptRun) -> Iterator[None]:
    names = {name for launcher in _LAUNCHERS for name in launcher[1:]} & os.environ.keys()
    hidden = {} if run.shares is None else {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)


def as_one_process(run: ScriptRun, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    with _outside_any_job(run):
        return original(*args, **kwargs)


def no_tpus(run: ScriptRun, original: Original) -> int:
    """Counting them would also ask a cloud's metadata server."""
    return 0


def lightning_devices(
    run: ScriptRun, original: Original, connector: Any, /, *args: Any, **kwargs: Any
) -> None:
    call = inspect.signature(original).bind(connector, *args, **kwargs)
    options = call.arguments
    if options.get("accelerator", "auto") in ("auto", "gpu"):
        options["accelerator"] = "cuda"
    if options.get("strategy", "auto") != "auto" or options.get("num_nodes", 1) != 1:
        run.refuse(
            "ranks",
            "Lightning's strategies start their own ranks, on devices of their own choice.",
            "Leave out `strategy` and `num_nodes`, and pass `--ranks` to samestep.",
        )
    with _outside_any_job(run):
        original(*call.args, **call.kwargs)


def lightning_log_folder(run: ScriptRun, original: Original, logger: Any) -> Any:
    """Every rank would take the next free version, and write its own logs and checkpoints."""
    version = original(logger)
    return (
        broadcast_json(run.backend, version, "version") if run.backend.world_size > 1 else version
    )


def own_loop(run: ScriptRun, original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not run.is_vendors_cpu:
        run.refuse(
            "loop",
            f"The training loop of {type(trainer).__name__} reads values and further batches in "
            "the middle of a step, which a wafer traces only once.",
            "For Cerebras, train the same model in a plain `for` loop over a `DataLoader`.",
        )
    return original(trainer, *args, **kwargs)


def trainer_train(
    run: ScriptRun, original: Original, trainer: Any, /, *args: Any, **kw: Any
) -> Any:
    """Trainer reads ahead and counts the whole window's tokens, so cut each batch as it is used."""
    step = trainer.training_step
    with run.shares.driven(trainer) as loop:

        def training_step(model: Any, inputs: Any, *count: Any, **counts: Any) -> Any:
            share = run.shares.give(loop, inputs)
            ranks = run.backend.world_size if loop.rows else 1
            count = tuple(total if total is None else total / ranks for total in count)
            return whole_loss(run, step(model, share, *count, **counts))

        trainer.training_step = training_step
        try:
            return original(trainer, *args, **kw)
        finally:
            trainer.training_step = step


def trainer_checkpoint(
    run: ScriptRun, original: Original, trainer: Any, /, *args: Any, **kwargs: Any
) -> None:
    write_once(run, original, trainer, *args, **kwargs)
    if run.backend.world_size > 1:  # which each rank may load at the end
        best = broadcast_json(run.backend, trainer.state.best_model_checkpoint, "best checkpoint")
        trainer.state.best_model_checkpoint = best


def trainer_evaluate(run: ScriptRun, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    with run.working():  # no batch is split, and no draw is widened
        return original(*args, **kwargs)
