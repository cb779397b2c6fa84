"""Translates between the state of Cerebras's Adam, AdamW and SGD, and torch's, which is ours."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep._errors import CheckpointError, abbreviate, every
from samestep.checkpoint.format.saved_objects import SavedObject, drop_our_slots, to_packed

_EPSILON = (
    "Cerebras's Adam and AdamW add eps before the bias correction, and torch's and ours after "
    "it, so there eps acts as eps / sqrt(1 - beta2^t). The same eps was kept: steps differ where "
    "gradients are as small as it, and less with every step."
)
_DEFAULTS = "Cerebras's defaults differ too: eps is 1e-6, not 1e-8, and AdamW's decay 0, not 0.01."
_SMALLEST_POWER = 1e-37  # below this float32 loses digits, and then stops shrinking
_LONG_AGO = 2**30  # a count after which no bias is left to correct


def from_vendor(packed: dict[str, Any], steps: int | None, notes: list[str]) -> str | None:
    """Rewrite the vendor's packed state in place. Returns its class, if that is an Adam's."""
    groups = packed["param_groups"]
    for group in groups:  # on a wafer, every option is a tensor
        group.update({key: _plain(value) for key, value in group.items()})
    if not all("correct_bias" in group and "l2_regularization_rate" in group for group in groups):
        return None
    coupled = any(group["l2_regularization_rate"] for group in groups)
    decoupled = any(group["weight_decay"] for group in groups)
    if coupled and decoupled:
        raise CheckpointError(
            "The optimizer has both L2 and decoupled decay, which no Adam here has."
        )
    notes += [_EPSILON, _DEFAULTS]
    for group in groups:
        corrected = group.pop("correct_bias")
        group["weight_decay"] += group.pop("l2_regularization_rate")
        group["maximize"] = False
        if coupled or decoupled:  # without decay, Adam and AdamW are the same
            group["decoupled_weight_decay"] = decoupled
        for state in filter(None, map(packed["state"].get, group["params"])):
            powers = [state.pop(f"beta{i}_power", None) for i in (1, 2)]
            count = _count(powers, group["betas"], steps, notes) if corrected else _LONG_AGO
            state["step"] = torch.tensor(count, dtype=torch.int32)
        if not corrected:
            notes.append(
                "The optimizer had correct_bias=False. Its parameters' step counts were set to "
                "2^30, where the correction is 1."
            )
    return "Adam" if coupled else "AdamW" if decoupled else None


def _count(powers: list[Any], betas: Any, steps: int | None, notes: list[str]) -> int:
    """The step count n, from the β^(n+1) that the vendor keeps as a running product in float32."""
    beta, power = max(zip((float(np.float32(b)) for b in betas), map(float, powers), strict=True))
    if power > _SMALLEST_POWER:
        return max(0, round(math.log(power) / math.log(beta)) - 1)
    if steps is not None:
        return steps
    notes.append(
        "Adam's powers of beta have underflowed and there is no global_step, so the step count is "
        "only a lower bound. Updates are not affected, but a schedule of the step would be."
    )
    return math.ceil(math.log(_SMALLEST_POWER) / math.log(beta)) if beta else 1


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    if not (isinstance(value, Tensor) and value.ndim == 0):
        return value
    # The shortest decimal gives back the 0.999 that the user wrote.
    return float(str(value.numpy())) if value.dtype == torch.float32 else value.item()


def to_vendor(
    part: SavedObject, weights: Mapping[str, Any], notes: list[str]
) -> dict[str, Any] | None:
    """Packed state for the vendor's optimizer of the same name, if the translation is known."""
    has_amsgrad = all("amsgrad" in group["options"] for group in part.state["groups"])
    is_adam = part.class_name in ("Adam", "AdamW", None) and has_amsgrad
    if not is_adam and part.class_name != "SGD":
        return None
    packed = to_packed(part.state)
    if lost := drop_our_slots(packed):
        notes.append(
            f"Cerebras's optimizers have no {abbreviate(lost)}, so that state was left out."
        )
    for group, saved in zip(packed["param_groups"], part.state["groups"], strict=True):
        states = [packed["state"].setdefault(key, {}) for key in group["params"]]
        if is_adam:
            slots = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group["amsgrad"])]
        else:
            slots = ["momentum_buffer"] * bool(group["momentum"])
        for name, state in zip(saved["params"], states, strict=True):
            _fill(state, slots, name, weights)
        if is_adam:
            _to_adam(group, states, part.class_name, notes)
        else:
            _to_sgd(group, states, notes)
    return packed


def _fill(state: dict[str, Any], slots: list[str], name: str, weights: Mapping[str, Any]) -> None:
    """torch makes state at the first step, but the vendor needs it beforehand."""
    for slot in (slot for slot in slots if state.get(slot) is None):
        if name not in weights:
            raise CheckpointError(
                f"Parameter {name} has no {slot} yet, and no weight to give its shape. "
                "Save the model too, or take a step first."
            )
        state[slot] = torch.zeros(weights[name].shape)
        state["step"] = 0


def _to_adam(
    group: dict[str, Any], states: list[dict[str, Any]], class_name: str | None, notes: list[str]
) -> None:
    decoupled = class_name == "AdamW" or group.get("decoupled_weight_decay")
    decay = group["weight_decay"]
    if group.get("maximize"):
        raise CheckpointError("Cerebras's Adam and AdamW have no `maximize`.")
    if decay and class_name is None and decoupled is None:
        raise CheckpointError(
            "The saved state could be Adam's or AdamW's, which Cerebras stores differently. Load "
            "it into samestep.Adam or samestep.AdamW, save that, and convert the result."
        )
    _keep(group, notes, "betas", "eps", "amsgrad")
    group["weight_decay"] = decay if decoupled else 0.0
    group["l2_regularization_rate"] = 0.0 if decoupled else decay
    group["correct_bias"] = True
    for state in states:
        count = int(state.pop("step"))
        for index, beta in enumerate(group["betas"], start=1):
            power = float(np.float32(beta)) ** (count + 1)
            state[f"beta{index}_power"] = torch.tensor(power, dtype=torch.float32)
    notes.append(_EPSILON)


def _to_sgd(group: dict[str, Any], states: list[dict[str, Any]], notes: list[str]) -> None:
    counts = [int(state.pop("step", 1)) for state in states]
    if 0 in counts and group["dampening"] and not group.get("dampen_first_step"):
        notes.append("Cerebras's SGD dampens the first step too, and that step is still to come.")
    group.setdefault("maximize", False)
    _keep(group, notes, "momentum", "dampening", "weight_decay", "nesterov", "maximize")


def _keep(group: dict[str, Any], notes: list[str], *options: str) -> None:
    dropped = sorted(group.keys() - {"params", "param_names", "lr", "initial_lr", *options})
    group.pop("param_names", None)  # they are kept beside the state
    if lost := [key for key in dropped if group.pop(key) and key != "decoupled_weight_decay"]:
        notes.append(f"Cerebras's optimizers have no place for the options {every(lost)}.")
