"""The process group of a script that starts its own."""

from __future__ import annotations

import inspect
import os
import sys
from typing import Any

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from samestep.data.digests import checksum
from samestep.distributed.objects import all_gather_json
from samestep.scripts.audit import Rehearser
from samestep.scripts.placement import Original
from samestep.scripts.state import ScriptRun

#: Names a file at which the ranks of a backend without a process group can start one.
STORE = "SAMESTEP_SCRIPT_STORE"


def end_rehearsal(run: ScriptRun, own_group: bool = False) -> None:
    if run.shares is not None and isinstance(run.shares.audit, Rehearser):
        assert run.rehearsal is not None
        run.rehearsal.own_group = own_group
        run.shares.audit.finish()


def init_process_group(run: ScriptRun, original: Original, /, *args: Any, **kwargs: Any) -> None:
    if run.inside:
        return original(*args, **kwargs)
    end_rehearsal(run, own_group=True)
    options = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
    if not run.on_cuda:
        options.pop("device_id", None)
        if "nccl" in str(options.get("backend")):
            options["backend"] = "gloo"
    if run.job.ranks == 1:
        original(**options)
        return _require_eager(run, dist.get_world_size())
    backend = run.backend
    given = options.get("rank", -1), options.get("world_size", -1)
    _require_own_ranks(run, *given)
    if not dist.distributed_c10d.is_initialized():  # Horovod's ranks have no such group yet
        where = {"rank": backend.rank, "world_size": backend.world_size}
        if store := os.environ.get(STORE):
            where |= {"init_method": None, "store": dist.FileStore(store, backend.world_size)}  # type: ignore[dict-item]
        original(**options | where)
    run.has_group = True
    return None


def group_if_started(run: ScriptRun, original: Original) -> bool:
    """The ranks' own group is none of a script's that is written for one device."""
    return run.has_group and bool(original())


def init_horovod(run: ScriptRun, original: Original, /, *args: Any, **kwargs: Any) -> None:
    end_rehearsal(run, own_group=True)
    original(*args, **kwargs)
    horovod = sys.modules["horovod.torch"]
    _require_own_ranks(run, horovod.rank(), horovod.size())


def _require_own_ranks(run: ScriptRun, rank: int, size: int) -> None:
    backend = run.backend
    if run.shares is not None:
        reason = "The script starts a process group after the ranks have begun to share batches."
        run.refuse("ranks", reason, "Start it before the first update.")
    if rank not in (-1, backend.rank) or size not in (-1, backend.world_size):
        run.refuse(
            "ranks",
            f"The script's group has {size} rank(s), but {backend.world_size} were started on the "
            f"{backend.name} backend.",
            "Read RANK and WORLD_SIZE from the environment, or for `hvd.init` select horovod.",
        )


def _require_eager(run: ScriptRun, size: int) -> None:
    if size > 1 and not run.capabilities.eager:
        reason = f"torch.distributed cannot average the {run.job.backend} backend's gradients."
        run.refuse("ranks", reason, "Run the script as one process.")


def ddp(run: ScriptRun, original: Original, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(wrapper, *args, **kwargs)
    call.arguments.update(device_ids=None, output_device=None)
    original(*call.args, **call.kwargs)


def note_batch(run: ScriptRun, original: Original, batches: Any) -> Any:
    """Keep the checksum of the latest batch, until the first update."""
    batch = original(batches)
    if not run.updates:
        run.first_batch = checksum(batch)
    return batch


def require_own_rows(run: ScriptRun) -> None:
    """At their first update, refuse ranks that the script has given one and the same batch."""

    def compare(*step: object) -> None:
        sums = [] if run.updates else all_gather_json(run.backend, run.first_batch, "batches")
        if None not in sums and len(set(sums)) == 1:
            reason = "Every rank has loaded the same batch, so they only repeat each other's work."
            run.refuse("ranks", reason, "Give the loader a `DistributedSampler`.")

    register_optimizer_step_pre_hook(compare)
