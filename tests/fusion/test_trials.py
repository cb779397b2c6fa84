"""Trying a rule leaves no trace in a run, and misses no parameter."""

import random
import threading

import numpy as np
import pytest
import torch

from tests.fusion.test_audit import assert_follows, assert_right, weights
from tests.rules import Around

pytestmark = pytest.mark.filterwarnings("ignore:.*(eagerly|unfused)")

DRAWING = {
    "python": lambda g: g * random.random(),
    "numpy": lambda g: g * np.random.rand(),
    "both": lambda g: g * random.gauss(1, 0.1) * np.random.normal(1, 0.1),
    "a rare branch": lambda g: -g if random.random() < 0.1 else g,
    "before a shape": lambda g: np.random.rand() * g / (1 + g.ndim),
    "after an outside tensor": lambda g: g * torch.ones(2).numpy()[0] * random.random(),
}


@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize("fused", [None, False, True])
@pytest.mark.parametrize("name", DRAWING)
def test_global_generators_give_a_rule_the_plain_loops_draws(name, fused, start):
    now = {}

    def before(step, params):
        now["on"] = step >= start
        if step == 0:
            random.seed(0)
            np.random.seed(0)

    assert_right(lambda w, g: DRAWING[name](g) if now["on"] else g, before, fused=fused)


def test_another_threads_draws_are_never_rewound():
    drawn, done = [], threading.Event()

    def draw():
        while not done.is_set():
            drawn.append(random.random())

    optimizer = Around(params := weights(), lambda w, g: g / g.norm(), fused=False)
    random.seed(0)
    (thread := threading.Thread(target=draw)).start()
    try:
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
    finally:
        done.set()
        thread.join()
    twin = random.Random(0)
    assert drawn and drawn == [twin.random() for _ in drawn]


@pytest.mark.parametrize("fused", [None, False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_set_of_ids_may_change_in_mid_run(grouped, fused):
    ids = set()

    def mark(step, params):
        ids.clear()
        ids.update(id(param) for param in params[1:2] if step in (2, 3))

    def direction(weight, grad):
        return -grad if id(weight) in ids else grad

    def make(params):
        groups = [{"params": [param]} for param in params]
        return Around(groups if grouped else params, direction, fused=fused)

    assert_follows(make, direction, mark, steps=5)
