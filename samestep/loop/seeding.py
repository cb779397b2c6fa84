"""Seeds a backend's RNG state, and reads and restores it."""

from __future__ import annotations

import operator
import random
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from samestep._errors import UsageError
from samestep.distributed.objects import broadcast_json
from samestep.loop.dropout.masks import residue
from samestep.loop.interface import Runner
from samestep.loop.loop_state import Carried, loop_state, require_between_runs
from samestep.state.slots import Slot
from samestep.utils import rng


def seed(backend: Runner, n: int, portable: bool) -> None:
    """See `Backend.seed`."""
    if not hasattr(n, "__index__") or not 0 <= (n := operator.index(n)) < 2**63:
        raise UsageError(f"A seed must be a whole number from 0 to 2**63 - 1, not {n!r}.")
    require_between_runs(backend, "backend.seed")
    if loop_state(backend).in_step:
        raise UsageError("backend.seed was called in a step, which may be replayed. Call it first.")
    shared = broadcast_json(backend, n, "seed") if portable and backend.world_size > 1 else n
    _set_portable(backend, {"seed": residue(shared), "step": 0} if portable else None)
    random.seed(n)
    np.random.seed(n if n < 2**32 else divmod(n, 2**32))
    torch.manual_seed(n)
    if (generator := backend.device_generator()) is not None:
        generator.manual_seed(n)


def capture(backend: Runner) -> dict[str, Any]:
    """The RNG state, in which the tensors of portable dropout are still on the device."""
    portable, generator = loop_state(backend).portable, backend.device_generator()
    return {
        "host": rng.pack(rng.snapshot(rng.GLOBAL)),
        "device": {} if generator is None else {backend.device.type: generator.get_state()},
        "portable": portable and {name: portable[name] for name in ("seed", "step")},
    }


def restorer(backend: Runner, state: Mapping[str, Any]) -> Callable[[], None]:
    """A function that restores what `capture` gave. Another device type's RNG is left alone."""
    host, device = rng.unpack(state["host"]), state["device"].get(backend.device.type)
    saved = state["portable"]
    portable = saved and {name: int(saved[name]) for name in ("seed", "step")}

    def restore() -> None:
        _set_portable(backend, portable)
        rng.restore(rng.GLOBAL, host)
        if device is not None and (generator := backend.device_generator()) is not None:
            generator.set_state(device.clone())

    return restore


def generators_of(backend: Runner) -> list[Any]:
    """The host's global generators, and the device's."""
    return [*rng.GLOBAL, *filter(None, [backend.device_generator()])]


def fingerprint(generator: Any) -> int:
    """Equal for generators that will draw the same numbers."""
    if generator in (random, np.random):
        return zlib.crc32(repr(rng.state_of(generator)).encode())
    return zlib.crc32(generator.get_state().numpy().tobytes())


def keep_apart(generator: Any, rank: int, before: Sequence[int], after: Sequence[int]) -> None:
    """Reseed a generator that a load has given a lower rank's state, unless ranks share it.

    They do if their fingerprints were equal `before` the load, and all are equal `after` it.
    """
    twin = after.index(after[rank])
    if twin < rank and (before[twin] != before[rank] or len(set(after)) > 1):
        reseed = generator.seed if generator in (random, np.random) else generator.manual_seed
        reseed(zlib.crc32(f"{after[rank]} {rank}".encode()))


def _set_portable(backend: Runner, values: Mapping[str, int] | None) -> None:
    state = loop_state(backend)
    state.seeded = True
    if values is None:
        state.portable = None
        return
    # Tensors, since the step changes, and since XLA's replicas must record one graph.
    if state.portable is None:
        with torch.inference_mode(False), backend.initializing():
            like, numbers = backend.zeros([1]), {"seed": 0, "step": 0, "rank": backend.rank}
            slots = [Slot(name, (1,), torch.int32, number) for name, number in numbers.items()]
            tensors = {slot.name: backend.allocate(slot, like) for slot in slots}
        state.portable = Carried(backend, tensors)
    with backend.initializing():
        for name, value in values.items():
            backend.assign(state.portable[name], torch.tensor([value], dtype=torch.int32))
