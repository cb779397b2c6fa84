"""What loops do around a sharded step is right, or refused."""

import copy
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils._python_dispatch import TorchDispatchMode

import samestep as ss
from samestep.distributed import store_barrier
from tests.ranks.bodies import on_ranks
from tests.sharding.runs import Pair, draw, entries_held
from tests.support import assert_agree

ADAMW = partial(ss.AdamW, lr=0.1)
SGD = partial(ss.SGD, lr=0.1, momentum=0.9)


@pytest.fixture(scope="module")
def pool(pools):
    return pools("cpu", 3)


def _through_data(params):
    for param in params:
        param.grad.data.mul_(0.5)


def _replace(params):
    params[0].grad = params[0].grad.clamp(-0.1, 0.1)


def _zero_rows(params):
    params[-1].grad.data[:2] = 0


def _through_numpy(params):
    params[0].grad.numpy().clip(-0.1, 0.1, out=params[0].grad.numpy())


@torch.no_grad()
def _ascend(params):
    """As SAM does, which only reads."""
    size = torch.stack([param.grad.norm() for param in params]).norm()
    torch._foreach_add_(params, torch._foreach_div([param.grad for param in params], size))


EDITS = {
    "norm": partial(clip_grad_norm_, max_norm=1.0),
    "loose norm": partial(clip_grad_norm_, max_norm=1e9),
    "value": partial(clip_grad_value_, clip_value=0.1),
    "data": _through_data,
    "rows": _zero_rows,
    "numpy": _through_numpy,
    "replaced": _replace,
    "read": _ascend,
    "zeroed": lambda params: params[0].grad.zero_(),
}


@pytest.mark.parametrize("edit", EDITS)
@on_ranks
def test_any_use_gets_the_mean(backend, edit):
    pair = Pair(backend, SGD).step(6)
    pair.step(2, lambda params, _: EDITS[edit](params)).step().check()


@on_ranks
def test_a_read_between_passes_or_after_the_step_gets_the_mean(backend):
    pair = Pair(backend, SGD, accumulation_steps=2)
    for steps in (False, True, True):
        pair.backward()
        for _, optimizer in pair.both() if steps else ():
            optimizer.step()
        assert_agree(*([param.grad + 0 for param in params] for params, _ in pair.both()))
    pair.check()


@on_ranks
def test_a_read_on_one_rank_is_refused_unless_all_have_averaged(backend):
    pair = Pair(backend, SGD)
    pair.backward()
    if backend.rank == 1:
        with (
            mock.patch.object(store_barrier, "PATIENCE", 0.1),
            pytest.raises(ss.CollectiveError, match=r"only this rank's.*average_gradients\(\)"),
        ):
            pair.params[0].grad.norm()
    pair.sharded.average_gradients()
    if backend.rank == 1:
        assert_agree(pair.params[0].grad, pair.expected[0].grad)
    pair.step().check()


@pytest.mark.parametrize("edit", ["norm", "rows"])
@on_ranks
def test_a_clip_after_unscaling_gets_the_mean(backend, edit):
    pair, scaler = Pair(backend, SGD).step(6), torch.amp.GradScaler("cpu")
    terms = ((param * pair.gradient(n, backend.rank)).sum() for n, param in enumerate(pair.params))
    scaler.scale(sum(terms)).backward()
    scaler.unscale_(pair.sharded)
    for index, param in enumerate(pair.expected):
        param.grad = sum(pair.gradient(index, rank) for rank in range(3)) / 3
    for params, _ in pair.both():
        EDITS[edit](params)
    scaler.step(pair.sharded)
    pair.whole.step()
    pair.check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1e-42, 1e-3, 1e20])
@on_ranks
def test_unscaling_by_any_factor_is_no_edit(backend, size, dtype):
    params = [nn.Parameter(torch.zeros(shape, dtype=dtype)) for shape in [(900, 700), (3,), (0,)]]
    optimizer = ss.SGD(params, lr=1.0, backend=backend, shard_state=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=3e9)
    terms = ((param * draw(param.shape, backend.rank)).sum() for param in params)
    (scaler.scale(sum(terms)) * size).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    mean = sum(draw((3,), rank) for rank in range(3)) / 3
    torch.testing.assert_close(params[1].float(), -mean * size, rtol=0, atol=size / 50 + 1e-41)


