"""A rule that breaks its promises is still not compiled into something else."""

import functools
import gc
import math
import types
import weakref

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.engine.fusion import native
from samestep.optimizers import Rule

SCALE = 1
SETTINGS = types.SimpleNamespace(rates=[{"scale": 1}])


@pytest.fixture(autouse=True)
def _nothing_said_yet(monkeypatch):
    monkeypatch.setattr(native, "_warned", set())


class Given(ss.Optimizer):
    scale = 1

    def __init__(self, choose, shape=(3,), **common):
        self.weight, self._choose = nn.Parameter(torch.zeros(shape)), choose
        self.weight.grad = torch.ones(shape)
        super().__init__([self.weight], {"lr": 1.0}, fused=True, **common)

    def rule_for(self, param, group):
        return Rule(self._choose(self), any_shape=True)

    def by_attribute(self, weight, grad, state, options):
        return weight - self.scale * grad, {}

    def by_property(self, weight, grad, state, options):
        return weight - self.rate * grad, {}

    @property
    def rate(self):
        return self.scale


def scaled(grad):
    return SCALE * grad


def by_global(weight, grad, state, options):
    return weight - scaled(grad), {}


def by_argument(settings, weight, grad, state, options):
    return weight - settings.rates[0]["scale"] * grad, {}


READERS = {
    "an attribute": lambda optimizer: optimizer.by_attribute,
    "a property": lambda optimizer: optimizer.by_property,
    "a closure": lambda optimizer: lambda weight, grad, *_: (weight - optimizer.scale * grad, {}),
    "a helper's global": lambda optimizer: by_global,
    "a nested setting": lambda optimizer: functools.partial(by_argument, SETTINGS),
}


@pytest.fixture
def step_by(monkeypatch):
    def step(optimizer, scale):
        optimizer.scale = scale
        monkeypatch.setitem(globals(), "SCALE", scale)
        monkeypatch.setitem(SETTINGS.rates[0], "scale", scale)
        optimizer.step()

    return step


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reader", READERS)
def test_a_python_value_from_outside_is_followed(reader, step_by):
    optimizer = Given(READERS[reader])
    for scale in (1, 10, 10, 1):
        step_by(optimizer, scale)
    assert optimizer.weight.tolist() == [-22] * 3


@pytest.mark.parametrize("reader", ["an attribute", "a closure"])
def test_no_kernel_keeps_its_optimizer_alive(reader):
    optimizer = Given(READERS[reader])
    optimizer.step()
    weight = weakref.ref(optimizer.weight)
    del optimizer
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("factor", [lambda w: 2 if w.ndim > 1 else 1, lambda w: w.shape[0]])
def test_a_rule_that_looks_at_shapes_is_told_and_gets_them(factor):
    optimizer = Given(lambda _: lambda w, g, *_: (w - factor(g) * g, {}), (2, 3))
    with pytest.warns(UserWarning, match="looks at shapes.*rule_for"):
        optimizer.step()
    assert optimizer.weight.unique().tolist() == [-2]


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        (
            lambda w, g, _, options: (w - float(options.lr) * g, {}),
            r"careless_rules.py:\d+.*read no",
        ),
        (lambda w, g, *_: (w - g / math.sqrt(g.numel()), {}), r"size.*n \*\* 0.5"),
    ],
)
def test_what_cannot_be_traced_is_named(rule, said):
    with pytest.raises(ss.SetupError, match=said):
        Given(lambda _: rule).step()
