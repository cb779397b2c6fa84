"""With shard_state the step is that of one rank."""

from functools import partial
from unittest import mock

import pytest
import torch

import samestep as ss
from samestep.engine.sharding.param_set import ShardedParamSet
from samestep.engine.sharding.tensors import GatherOnUse
from tests.ranks.bodies import on_ranks
from tests.sharding.runs import SHAPES, Adafactor, Pair, Prying, entries_held

OPTIMIZERS = {
    "sgd": partial(ss.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "adamw": partial(ss.AdamW, lr=0.1, amsgrad=True),
    "lars": partial(ss.LARS, lr=1.0, eta=0.1, weight_decay=0.1),
    "lamb": partial(ss.LAMB, lr=0.1),
    "muon": partial(ss.Muon, lr=0.1),
    "adafactor": Adafactor,
    "prying": Prying,
}


@pytest.fixture(scope="module", params=[("cpu", 3), ("cpu", 4), ("horovod", 2)], ids=str)
def pool(request, pools):
    return pools(*request.param)


@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks
def test_a_clipped_run_is_that_of_one_rank(backend, name):
    pair = Pair(backend, OPTIMIZERS[name], max_grad_norm=3.0, skip_nonfinite=True).step(3)
    pair.check()
    padding = 3 * len(SHAPES) + len(SHAPES)
    assert entries_held(pair.sharded) <= entries_held(pair.whole) / backend.world_size + padding
    assert not any(
        type(slot) is GatherOnUse for s in pair.sharded.state.values() for slot in s.values()
    )


@pytest.mark.parametrize("name", ["adamw", "lamb", "muon"])
@on_ranks
def test_bfloat16_weights_and_masks(backend, name):
    pair = Pair(backend, OPTIMIZERS[name], dtype=torch.bfloat16, max_grad_norm=3.0).step()
    for sparsity in (0.3, 0.5):
        for _, optimizer in pair.both():
            optimizer.prune(sparsity)
        pair.step().check()
    assert int((backend.to_host(pair.params[5]) == 0).sum()) == 12


@pytest.mark.parametrize(("name", "dtype"), [("lars", torch.float32), ("lamb", torch.bfloat16)])
@on_ranks
def test_a_kernel_takes_norms_of_whole_tensors(backend, name, dtype):
    pair = Pair(backend, OPTIMIZERS[name], [*SHAPES, (1, 1), (521, 131)], dtype, fused=True)
    with mock.patch.object(ShardedParamSet, "_by_gathering", side_effect=AssertionError):
        pair.step(2).step(skip=lambda index, rank: index == 0).check()


@on_ranks
def test_a_rank_without_a_kernel_keeps_the_others_from_theirs(backend):
    pair = Pair(backend, OPTIMIZERS["lamb"], fused=backend.rank != 1)
    pair.step(2).check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks
def test_large_weights_in_any_layout(backend, dtype):
    """On a CPU they have messages of their own, and are updated where they lie."""
    shapes = [(768, 384), (521, 509), (5,), (513, 516), (7, 3)]
    pair = Pair(backend, OPTIMIZERS["adamw"], shapes, dtype, fused=False).step()
    pair.params[0].data = pair.params[0].data.clone()
    if backend.rank == 1:
        pair.params[3].data = pair.params[3].data.T.contiguous().T
    pair.step(2).check()


@on_ranks
def test_a_weight_larger_than_a_bucket(backend):
    Pair(backend, partial(ss.SGD, lr=0.1), [(2561, 2563)], fused=False).step().check()


@on_ranks
def test_autograd_notices_that_a_step_changed_the_weights(backend):
    pair = Pair(backend, OPTIMIZERS["sgd"], [(768, 384), (521, 509), (12, 4), (1,)], fused=False)
    stale = [param.square().sum() for param in pair.params]
    pair.step()
    for loss in stale:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize(
    "cls", [torch.optim.NAdam, torch.optim.Rprop], ids=lambda cls: cls.__name__
)
@on_ranks
def test_a_port_follows_its_original(backend, cls):
    pair = Pair(backend, ss.port(cls), plain=cls).step(3)
    pair.check()
    assert entries_held(pair.sharded) < entries_held(pair.whole) * 0.6


@pytest.mark.parametrize("name", ["adamw", "adafactor"])
@on_ranks
def test_a_state_dict_is_whole_and_loads_either_way(backend, name):
    pair = Pair(backend, OPTIMIZERS[name]).step(2)
    found, expected = (optimizer.state_dict() for _, optimizer in pair.both())
    torch.testing.assert_close(found["state"], expected["state"], check_device=False)
    resumed = Pair(backend, OPTIMIZERS[name]).step()
    resumed.sharded.load_state_dict(expected)
    resumed.whole.load_state_dict(found)
    resumed.step(2).check()
