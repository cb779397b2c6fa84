"""Each optimizer once more, in float64 numpy, from its paper or from torch.optim.

Nothing here is shared with the rules, not even the defaults. A reference takes a weight, its
gradient, a dict of state and the options. It updates the state and returns the new weight.
In the state, "step" counts the completed steps and any other key starts as zeros.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.linalg import norm

Array = Any
State = dict[str, Array]


def _heavy_ball(
    d: Array, state: State, momentum: float, dampening: float, nesterov: bool, dampen_first: bool
) -> Array:
    if momentum == 0:
        return d
    kept = 1 - dampening if state["step"] > 0 or dampen_first else 1
    state["b"] = momentum * state["b"] + kept * d
    return d + momentum * state["b"] if nesterov else state["b"]


def _adam_direction(
    g: Array, state: State, betas: tuple[float, float], eps: float, amsgrad: bool = False
) -> Array:
    t = state["step"] + 1
    state["m"] = betas[0] * state["m"] + (1 - betas[0]) * g
    state["v"] = betas[1] * state["v"] + (1 - betas[1]) * g**2
    state["peak"] = np.maximum(state["peak"], state["v"])
    variance = state["peak" if amsgrad else "v"] / (1 - betas[1] ** t)
    return state["m"] / (1 - betas[0] ** t) / (np.sqrt(variance) + eps)


def _largest(values: Array, count: int) -> Array:
    """A mask of the elements of greatest magnitude, the lower index winning a tie."""
    chosen = np.argsort(-np.abs(np.ravel(values)), kind="stable")[:count]
    return np.isin(np.arange(np.size(values)), chosen).reshape(np.shape(values))


# These get the mean of the ranks' gradients.


def sgd(
    w: Array,
    g: Array,
    state: State,
    lr: float,
    momentum: float = 0,
    dampening: float = 0,
    weight_decay: float = 0,
    nesterov: bool = False,
    maximize: bool = False,
    dampen_first_step: bool = False,
) -> Array:
    d = (-g if maximize else g) + weight_decay * w
    return w - lr * _heavy_ball(d, state, momentum, dampening, nesterov, dampen_first_step)


def adam(
    w: Array,
    g: Array,
    state: State,
    lr: float,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    amsgrad: bool = False,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
) -> Array:
    g = -g if maximize else g
    if decoupled_weight_decay:
        w = w * (1 - lr * weight_decay)
    else:
        g = g + weight_decay * w
    return w - lr * _adam_direction(g, state, betas, eps, amsgrad)


def adamw(w: Array, g: Array, state: State, weight_decay: float = 0.01, **options: Any) -> Array:
    return adam(w, g, state, weight_decay=weight_decay, decoupled_weight_decay=True, **options)


def lars(
    w: Array,
    g: Array,
    state: State,
    lr: float,
    weight_decay: float = 0,
    momentum: float = 0.9,
    eta: float = 0.001,
    eps: float = 1e-8,
    exclude_bias_and_norm: bool = True,
    trust_before_momentum: bool = False,
) -> Array:
    trust = 1.0
    if exclude_bias_and_norm and w.ndim < 2:
        weight_decay = 0
    elif norm(w) > 0 and norm(g) > 0:
        trust = float(eta * norm(w) / (norm(g) + weight_decay * norm(w) + eps))
    before, after = (trust, 1.0) if trust_before_momentum else (1.0, trust)
    state["b"] = momentum * state["b"] + before * (g + weight_decay * w)
    return w - lr * after * state["b"]


def lamb(
    w: Array,
    g: Array,
    state: State,
    lr: float,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-6,
    weight_decay: float = 0.01,
    exclude_bias_and_norm: bool = False,
) -> Array:
    u = _adam_direction(g, state, betas, eps)
    if exclude_bias_and_norm and w.ndim < 2:
        return w - lr * u
    u = u + weight_decay * w
    return w - lr * u * (norm(w) / norm(u) if norm(w) > 0 and norm(u) > 0 else 1)


def lion(
    w: Array,
    g: Array,
    state: State,
    lr: float,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: float = 0,
) -> Array:
    direction = np.sign(betas[0] * state["m"] + (1 - betas[0]) * g)
    state["m"] = betas[1] * state["m"] + (1 - betas[1]) * g
    return w - lr * (direction + weight_decay * w)


def muon(
    w: Array,
    g: Array,
    state: State,
    lr: float,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
) -> Array:
    decayed = w * (1 - lr * weight_decay)
    if w.ndim < 2:
        return decayed - lr * _heavy_ball(g, state, momentum, 0, nesterov, False)
    state["b"] = momentum * state["b"] + (1 - momentum) * g
    d = ((1 - momentum) * g + momentum * state["b"] if nesterov else state["b"]).reshape(len(w), -1)
    # A Newton-Schulz iteration is an odd polynomial of the singular values.
    left, values, right = np.linalg.svd(d / max(float(norm(d)), eps), full_matrices=False)
    a, b, c = ns_coefficients
    for _ in range(ns_steps):
        values = a * values + b * values**3 + c * values**5
    rows, columns = d.shape
    if adjust_lr_fn == "match_rms_adamw":
        scale = 0.2 * math.sqrt(max(rows, columns))
    else:
        scale = math.sqrt(max(1, rows / columns))
    return decayed - lr * scale * ((left * values) @ right).reshape(w.shape)


def rmsprop(
    w: Array,
    g: Array,
    state: State,
    lr: float,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0,
    momentum: float = 0,
    centered: bool = False,
    maximize: bool = False,
) -> Array:
    g = (-g if maximize else g) + weight_decay * w
    state["v"] = alpha * state["v"] + (1 - alpha) * g**2
    state["m"] = alpha * state["m"] + (1 - alpha) * g
    variance = state["v"] - state["m"] ** 2 if centered else state["v"]
    state["b"] = momentum * state["b"] + g / (np.sqrt(variance) + eps)
    return w - lr * state["b"]


def adagrad(
    w: Array,
    g: Array,
    state: State,
    lr: float,
    lr_decay: float = 0,
    weight_decay: float = 0,
    initial_accumulator_value: float = 0,
    eps: float = 1e-10,
    maximize: bool = False,
) -> Array:
    g = (-g if maximize else g) + weight_decay * w
    state["squares"] = state["squares"] + g**2
    rate = lr / (1 + state["step"] * lr_decay)
    return w - rate * g / (np.sqrt(initial_accumulator_value + state["squares"]) + eps)


def signsgd(
    w: Array,
    g: Array,
    state: State,
    lr: float,
    momentum: float = 0,
    weight_decay: float = 0,
    dampening: float = 0,
    nesterov: bool = False,
) -> Array:
    d = _heavy_ball(g + weight_decay * w, state, momentum, dampening, nesterov, False)
    return w - lr * np.sign(d)


# These have an exchange of their own, and so get each rank's gradient and state.


def signsgd_vote(
    w: Array,
    grads: Sequence[Array],
    states: Sequence[State],
    lr: float,
    momentum: float = 0,
    weight_decay: float = 0,
    dampening: float = 0,
    nesterov: bool = False,
) -> Array:
    tally = np.zeros_like(w)
    for rank, (g, state) in enumerate(zip(grads, states, strict=True)):
        d = _heavy_ball(g + weight_decay * w, state, momentum, dampening, nesterov, False)
        undecided = 0 if len(grads) == 1 else 1 if (state["step"] + rank) % 2 == 0 else -1
        tally = tally + np.where(d == 0, undecided, np.sign(d))
    return w - lr * np.sign(tally)


def sparsified_top_k(
    w: Array,
    grads: Sequence[Array],
    states: Sequence[State],
    lr: float,
    weight_decay: float = 0,
    sparse_grad_size: int = 10,
    average_world: bool = True,
) -> Array:
    total = 0
    for g, state in zip(grads, states, strict=True):
        memory = state["m"] + lr * (g + weight_decay * w)
        sent = _largest(memory, sparse_grad_size)
        total = total + memory * sent
        state["m"] = memory * ~sent
    return w - total / (len(grads) if average_world else 1)


def dgcsgd(
    w: Array,
    grads: Sequence[Array],
    states: Sequence[State],
    lr: float,
    momentum: float = 0,
    dampening: float = 0,
    weight_decay: float = 0,
    nesterov: bool = False,
    momentum_masking: bool = True,
    compress_ratio: float = 0.001,
) -> Array:
    def compensated(g: Array, state: State) -> Array:
        state["u"] = momentum * (state["u"] + g) if nesterov else momentum * state["u"] + g
        return state["u"] + g if nesterov else state["u"]

    ratio = min(compress_ratio, 1 / compress_ratio)
    if w.ndim < 2 or ratio == 1:
        received = compensated(sum(grads) / len(grads), states[0])
    else:
        received = 0
        for g, state in zip(grads, states, strict=True):
            velocity = state["v"] + compensated(g, state)
            sent = _largest(velocity, math.ceil(ratio * w.size))
            received = received + velocity * sent / len(grads)
            state["v"] = velocity * ~sent
            if momentum_masking:
                state["u"] = state["u"] * ~sent
    decay = _heavy_ball(weight_decay * w, states[0], momentum, dampening, nesterov, False)
    return w - lr * (received + decay)
