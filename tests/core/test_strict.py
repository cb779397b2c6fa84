"""The strict backend, on each torch that we support."""

import itertools
import pickle

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.backends.registry import create_backend
from samestep.quirks.findings import PortabilityError
from tests.checking import specimens
from tests.support import assert_identical


@pytest.fixture
def strict():
    return create_backend("strict")


def train(backend, make_optimizer=None, change_loss=lambda loss: loss, between=None, steps=3):
    torch.manual_seed(0)
    model = backend.prepare(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout()))
    make_optimizer = make_optimizer or (lambda params: ss.AdamW(params, backend=backend))
    optimizer = make_optimizer(model.parameters())
    hook = between(optimizer) if between else lambda: None

    @backend.step
    def step(x):
        change_loss(model(x).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()

    for x in backend.batches([torch.randn(5, 3) for _ in range(steps)]):
        step(x)
        hook()
    return list(model.parameters())


def kinds_raised(*args, **kwargs):
    with pytest.raises(PortabilityError) as raised:
        train(*args, **kwargs)
    return {finding.kind for finding in raised.value.findings}


def test_a_sound_step_is_one_graph_with_the_numbers_of_the_cpu(strict):
    plain = train(ss.get_backend("cpu"), specimens.Sound)
    assert_identical(train(strict, specimens.Sound), plain)
    assert strict.inspector.graph_counts() == {"compilations": 1, "transfers to the host": 0}


def test_math_sqrt_of_a_tensor_fails_the_check_at_its_line():
    (finding,) = ss.check(specimens.SquareRoot).findings
    assert (finding.kind, finding.file) == ("host-read", specimens.__file__)
    assert "math.sqrt(" in finding.code and "torch.sqrt" in finding.fix


def test_one_error_lists_all_findings_and_can_cross_processes(strict):
    with pytest.raises(PortabilityError) as raised:
        train(strict, specimens.Several)
    error = pickle.loads(pickle.dumps(raised.value))
    assert {(f.line, f.kind) for f in error.findings} == specimens.marks(specimens.Several)
    assert str(error).count("Fix: ") == 3


@pytest.mark.parametrize(
    "read",
    [
        lambda t: f"{t:.2f}",
        repr,
        lambda t: t.to("cpu"),
        lambda t: t.detach().numpy(),
        lambda t: torch.tensor([t.detach(), t.detach()]),
        lambda t: torch.equal(t, t),
        lambda t: t.register_hook(lambda grad: grad * grad.item()),
    ],
)
def test_each_way_of_reading_is_found(strict, read):
    assert kinds_raised(strict, change_loss=lambda loss: (read(loss), loss)[1]) == {"host-read"}


def test_a_host_call_is_free_and_waits_for_the_step(strict):
    events = []

    def log(loss):
        strict.on_host(lambda value: events.append(type(value.item())), loss)
        events.append("recorded")
        return loss

    train(strict, change_loss=log, steps=1)
    assert events == ["recorded", float]


def test_a_torch_scheduler_is_frozen_on_a_wafer_and_fine_on_xla(strict):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9).step

    assert kinds_raised(strict, specimens.Sound, between=schedule) == {"python-state"}
    train(create_backend("strict", vendors=["xla"]), specimens.Sound, between=schedule, steps=6)


def test_a_branch_on_a_python_count_is_found(strict):
    count = itertools.count()
    sometimes = lambda loss: loss.sqrt() if next(count) == 2 else loss  # noqa: E731
    assert kinds_raised(strict, change_loss=sometimes) == {"python-state"}


def test_a_tensor_that_python_picks_is_found(strict):
    scales = itertools.cycle([torch.ones(()), torch.zeros(())])
    assert kinds_raised(strict, change_loss=lambda loss: loss * next(scales)) == {"python-state"}


def test_a_tensor_handed_on_by_python_is_found(strict):
    last = [torch.ones(())]

    def relative(loss):
        last.append(loss.detach() + 1)
        return loss / last.pop(0)

    assert kinds_raised(strict, change_loss=relative) == {"late-state"}


def test_a_number_may_change_between_two_runs(strict):
    scale = 2.0
    step = strict.step(lambda x: x * scale)
    results = []
    for scale in (2.0, 3.0):  # noqa: B007 (the step reads it)
        results += [step(x).item() for x in strict.batches([torch.ones(1)] * 2)]
    assert results == [2, 2, 3, 3]


def test_an_ordinary_loop_is_watched_too(strict):
    class Reading(ss.SGD):
        @staticmethod
        def rule(weight, grad, state, options):
            return weight.add(grad, alpha=-options.lr), {}

    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    with pytest.raises(PortabilityError, match=r"alpha=-options\.lr"):
        Reading([weight], 0.1, backend=strict).step()


def test_one_of_ours_without_the_backend_is_told_so(strict):
    with pytest.raises(ss.SetupError, match="without `backend=`"):
        train(strict, ss.AdamW)


def test_an_optimizer_on_it_can_be_pickled(strict):
    copy = pickle.loads(pickle.dumps(ss.Adam([nn.Parameter(torch.ones(2))], backend=strict)))
    assert copy.step_config.backend.capabilities == strict.capabilities


def test_unknown_vendors_are_refused():
    with pytest.raises(ValueError, match="vendors must be"):
        create_backend("strict", vendors=["tpu"])
