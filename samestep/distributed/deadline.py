"""Deadlines for collectives. When one passes, the error says which rank is missing."""

from __future__ import annotations

import contextlib
import json
import os
import time
from dataclasses import dataclass

from samestep._errors import CollectiveError, UsageError
from samestep.distributed.transport import Transfer, Transport

DEFAULT_TIMEOUT = 600.0
# A rank that has waited this long says so in the key-value store, so fast collectives pay nothing.
_ANNOUNCE_AFTER = 0.5


def resolve_timeout(timeout: float | None) -> float:
    """`timeout`, else `$SAMESTEP_TIMEOUT`, else ten minutes."""
    given = os.environ.get("SAMESTEP_TIMEOUT", DEFAULT_TIMEOUT) if timeout is None else timeout
    with contextlib.suppress(ValueError):
        if 0 < float(given) < float("inf"):
            return float(given)
    raise UsageError(f"The timeout must be a positive number of seconds, not {given!r}.")


@dataclass(frozen=True)
class CollectiveCall:
    """One collective, as its ranks would describe it to each other."""

    label: str
    number: int  # how many collectives its group had started before it
    members: tuple[int, ...]  # by their ranks in the whole job
    caller: int


def wait_for(
    transfer: Transfer, call: CollectiveCall, transport: Transport, timeout: float
) -> None:
    """Return once `transfer` is over, or raise a `CollectiveError`."""
    cause = None
    try:
        if transfer.wait(min(_ANNOUNCE_AFTER, timeout / 2)):
            return
        _announce(call, transport)
        if transfer.wait(max(timeout - _ANNOUNCE_AFTER, timeout / 2)):
            return
        problem = f"did not finish within {timeout:g} s"
    except (RuntimeError, OSError) as error:
        cause, problem = error, "failed"
        _announce(call, transport)
        time.sleep(2 * _ANNOUNCE_AFTER)  # lets the other survivors announce themselves
    raise CollectiveError(
        f"{call.label} {problem} on rank {call.caller}: {_who_is_missing(call, transport)}. "
        "Every rank must run the same collectives, so give each the same number of batches. "
        "If a rank is only slow, raise `timeout=` or SAMESTEP_TIMEOUT."
    ) from cause


def _announce(call: CollectiveCall, transport: Transport) -> None:
    # The store may have gone down with the rank that hosted it.
    with contextlib.suppress(RuntimeError, OSError):
        value = json.dumps([call.members, call.number, call.label])
        transport.post_note(f"waiting-{call.caller}", value)


def waiting_in(transport: Transport, rank: int) -> tuple[tuple[int, ...], int]:
    """The group and the number of the last collective in which `rank` had to wait, if any."""
    with contextlib.suppress(RuntimeError, OSError, ValueError):
        members, number, _ = json.loads(transport.read_note(f"waiting-{rank}") or "")
        return tuple(members), number
    return (), -1


def _who_is_missing(call: CollectiveCall, transport: Transport) -> str:
    others = [rank for rank in call.members if rank != call.caller]
    try:
        waiting = {rank: transport.read_note(f"waiting-{rank}") for rank in call.members}
    except (RuntimeError, OSError):
        waiting = {}
    if waiting.get(call.caller) is None and len(others) > 1:
        return f"one of ranks {others} is missing"

    absences = []
    for rank in others:
        members, number, label = json.loads(waiting.get(rank) or "[[], -1, null]")
        if tuple(members) != call.members or number < call.number:
            absences.append(f"rank {rank} never arrived (it died, froze, is late or has finished)")
        elif number == call.number and label != call.label:
            absences.append(f"rank {rank} is in {label} instead")
    return "; ".join(absences) or f"all of ranks {others} arrived, and one then stopped answering"
