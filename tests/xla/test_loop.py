"""The loop's services on one XLA device, and on two replicas."""

import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torch_xla.debug.metrics as metrics
from torch import nn

import samestep as ss
from tests import loops
from tests.ranks.bodies import on_ranks
from tests.ranks.test_loop import *  # noqa: F403


@pytest.fixture(autouse=True)  # XLA must start before any backward()
def xla():
    return ss.get_backend("xla")


def test_one_device_follows_the_cpu(xla, tmp_path):
    metrics.clear_counters()  # they are the process's, and other tests read values
    loops.assert_follows_one_cpu(partial(loops.train, xla), tmp_path)
    assert not [name for name in metrics.counter_names() if name.startswith("aten::")]


@pytest.mark.parametrize("check", [loops.check_evaluation, loops.check_ema, loops.check_autocast])
def test_on_one_device(xla, check):
    check(xla)


def test_a_step_leaves_no_tensor_to_the_garbage_collector(xla):
    """It would be an output of some replicas' graphs, or of some steps' alone."""
    xla.seed(0, portable=True)
    step, x = xla.step(lambda x: F.dropout(x).sum()), xla.tensor(torch.ones(4, 2))
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        step(x)
        gc.collect()
        assert not [value for value in gc.garbage if isinstance(value, torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        xla.seed(0)


@on_ranks
def test_the_host_s_work_in_a_step_may_differ_by_rank(backend):
    @backend.step
    def step(x):
        for _ in range(backend.rank):
            torch.ones(x.shape).sum()
        return backend.all_reduce(x * 2, "mean")

    assert backend.to_host(step(backend.tensor([1.0, 2.0]))).tolist() == [2, 4]


def test_a_model_runs_in_inference_mode(xla):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)), loops.wave(2, 3, 4)
    expected, model = model(x), xla.prepare(model)
    with torch.inference_mode():
        in_a_step = xla.step(lambda x: (x * 1).add_(model[0].weight.T[0] * 0) @ model[0].weight.T)
        torch.testing.assert_close(model(xla.tensor(x)).cpu(), expected)
        shifted = in_a_step(xla.tensor(x)) + model[0].bias
        torch.testing.assert_close(shifted.relu().cpu(), expected)


def test_the_device_s_generator_is_seeded_and_saved(xla, tmp_path):
    draw, x = xla.step(F.dropout), xla.tensor(torch.ones(64))
    xla.seed(1)
    first = draw(x).tolist()
    ss.save(tmp_path / "run", backend=xla)
    second = draw(x).tolist()
    xla.seed(1)
    assert draw(x).tolist() == first != second
    xla.seed(2)
    ss.load(tmp_path / "run", backend=xla)
    assert draw(x).tolist() == second


@on_ranks
def test_nothing_compiles_after_its_second_step(backend):
    backend.seed(0, portable=True)
    layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout()
    model = backend.prepare(nn.Sequential(*layers), sync_batch_norm=True)
    optimizer = ss.SGD(model.parameters(), lr=0.1, backend=backend)
    ema, counts = ss.EMA(model), []

    @backend.step
    def step(batch):
        with backend.autocast():
            outputs = model(batch["x"])
        backend.global_mean(outputs.sum(), (batch["id"] % 3).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        ema.update()

    for batch in backend.batches(loops.numbered(16, 8), 6):
        step(batch)
        with ema.applied():
            backend.evaluate(lambda batch: model(batch["x"]), loops.numbered(11, 8))
        backend.barrier()
        counts.append(backend.inspector.graph_counts()["compilations"])
    backend.seed(0)
    assert counts[1] == counts[-2]
