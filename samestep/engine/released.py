"""Reads the attributes of an optimizer that version 0.1.0 pickled."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from samestep.engine.config import StepConfig
from samestep.engine.schedules import Scheduled, Schedules
from samestep.state.store import StateStore


class Rates:
    """What held its schedules, by the index of their group."""


def upgraded(attributes: dict[str, Any], restarted_by: Collection[str]) -> dict[str, Any]:
    """`attributes`, as an optimizer has them today."""
    if not isinstance(attributes.get("_rates"), Rates):
        return attributes
    rest = dict(attributes)
    keywords = ("max_grad_norm", "skip_nonfinite", "fp16_exchange", "fused")
    config = StepConfig(
        *(rest.pop(name) for name in ("_backend", "_communicates", "_window")),
        **{name: rest.pop(f"_{name}") for name in keywords},
    )
    rates, groups = vars(rest.pop("_rates")), rest["param_groups"]
    schedules = Schedules(
        Scheduled(groups[index], schedule, rates["_shown"][index])
        for index, schedule in rates["_schedules"].items()
    )
    store = StateStore("updates", restarted_by)
    store.slots, store.masked = rest.pop("_slots"), rest.pop("_masked")
    store.shared = rest.pop("_shared_state")
    store.updates = int(store.counter)
    del rest["_constructed"]
    new = {"step_config": config, "state_store": store, "_schedules": schedules}
    return rest | new | {"_joining": None, "_claimed": set()}
