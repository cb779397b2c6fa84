"""Whole loops on our simulated device and on somebody else's, against the CPU."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.compat_tests.workloads.job import Job, regression_loss
from samestep.compat_tests.workloads.recipes import RECIPES, recipe
from tests import loops
from tests.ranks.bodies import on_ranks
from tests.support import assert_agree

DEVICES = ["simulated", "two simulated", "bare"]
OPTIMIZERS = [*RECIPES, "torch.optim:NAdam", "torch.optim:Rprop"]
# These add only arithmetic to what another asks of a device or of ranks, so one device will do.
ALIKE = {"sgd", "adam", "lars", "signsgd", "lion", "rmsprop", "adagrad", "torch.optim:Rprop"}


@pytest.fixture(scope="module", params=DEVICES)
def pool(request, devices):
    return devices[request.param]


def test_a_run_moves_between_the_device_and_the_cpu(pool, tmp_path):
    loops.assert_follows_one_cpu(partial(loops.train_on, pool), tmp_path)


@on_ranks
def test_evaluation_and_averaging(backend):
    assert backend.evidence == "emulated"
    loops.check_evaluation(backend)
    loops.check_ema(backend)


def train(backend, name, folder=None):
    """The weights after 12 steps, and the count of host reads after each, where there is one."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    guarded = partial(recipe(name).build, max_grad_norm=1.0, skip_nonfinite=True)
    job, reads = Job(backend, model, guarded, regression_loss), []
    counts = backend.inspector.graph_counts if backend.inspector else dict
    batch = loops.wave(4, 3), loops.wave(4, 2, phase=1)
    job.run(
        [batch], 12, sharded=True, after_each=lambda *_: reads.append(counts().get("host reads"))
    )
    if folder:
        ss.save(folder, **job.objects, backend=backend)
        ss.load(folder, **job.objects, backend=backend)
    return job.weights(), reads


@pytest.mark.parametrize(
    ("device", "name"),
    [
        (device, name)
        for device in DEVICES
        for name in OPTIMIZERS
        if device == "simulated" or name not in ALIKE
    ],
)
def test_an_optimizer_takes_the_cpus_steps_without_a_read(devices, device, pools, name, tmp_path):
    pool = devices[device]
    weights, reads = pool.run(train, name, tmp_path)[0]
    expected, _ = (
        train(ss.Backend(), name) if pool.ranks == 1 else pools("cpu", 2).run(train, name)[0]
    )
    torch.testing.assert_close(weights, expected, rtol=1e-5, atol=1e-6)
    assert len(set(reads[1:11])) == 1


@on_ranks
def test_sharded_state_and_a_layer_that_thaws(backend, tmp_path):
    def run(backend, folder, **common):
        torch.manual_seed(0)
        model = backend.prepare(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)))
        model[0].requires_grad_(False)
        optimizer = ss.AdamW(model.named_parameters(), lr=0.1, backend=backend, **common)
        for _ in range(3):
            model(backend.tensor(loops.wave(4, 3))).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if folder:
                ss.save(folder, model=model, optimizer=optimizer)
                ss.load(folder, model=model, optimizer=optimizer)
            model.requires_grad_()
        return [backend.to_host(param) for param in model.parameters()]

    assert_agree(run(backend, tmp_path, shard_state=True), run(ss.Backend(), None))


@on_ranks
def test_recurrent_layers_run_without_the_devices_own_cells(backend):
    for kind in (nn.LSTM, nn.GRU):
        plain, x = kind(3, 2, num_layers=2), loops.wave(4, 2, 3)
        plain.load_state_dict({k: loops.wave(*v.shape) for k, v in plain.state_dict().items()})
        moved = backend.prepare(copy.deepcopy(plain))
        plain(x)[0].square().sum().backward()
        moved(backend.tensor(x))[0].square().sum().backward()
        for ours, theirs in zip(moved.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.cpu(), theirs.grad)
        with torch.inference_mode():
            torch.testing.assert_close(moved(backend.tensor(x))[0].cpu(), plain(x)[0])
    assert backend.mends_used == {"recurrence"}
