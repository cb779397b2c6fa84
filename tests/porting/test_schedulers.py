"""A ported scheduler follows its original's curve, or raises before an update leaves it."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import samestep as ss
from tests.porting.harness import assert_same, params_of, take, weights

pytestmark = pytest.mark.filterwarnings("error:.*lr_scheduler.step")
on_both = pytest.mark.parametrize("backend", ["cpu", "strict"])


class Runs:
    """torch's optimizer with a scheduler, and ours with its port."""

    def __init__(self, schedule, steps, backend="cpu", **common):
        self.original = torch.optim.SGD(weights(), lr=0.1)
        self.ours = ss.SGD(weights(), lr=0.1, backend=backend, **common)
        self.schedulers = schedule(self.original), ss.port_scheduler(schedule(self.ours), steps)

    def take(self, steps, calls=lambda step: 1):
        for step in steps:
            take(self.ours, [step])
            take(self.original, [step])
            for scheduler in self.schedulers * calls(step):
                scheduler.step()
        assert_same(self.ours, self.original)

    def refuses(self, message, *args):
        with pytest.raises(RuntimeError, match=message):
            self.take(*args)
        assert_same(self.ours, self.original)


def halving(every):
    return lambda optimizer: lr_scheduler.StepLR(optimizer, every, 0.5)


@on_both
def test_stepped_once_an_epoch(backend):
    runs = Runs(halving(5), 40, backend)
    runs.refuses("lengths in updates", range(20), lambda step: step % 3 == 2)


def test_an_epoch_that_is_longer_than_a_stage():
    with pytest.raises(RuntimeError, match="after 6 updates this one has been stepped 0 times"):
        Runs(halving(2), 40).take(range(6), lambda step: step == 5)


@on_both
def test_stepped_for_each_micro_batch(backend):
    Runs(halving(4), 40, backend, skip_nonfinite=True).refuses("once", range(9), lambda step: 2)


@on_both
def test_stepped_past_its_table(backend):
    runs = Runs(halving(2), 4, backend)
    runs.take(range(4))
    runs.refuses("past the 4 updates", [4])


def test_a_curve_that_is_flat_past_its_table_goes_on():
    Runs(lambda optimizer: lr_scheduler.LinearLR(optimizer, total_iters=3), 4).take(range(8))


class Gain:
    value = 1.0

    def __call__(self, step):
        return self.value / (1 + step)


@on_both
def test_a_function_that_reads_what_the_loop_changes(backend):
    gain = Gain()
    runs = Runs(lambda optimizer: lr_scheduler.LambdaLR(optimizer, gain), 20, backend)
    runs.take(range(3))
    gain.value = 0.1
    runs.refuses("reads something that has changed", range(3, 6))


@on_both
@pytest.mark.parametrize("calls", [0, 1])
def test_a_skipped_step_does_not_count(backend, calls):
    runs = Runs(halving(1), 6, backend, skip_nonfinite=True)
    runs.take(range(2))
    params_of(runs.ours)[0].grad.fill_(torch.nan)
    runs.ours.step()
    for _ in range(calls):
        runs.schedulers[1].step()
    runs.take(range(2, 4))
    runs.ours.state_dict()
    runs.take(range(4, 6))


def test_a_sequence_goes_back_to_an_earlier_checkpoint(tmp_path):
    def sequence(optimizer):
        stages = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
        return lr_scheduler.SequentialLR(optimizer, stages, [4])

    runs, model = Runs(sequence, 12), nn.ParameterList()
    model.extend(params_of(runs.ours))
    runs.take(range(3))
    ss.save(tmp_path / "run", model=model, optimizer=runs.ours)
    for step in range(3, 7):
        take(runs.ours, [step])
        runs.schedulers[1].step()
    ss.load(tmp_path / "run", model=model, optimizer=runs.ours)
    runs.take(range(3, 12))


@pytest.mark.parametrize("is_inside", [False, True])
def test_in_a_replayed_step(is_inside):
    backend = ss.get_backend("strict")
    model = backend.prepare(nn.Linear(2, 2))
    optimizer = ss.SGD(model.parameters(), lr=0.1, backend=backend)
    scheduler = ss.port_scheduler(lr_scheduler.StepLR(optimizer, 2, 0.5), steps=4)

    @backend.step
    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if is_inside:
            scheduler.step()

    with pytest.raises(RuntimeError, match="past the 4 updates"):
        for (x,) in backend.batches([(torch.ones(2, 2),)], steps=5):
            step(x)
            if not is_inside:
                scheduler.step()
    assert optimizer.state_store.updates == 4


def test_an_attribute_that_the_loop_sets():
    runs = Runs(halving(1), 9)
    runs.take(range(2))
    for scheduler in runs.schedulers:
        scheduler.gamma = 0.9
    runs.refuses("reads something that has changed", range(2, 5))


def test_a_group_that_joins_and_a_function_with_a_memory():
    def schedule(optimizer):
        factors = [1.0]
        return lr_scheduler.LambdaLR(
            optimizer, lambda _: factors.append(factors[-1] / 2) or factors[-1]
        )

    Runs(schedule, 5).take(range(5))
    runs = Runs(halving(1), 9)
    runs.take(range(2))
    for optimizer in (runs.original, runs.ours):
        optimizer.add_param_group({"params": weights([(2,)])})
    runs.take(range(2, 5))
