"""Real XLA, on one replica and on two, against the CPU."""

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.compat_tests.workloads.training import train
from tests.curves import assert_example_follows_the_cpu, assert_follows_the_cpu
from tests.support import assert_agree, use_awkward_tmpdir


def test_one_replica_follows_the_cpu():
    assert_follows_the_cpu(lambda settings: train(ss.get_backend("xla"), settings))


def test_the_example_runs_unchanged():
    assert_example_follows_the_cpu("xla")


def test_two_replicas_follow_the_cpu(pool):
    assert_follows_the_cpu(lambda settings: pool.run(train, settings)[0])


def ordinary_loop(backend):
    torch.manual_seed(0)
    model = backend.prepare(nn.Linear(3, 2))
    optimizer = ss.SGD(model.parameters(), lr=0.1, momentum=0.9, backend=backend)
    for x in backend.batches([torch.randn(4, 3)], steps=3):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # sees averaged gradients
        optimizer.step()
    return model.weight.detach().cpu()


def test_replicas_have_their_own_generators_and_average_in_backward(pool):
    (expected,) = ss.launch(ordinary_loop)
    assert_agree(pool.run(ordinary_loop), [expected, expected])


def test_any_tmpdir_will_do(tmp_path, monkeypatch):
    use_awkward_tmpdir(tmp_path, monkeypatch)
    assert_agree(ss.launch(ordinary_loop, "xla", 2), ss.launch(ordinary_loop) * 2)


def different_collectives(backend):
    backend.all_reduce(backend.ones((backend.rank + 1,)))


def test_replicas_that_disagree_get_an_error_and_no_abort(pool):
    with pytest.raises(ss.CollectiveError, match="every replica must run the same graph"):
        pool.run(different_collectives)
