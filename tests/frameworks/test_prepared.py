"""A prepared model beside torch's own wrappers, and inside them."""

from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import samestep as ss
from tests.loops import wave
from tests.ranks.test_prepared import MAKERS, SGD, Centering, loss_of, mlp, train_centering
from tests.support import assert_agree


def beside_ddp(backend, maker):
    model, wrapped = backend.prepare(Centering()), DistributedDataParallel(Centering())
    train_centering(backend, model, MAKERS[maker](model.parameters(), backend=backend), range(4))
    train_centering(backend, wrapped, SGD(wrapped.parameters()), range(4))
    assert_agree(model.eval()(wave(3, 4)), wrapped.eval()(wave(3, 4)))
    assert_agree(model.state_dict(), wrapped.module.state_dict())


@pytest.mark.parametrize("maker", ["torch's", "ours", "sharded"])
def test_weights_and_buffers_are_ddps(two_ranks, maker):
    two_ranks.run(beside_ddp, maker)


def train(backend, model, optimizer, steps=(0, 1, 2)):
    for step in steps:
        x = wave(6, 4, phase=step)
        loss_of(model, x if backend is None else x.chunk(2)[backend.rank]).backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_trained(model):
    whole = mlp()
    train(None, whole, SGD(whole.parameters()))
    assert_agree(model(wave(3, 4)), whole(wave(3, 4)))


def shard(model, part=slice(None)):
    for layer in model[::2][part]:
        fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))
    return model


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "bucket views": partial(DistributedDataParallel, gradient_as_bucket_view=True),
    "fsdp2": shard,
    "fsdp2 on a part": partial(shard, part=slice(1)),
    "fsdp": partial(FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params=True),
}


def wrapped_later(backend, wrapper):
    model = WRAPPERS[wrapper](backend.prepare(mlp()))
    before = backend.bytes_sent
    train(backend, model, SGD(model.parameters(), foreach=False))
    assert_trained(model)
    assert backend.bytes_sent - before == (3 * 4 * (10 + 2) if "part" in wrapper else 0)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_keeps_its_exchange(two_ranks, wrapper):
    two_ranks.run(wrapped_later, wrapper)


def zero_without_ddp(backend):
    model = backend.prepare(mlp())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **SGD.keywords)
    train(backend, model, optimizer)
    assert_trained(model)


def test_zero_redundancy_needs_no_ddp(two_ranks):
    two_ranks.run(zero_without_ddp)


def past_an_idle_ddp(backend, prepared):
    model = backend.prepare(mlp()) if prepared else mlp()
    wrapper = DistributedDataParallel(model)
    loss_of(wrapper, wave(3, 4)).backward()
    model.zero_grad()
    optimizer = ss.SGD(model.parameters(), **SGD.keywords, backend=None if prepared else backend)
    for step, module in enumerate([model, wrapper, model]):
        train(backend, module, optimizer, [step])
    assert_trained(model)


@pytest.mark.parametrize("prepared", [False, True])
def test_a_ddp_counts_only_where_it_runs(two_ranks, prepared):
    two_ranks.run(past_an_idle_ddp, prepared)


def compiled(backend, maker):
    def step(x):
        loss_of(model, x).backward()
        model.layer.weight.grad.clamp_(-0.01, 0.01)
        optimizer.step()
        optimizer.zero_grad()

    states, counters = [], torch._dynamo.utils.counters
    for run in (step, torch.compile(step, backend="eager")):
        model, frames = backend.prepare(Centering()), []
        optimizer = MAKERS[maker](model.parameters(), backend=backend)
        for number in range(4):
            run(wave(3, 4, phase=number + 5 * backend.rank))
            frames.append(counters["frames"]["total"])
        states.append(model.state_dict())
    torch._dynamo.reset()
    assert_agree(*states)
    assert frames[1] == frames[-1]


@pytest.mark.parametrize("maker", ["torch's", "sharded"])
def test_a_compiled_step_is_the_same_and_compiles_once(two_ranks, maker):
    two_ranks.run(compiled, maker)
