"""A tensor that a step takes from the host is a constant of the graph, or refused at its line."""

import random
import re
from functools import partial

import numpy as np
import pytest
import torch

import samestep as ss
from samestep.processes.child import forked
from tests.cerebras.test_models import in_a_fork
from tests.host_tensors import BETWEEN_STEPS, CONSTANT, VARYING, Holder, is_refused
from tests.wafer_loops import train


def lowered_constants(backend):
    held = {name: Holder() for name in CONSTANT}

    def call(model, x):
        table = torch.tensor([0.25, 1234.5, -7.0]).to(x.device)
        return model(sum(use(x, held[name]) for name, use in CONSTANT.items()) * table)

    train(backend, call=call)
    tables = re.findall(r"\[([-+.,e\d ]+e[-+]\d+)\]", backend.lowering.path.read_text())
    return backend.lowering.frozen, [list(map(float, table.split(","))) for table in tables]


def test_what_is_the_same_in_every_step_is_in_the_graph(tracer):
    ((frozen, tables),) = tracer.run(lowered_constants)
    assert frozen == 0
    assert [0.25, 1234.5, -7.0] in tables


@pytest.mark.parametrize("name", VARYING | BETWEEN_STEPS)
def test_what_varies_is_refused(tracer, name):
    assert tracer.run(in_a_fork, is_refused, name) == [True]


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
