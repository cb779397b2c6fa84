"""A tensor that a step takes from the host would be frozen, and is refused at its line."""

import random
from functools import partial

import numpy as np
import pytest
import torch

import samestep as ss
from samestep.processes.child import forked
from tests.wafer_loops import train

NOISE = {
    "torch's": lambda x: x + torch.randn(2, 3).to(x.device),
    "numpy's": lambda x: x + torch.from_numpy(np.float32(np.random.rand(2, 3))).to(x.device),
    "one number": lambda x: x * (1 + torch.rand(())),
    "a generator's": lambda x: x * torch.rand((), generator=torch.Generator()).to(x.device),
    "the device's": lambda x: x + torch.rand_like(x),
}


def refused_line(backend, name):
    try:
        train(backend, call=lambda model, x: model(NOISE[name](x)))
    except ss.PortabilityError as error:
        return [(finding.kind, finding.code.partition(":")[0]) for finding in error.findings]
    return []


def apart(backend, name):
    return forked(partial(refused_line, backend, name))


def refused_kinds(backend, draw):
    with pytest.raises(ss.PortabilityError, match="keep that one draw") as caught:
        train(backend, call=lambda model, x: model(x * draw()))
    return [finding.kind for finding in caught.value.findings]


def draws_apart(backend):
    return [
        forked(partial(refused_kinds, backend, draw)) for draw in (random.random, np.random.rand)
    ]


def test_a_number_drawn_in_python_is_refused(tracer):
    assert tracer.run(draws_apart) == [[["python-state"]] * 2]


@pytest.mark.parametrize("name", NOISE)
def test_noise_is_refused_unless_the_device_draws_it(tracer, name):
    expected = [] if name == "the device's" else [("host-tensor", f'"{name}"')]
    assert tracer.run(apart, name) == [expected]
