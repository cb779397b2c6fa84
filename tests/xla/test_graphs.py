"""What real XLA compiles and reads, by its own counters."""

import pytest
import torch
import torch.nn.functional as F
import torch_xla.debug.metrics as metrics
from torch import nn

import samestep as ss
from samestep.compat_tests.trials.fixed_gradients import FixedGradientRun
from samestep.compat_tests.workloads import digits
from samestep.compat_tests.workloads.recipes import RECIPES
from tests.support import assert_agree, random_tensors


@pytest.fixture
def xla():
    return ss.get_backend("xla")


def assert_quiet():
    """No compilation, host read or CPU fallback since the counters were cleared."""
    assert metrics.counter_value("CachedCompile"), "no graph ran"
    assert not metrics.counter_value("UncachedCompile")
    assert not metrics.metric_data("TransferFromDeviceTime")
    assert not [name for name in metrics.counter_names() if name.startswith("aten::")]


def train_quietly(xla, model, optimizer, batches, between=lambda: None):
    @xla.step
    def step(x, y):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    for number, (x, y) in enumerate(xla.batches(batches, steps=10), start=1):
        step(x, y)
        between()
        if number == 2:
            metrics.clear_all()
    assert_quiet()


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "kfac"])
def test_a_changing_rate_compiles_nothing_after_step_2(xla, name):
    model = xla.prepare(digits.make_net(0))
    (optimizer,) = RECIPES[name].build(model, xla)
    train_quietly(xla, model, optimizer, lambda: digits.training_batches(0))


def small_net(xla):
    net = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    nn.init.zeros_(net[0].weight)
    return xla.prepare(net), [(torch.randn(4, 3), torch.tensor([0, 1, 1, 0]))]


def test_lars_on_an_all_zero_weight(xla):
    model, batches = small_net(xla)
    train_quietly(xla, model, ss.LARS(model.parameters(), lr=0.1, backend=xla), batches)
    assert all(param.cpu().isfinite().all() for param in model.parameters())
    assert model[0].weight.cpu().any()


def test_a_host_schedule_through_0_1_and_the_momentum(xla):
    model, batches = small_net(xla)
    optimizer = ss.SGD(model.parameters(), lr=1.0, momentum=0.5, max_grad_norm=1, backend=xla)
    rates = [0.3, 0.2, 0.2, 0.0, 1.0, 1.0, 0.5, 0.1, 0.0, 0.7, 0.7]
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rates.__getitem__)
    train_quietly(xla, model, optimizer, batches, between=scheduler.step)


def test_adamw_resumed_at_any_step_is_one_graph(xla):
    start, grads = random_tensors(0), [random_tensors(1), random_tensors(2)]
    run = FixedGradientRun(xla, start, lambda params: ss.AdamW(params, lr=0.01, backend=xla))
    run.take(grads)
    for step in (1, 1000, 100_000):
        weights = [nn.Parameter(weight.double()) for weight in run.weights().values()]
        reference = torch.optim.AdamW(weights, lr=0.01)
        for weight in weights:
            moments = {"exp_avg": weight.detach() / 3, "exp_avg_sq": weight.detach() ** 2 + 0.1}
            reference.state[weight] = {"step": torch.tensor(float(step)), **moments}
        run.optimizer.load_state_dict(reference.state_dict())
        metrics.clear_all()
        run.take(grads[:1])
        assert_quiet()
        for weight, grad in zip(weights, grads[0].values(), strict=True):
            weight.grad = grad.double()
        reference.step()
        assert_agree(list(run.weights().values()), weights)


def test_an_ordinary_loop_runs_one_graph_a_step(xla):
    model, [(x, y)] = small_net(xla)
    optimizer = ss.Adam(model.parameters(), backend=xla)
    for number in range(5):
        if number == 2:
            metrics.clear_all()
        optimizer.zero_grad()
        F.cross_entropy(model(x.to(xla.device)), y.to(xla.device)).backward()
        optimizer.step()
    assert_quiet()
    assert metrics.counter_value("CachedCompile") == 3


def test_a_host_call_inside_a_step_waits_for_the_graph(xla):
    events = []

    @xla.step
    def step():
        xla.on_host(lambda value: events.append(value.item()), xla.ones(()) + 1)
        events.append("recorded")

    step()
    assert events == ["recorded", 2]


def test_an_optimizer_built_before_the_move_says_why_it_cannot_train(xla):
    model = nn.Linear(2, 1)
    optimizer = ss.SGD(model.parameters(), lr=0.1)
    model.to(xla.device)(xla.ones((1, 2))).sum().backward()
    with pytest.raises(RuntimeError, match="replaces its parameters"):
        optimizer.step()


def test_small_updates_survive_bf16(xla):
    ones = {"weight": torch.ones(3, dtype=torch.bfloat16)}
    run = FixedGradientRun(xla, ones, lambda params: ss.AdamW(params, weight_decay=0, backend=xla))
    run.take([ones] * 100)
    assert run.weights()["weight"].tolist() == pytest.approx([0.9] * 3, abs=2**-9)


def test_the_counter_of_batch_norm_costs_no_second_compilation(xla):
    model = xla.prepare(nn.BatchNorm1d(7))
    optimizer = ss.AdamW(model.parameters(), backend=xla)

    @xla.step
    def step(x):
        model(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    metrics.clear_all()
    for x in xla.batches([torch.randn(4, 7)], steps=3):
        step(x)
    assert metrics.counter_value("UncachedCompile") == 1
    assert int(model.num_batches_tracked) == 3


def test_dgc_compiles_once_a_phase(xla):
    options = {"lr": 0.1, "momentum": 0.9, "compress_ratio": 0.1, "warmup_epochs": 2}
    run = FixedGradientRun(xla, random_tensors(0), lambda p: ss.DGCSGD(p, backend=xla, **options))
    compilations = []
    for epoch in range(4):
        run.optimizer.set_epoch(epoch)
        metrics.clear_all()
        run.take([random_tensors(step) for step in range(3)])
        compilations.append(metrics.counter_value("UncachedCompile") or 0)
    assert compilations == [1, 1, 1, 0]


@pytest.mark.parametrize("selection", ["block", "random"])
def test_random_selection_stays_on_the_device(xla, selection):
    model, batches = small_net(xla)
    options = {"sparse_grad_size": 3, "selection": selection, "skip_nonfinite": True}
    train_quietly(
        xla, model, ss.SparsifiedSGD(model.parameters(), 0.1, backend=xla, **options), batches
    )
