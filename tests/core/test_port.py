"""A port honours what its original does, on every version of torch."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import samestep as ss
from tests.porting.harness import Pair, assert_same, drawn, params_of, take, weights


@pytest.mark.parametrize("name", ["Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop"])
def test_torchs_own_on_strict(name):
    pair = Pair(getattr(torch.optim, name), ss.get_backend("strict"), lr=0.05)
    pair.take(range(4))
    pair.set(lr=0.02)
    pair.take(range(4, 8))
    param, theirs = params_of(pair.port)[0], params_of(pair.original)[0]
    assert pair.port.state[param].keys() == pair.original.state[theirs].keys()


def test_options_that_change():
    pair = Pair(torch.optim.SGD, lr=0.1, dampening=0.5, foreach=True)
    pair.take(range(2))
    pair.set(momentum=0.9)
    pair.take(range(2, 4))
    pair.set(momentum=0.5, weight_decay=0.1, maximize=True)
    pair.take(range(4, 6))


def test_a_group_that_joins():
    pair = Pair(torch.optim.Adamax)
    pair.take(range(2))
    for optimizer in pair:
        optimizer.add_param_group({"params": weights([(5,)]), "betas": (0.5, 0.6)})
    pair.take(range(2, 4))


def test_a_run_goes_on_from_the_originals_state_and_from_copies():
    pair = Pair(torch.optim.NAdam)
    take(pair.original, range(3))
    pair.port.load_state_dict(pair.original.state_dict())
    for ours, theirs in zip(params_of(pair.port), params_of(pair.original), strict=True):
        ours.data.copy_(theirs)
    pair.port = pickle.loads(pickle.dumps(copy.deepcopy(pair.port)))
    assert type(pair.port) is ss.port(torch.optim.NAdam)
    pair.take(range(3, 5))
    with pytest.raises(ValueError, match="NAdam"):
        ss.port(torch.optim.Adadelta)(weights()).load_state_dict(pair.port.state_dict())


def test_the_common_keywords_and_low_precision():
    params, exact = [nn.Parameter(tensor.bfloat16()) for tensor in drawn(0)], weights()
    for narrow, wide in zip(params, exact, strict=True):
        wide.data.copy_(narrow)
    port = ss.port(torch.optim.Adamax)(params, max_grad_norm=1.0, skip_nonfinite=True)
    original = torch.optim.Adamax(exact)
    for step in range(4):
        for narrow, wide, grad in zip(params, exact, drawn(step + 1), strict=True):
            narrow.grad = grad.bfloat16() * (torch.inf if step == 1 else 1)
            wide.grad = narrow.grad.float()
        port.step()
        if step != 1:
            nn.utils.clip_grad_norm_(exact, 1.0)
            original.step()
    ours = [param.float() + port.state[param]["remainder"] for param in params]
    torch.testing.assert_close(ours, exact, rtol=1e-5, atol=1e-6)


def cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)


@pytest.mark.parametrize("cls", [ss.AdamW, ss.port(torch.optim.AdamW)], ids=["ours", "ported"])
def test_a_scheduler_that_cycles_the_momentum_and_resumes(cls, tmp_path):
    original = torch.optim.AdamW(weights())
    theirs = cycle(original)
    for first, last in [(0, 3), (3, 8)]:
        backend = ss.get_backend("strict")
        model = nn.ParameterList(weights())
        optimizer = cls(model.named_parameters(), backend=backend)
        scheduler = ss.port_scheduler(cycle(optimizer), steps=8)
        if first:
            ss.load(tmp_path / "run", model=model, optimizer=optimizer, scheduler=scheduler)
        for step in range(first, last):
            assert scheduler.get_last_lr() == theirs.get_last_lr()
            for stepped, its_scheduler in [(optimizer, scheduler), (original, theirs)]:
                take(stepped, [step])
                its_scheduler.step()
        assert_same(optimizer, original)
        ss.save(tmp_path / "run", model=model, optimizer=optimizer, scheduler=scheduler)


def test_schedulers_that_cannot_be_ported():
    with pytest.raises(ss.PortabilityError, match="reads a metric"):
        ss.port_scheduler(lr_scheduler.ReduceLROnPlateau(ss.Adam(weights())), steps=5)
    with pytest.raises(TypeError, match=r"samestep\.port"):
        ss.port_scheduler(cycle(torch.optim.Adam(weights())), steps=5)
    optimizer = ss.Adam(weights())
    ss.port_scheduler(cycle(optimizer), steps=5)
    optimizer.param_groups[0]["lr"] = 0.3
    with pytest.raises(RuntimeError, match="follows a ported scheduler"):
        take(optimizer, [0])