@pytest.mark.parametrize("edit", EDITS)
@on_ranks
def test_a_clip_after_average_gradients_is_right(backend, edit):
    def clip(params, optimizer):
        optimizer.average_gradients()
        EDITS[edit](params)

    Pair(backend, SGD).step(2, clip).step(2).step(1, clip).check()


@on_ranks
def test_the_traffic_is_that_of_dense_averaging(backend):
    def sent(make, scaling=False, use=lambda params: None, **common):
        params = [nn.Parameter(torch.ones(shape)) for shape in [(3001, 30), (300, 31), (31,)]]
        optimizer = make(params, backend=backend, **common)
        before = backend.bytes_sent
        scaler = torch.amp.GradScaler("cpu", enabled=scaling)
        scaler.scale(sum((param * param).sum() for param in params)).backward()
        use(params)
        scaler.step(optimizer)
        optimizer.zero_grad(set_to_none=False)
        return backend.bytes_sent - before

    for make in (ADAMW, ss.LAMB, ss.port(torch.optim.Adamax)):
        assert sent(make, shard_state=True) == pytest.approx(sent(make), rel=0.01)
    assert sent(ADAMW, shard_state=True, fp16_exchange=True) < 0.76 * sent(ADAMW)
    assert sent(ADAMW, True, shard_state=True) == pytest.approx(sent(ADAMW), rel=0.01)
    clipped = sent(ADAMW, use=EDITS["norm"], shard_state=True)
    assert clipped == pytest.approx(1.5 * sent(ADAMW), rel=0.01)


@on_ranks
def test_each_matrix_is_orthogonalized_on_one_rank(backend):
    class Counting(TorchDispatchMode):
        products = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.products += op is torch.ops.aten.mm.default
            return op(*args, **(kwargs or {}))

    pair = Pair(backend, ss.Muon, shapes=[(8, 5)] * 6)
    pair.backward()
    with Counting() as ours:
        pair.sharded.step()
    with Counting() as alone:
        pair.whole.step()
    pair.check()
    assert ours.products * backend.world_size == alone.products > 0


@pytest.mark.parametrize("make", [ADAMW, ss.LAMB, ss.Muon], ids=["adamw", "lamb", "muon"])
@on_ranks
def test_one_large_embedding_splits_evenly(backend, make):
    pair = Pair(backend, make, shapes=[(1000, 8), (8, 8), (8,)]).step()
    pair.check()
    assert entries_held(pair.sharded) < 1.01 * entries_held(pair.whole) / backend.world_size


@pytest.mark.parametrize("make", [ADAMW, ss.LAMB, ss.Muon], ids=["adamw", "lamb", "muon"])
@on_ranks
def test_gradients_that_only_some_ranks_have(backend, make):
    pair = Pair(backend, make).step(2, skip=lambda index, rank: index == 5 or index == rank)

    def drop(params, optimizer):
        params[0].grad = None

    pair.step(2, drop).step().check()


@on_ranks
def test_windows_and_gradients_set_by_hand(backend):
    pair = Pair(backend, SGD, accumulation_steps=2)
    for passes in (2, 1, 3):
        for _ in range(passes - 1):
            pair.backward()
        pair.step()
    for index, (ours, theirs) in enumerate(zip(pair.params, pair.expected, strict=True)):
        ours.grad = pair.gradient(index, backend.rank)
        theirs.grad = sum(pair.gradient(index, rank) for rank in range(3)) / 3
    for _, optimizer in pair.both():
        optimizer.step()
    pair.step().check()  # on top of those, which nothing has cleared


@pytest.mark.parametrize("unscales", [False, True])
@on_ranks
def test_a_loss_scaler_skips_on_every_rank(backend, unscales):
    pair, scaler = Pair(backend, SGD), torch.amp.GradScaler("cpu", init_scale=8.0)
    for step in range(3):
        grads = [pair.gradient(index, backend.rank) for index in range(len(pair.params))]
        if (step, backend.rank) == (1, 2):
            grads[0][0, 0] = torch.inf
        terms = ((param * grad).sum() for param, grad in zip(pair.params, grads, strict=True))
        scaler.scale(sum(terms)).backward()
        if unscales:
            scaler.unscale_(pair.sharded)
        scaler.step(pair.sharded)
        scaler.update()
        pair.sharded.zero_grad()
        if step != 1:
            for index, param in enumerate(pair.expected):
                param.grad = sum(pair.gradient(index, rank) for rank in range(3)) / 3
            pair.whole.step()
    pair.check()
    assert scaler.get_scale() == 4


