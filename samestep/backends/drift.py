"""Warns when the replicas of a prepared model part, and no optimizer of ours is there to see it.

A rank may be alone in its loop, so this runs no collective. Ranks leave each other notes.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from samestep.distributed.fingerprints import checksum
from samestep.distributed.transport import Transport
from samestep.state.slots import is_dtensor

_UPDATE = 12  # the one to compare after. Averaging at every 2nd, 3rd, 4th or 6th has just happened.
_SAMPLED = 16  # parameters
_LOOK_EVERY, _LAST_LOOK = 8, 64  # batches after that update
_PATIENCE = 10.0  # seconds, at the last look


@dataclass
class _Replica:
    key: str
    shapes: dict[str, Any]  # as prepared: a wrapper may shard the parameters later
    updates: int = 0
    checksums: dict[str, int] = field(default_factory=dict)
    batches_waited: int = 0


class DriftWatch:
    """Compares each prepared model with the next rank's, once. It keeps nothing alive."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._serials = itertools.count()
        self._replicas: dict[weakref.ref[nn.Module], _Replica] = {}
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._transport,)

    def add_model(self, model: nn.Module) -> None:
        """Watch `model`, which all ranks have just prepared."""
        shapes = {name: param.shape for name, param in model.named_parameters()}
        replica = _Replica(f"replica-{next(self._serials)}", shapes)
        with contextlib.suppress(TypeError):  # a dataclass, say, has no hash
            self._replicas[weakref.ref(model)] = replica

    def add_optimizer(self, optimizer: Any) -> None:
        """Leave its parameters to `optimizer`, which exchanges for them."""
        self._optimizers.add(optimizer)

    def over(
        self, batches: Iterator[Any], to_host: Callable[[Tensor], Tensor], timeout: float
    ) -> Iterator[Any]:
        """`batches`, watching what the loop does to the models with each."""
        for batch in batches:
            before = {ref: _versions(params) for ref, params in self._unexchanged().items()}
            yield batch
            self._after_batch(before, to_host, timeout)

    def _after_batch(
        self, before: dict[Any, dict[str, int]], to_host: Callable[[Tensor], Tensor], timeout: float
    ) -> None:
        for ref, params in self._unexchanged().items():
            now = _versions(params)
            old = now | before.get(ref, {})
            updated = {name: param for name, param in params.items() if old[name] != now[name]}
            with contextlib.suppress(RuntimeError, OSError):  # the notes may be out of reach
                replica = self._replicas.get(ref)
                if replica and self._is_settled(replica, updated, to_host, timeout):
                    self._replicas.pop(ref, None)

    def _unexchanged(self) -> dict[weakref.ref[nn.Module], dict[str, Tensor]]:
        """The trainable parameters that are in no optimizer of ours."""
        if not self._replicas:
            return {}
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        exchanged = {id(param) for group in groups for param in group["params"]}
        found = {}
        for ref, replica in list(self._replicas.items()):
            model = ref()
            trainable = {
                name: param
                for name, param in (() if model is None else model.named_parameters())
                if param.requires_grad and not (param.is_inference() or is_dtensor(param))
                if param.shape == replica.shapes.get(name)
            }
            params: dict[str, Tensor] = {
                name: param for name, param in trainable.items() if id(param) not in exchanged
            }
            if params:
                found[ref] = params
            elif model is None or trainable:
                del self._replicas[ref]
        return found

    def _is_settled(
        self,
        replica: _Replica,
        updated: dict[str, Tensor],
        to_host: Callable[[Tensor], Tensor],
        timeout: float,
    ) -> bool:
        # Updates are counted, not batches, since one rank may also evaluate.
        transport = self._transport
        if replica.checksums:
            replica.batches_waited += 1
        else:
            replica.updates += bool(updated)
            if replica.updates < _UPDATE:
                return False
            smallest = sorted(updated, key=lambda name: updated[name].numel())[:_SAMPLED]
            replica.checksums = {name: checksum(to_host(updated[name]), True) for name in smallest}
            transport.post_note(f"{replica.key}-{transport.rank}", json.dumps(replica.checksums))
            if transport.read_note(f"{replica.key}-{transport.rank}") is None:  # it keeps none
                return True
        if replica.batches_waited % _LOOK_EVERY:
            return False
        last = replica.batches_waited >= _LAST_LOOK
        deadline = time.monotonic() + (min(_PATIENCE, timeout / 4) if last else 0)
        other = (transport.rank + 1) % transport.size
        while (note := transport.read_note(f"{replica.key}-{other}")) is None:
            if time.monotonic() >= deadline:
                return last
            time.sleep(0.01)
        theirs = json.loads(note)
        parted = [key for key, ours in replica.checksums.items() if theirs.get(key, ours) != ours]
        if parted:
            self._replicas.clear()  # one warning is enough
            warnings.warn(
                f"The replicas of a prepared model have parted: after {_UPDATE} updates, "
                f"{parted[0]} differs between ranks {transport.rank} and {other}. To average its "
                "gradients, build a samestep optimizer with `backend=`.",
                stacklevel=4,
            )
        return True


def _versions(params: dict[str, Tensor]) -> dict[str, int]:
    return {name: param._version for name, param in params.items()}  # noqa: SLF001