@pytest.mark.parametrize("make", [ADAMW, ss.LAMB, ss.Muon], ids=["adamw", "lamb", "muon"])
@on_ranks
def test_weights_groups_and_state_may_change_between_steps(backend, make):
    pair = Pair(backend, lambda params, **common: make(params[:4], **common))
    for params, _ in pair.both():
        params[1].requires_grad_(False)
    pair.step()
    for params, optimizer in pair.both():
        params[0].data = draw((7, 5), 99)
        params[1].requires_grad_()
        params[2].data = params[2].data.contiguous(memory_format=torch.channels_last)
        optimizer.add_param_group({"params": params[4:], "lr": 0.02})
        for param in params[4:]:
            param.grad = None
        name = next(name for name in optimizer.state[params[0]] if name != "step")
        optimizer.state[params[0]][name] = draw((7, 5), 98)
        del optimizer.state[params[2]]
    pair.step(2).check()


@pytest.mark.parametrize("name", ["NAdam", "Rprop"])
@on_ranks
def test_a_ports_count_may_be_set_back(backend, name):
    cls = getattr(torch.optim, name)
    pair = Pair(backend, ss.port(cls), plain=cls).step(2)
    for _, optimizer in pair.both():
        for state in optimizer.state.values():
            state["step"].zero_()
    pair.step(2).check()


@pytest.mark.filterwarnings("ignore:.*unfused")
@pytest.mark.parametrize("make", [SGD, partial(ss.LAMB, fused=True)], ids=["sgd", "lamb"])
@on_ranks
def test_parameters_that_share_memory(backend, make):
    pair = Pair(backend, make, shapes=[(4, 4), (7, 5), (3, 5)])
    for params, _ in pair.both():
        params[2].data = params[1].data[2:5]
    pair.step(2).check()


@on_ranks
def test_frozen_state_takes_no_memory(backend):
    params = [nn.Parameter(torch.ones(size), requires_grad=size < 99) for size in (30, 30_000)]
    optimizer = ADAMW(params, backend=backend, shard_state=True)
    params[0].sum().backward()
    optimizer.step()
    held = [slot for state in optimizer.state.values() for slot in state.values()]
    assert sum(slot.untyped_storage().nbytes() for slot in held) < 200


@on_ranks
def test_under_ddp_a_clip_is_right(backend):
    torch.manual_seed(0)
    model = nn.Linear(5, 7)
    alone, rows = copy.deepcopy(model), draw((6, 5), 1)
    wrapped = nn.parallel.DistributedDataParallel(model)
    runs = [
        (
            wrapped,
            rows.chunk(3)[backend.rank],
            ADAMW(model.parameters(), backend=backend, shard_state=True),
        ),
        (alone, rows, torch.optim.AdamW(alone.parameters(), lr=0.1)),
    ]
    for module, batch, optimizer in runs:
        for _ in range(3):
            module(batch).square().mean().backward()
            clip_grad_norm_(module.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    with pytest.warns(UserWarning, match="shard_state does nothing without `backend=`"):
        ADAMW(model.parameters(), shard_state=True)


@on_ranks
def test_behind_kfac(backend):
    def train(**common):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2))
        optimizer = SGD(model.parameters(), backend=backend, **common)
        kfac = ss.KFAC(model, backend=backend)
        for step in range(3):
            model(draw((4, 5), step, backend.rank)).square().mean().backward()
            kfac.step()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    torch.testing.assert_close(train(shard_state=True), train())


@on_ranks
def test_one_ranks_shard_cannot_pass_for_the_whole(backend):
    pair = Pair(backend, ADAMW).step()
    with pytest.raises(TypeError, match=r"only this rank's shard.*samestep\.save"):
        pickle.dumps(pair.sharded)
    twin = copy.deepcopy(pair.sharded)
    torch.testing.assert_close(twin.state_dict()["state"], pair.sharded.state_dict()["state"])
    if backend.rank == 0:
        with pytest.raises(ss.CollectiveError, match="Call it on every rank"):
            pair.sharded.state_dict()
    pair.step().check()
