"""The order of a step on two ranks of cpu and of Horovod. Each `on_ranks` body runs on both."""

import copy
import functools
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import samestep as ss
from tests.ranks.bodies import on_ranks
from tests.support import assert_agree, assert_identical, state_of

OPTIMIZERS = {
    "sgd": functools.partial(ss.SGD, momentum=0.9),
    "dgc": functools.partial(ss.DGCSGD, momentum=0.9, compress_ratio=0.3),
    "topk": functools.partial(ss.SparsifiedSGD, sparse_grad_size=2, selection="topk"),
    "random": functools.partial(ss.SparsifiedSGD, sparse_grad_size=2, selection="random"),
    "vote": functools.partial(ss.SignSGD, momentum=0.9, majority_vote=True),
}


def new_model(backend):
    torch.manual_seed(0)
    return backend.prepare(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)))


def batches(count):
    """Global batches: the first index of each is the rank."""
    return torch.randn(count, 2, 5, 3, generator=torch.Generator().manual_seed(1))


def assert_replicas_equal(backend, model):
    for param in model.parameters():
        assert_identical(*backend.all_gather(param))


@pytest.mark.parametrize("clipping", [None, "max_grad_norm", "by the user"])
@pytest.mark.parametrize("scaling", [False, True])
@pytest.mark.parametrize("window", [1, 4])
@on_ranks
def test_windows_scaling_and_clipping_match_one_full_batch(backend, clipping, scaling, window):
    model = new_model(backend)
    reference = copy.deepcopy(model).double()
    limit = {"max_grad_norm": 0.05} if clipping == "max_grad_norm" else {}
    ours = ss.SGD(model.parameters(), 0.1, 0.9, backend=backend, accumulation_steps=window, **limit)
    theirs = torch.optim.SGD(reference.parameters(), 0.1, 0.9)
    scaler, sent = torch.amp.GradScaler("cpu", enabled=scaling), set()
    # Two epochs of ten batches: with a window of 4, each ends on a short one.
    for part in batches(10).split(window) * 2:
        before = backend.bytes_sent
        for batch in part:
            scaler.scale(model(batch[backend.rank]).square().mean()).backward()
            reference(batch.double()).square().mean().backward()
        if clipping == "by the user":
            if len(part) < window:
                ours.average_gradients()
            scaler.unscale_(ours)
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        if clipping:
            assert nn.utils.clip_grad_norm_(reference.parameters(), 0.05) > 0.05
        scaler.step(ours)
        scaler.update()
        theirs.step()
        ours.zero_grad()
        theirs.zero_grad()
        sent.add(backend.bytes_sent - before)
    assert_agree(list(model.parameters()), list(reference.parameters()))
    assert_replicas_equal(backend, model)
    assert sent == {4 * (26 + 4)}, "each update exchanges 26 entries and 4 flags, once"


@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks
def test_each_rank_uses_its_own_head(backend, name):
    heads = backend.prepare(nn.ParameterList(torch.zeros(1, 2) for _ in "ABC"))
    optimizer = OPTIMIZERS[name](heads.parameters(), lr=1, backend=backend)
    (heads[backend.rank] * torch.tensor([-4.0, 0])).sum().backward()
    optimizer.step()
    # In a vote the idle rank sides with plus if step + rank is even, which ties for head B.
    expected = [1, 0, 0] if name == "vote" else [2, 2, 0]
    assert [head[0, 0].item() for head in heads] == expected
    assert [optimizer.state[head]["step"].item() for head in heads] == [1, 1, 0]
    assert heads[2].grad is None
    assert_replicas_equal(backend, heads)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("scaling", [False, True])
@on_ranks
def test_an_overflow_on_one_rank_is_skipped_by_all(backend, name, scaling):
    def train(steps):
        model, scaler = new_model(backend), torch.amp.GradScaler("cpu", 1024, enabled=scaling)
        lr, guard = ss.schedules.warmup(0.1, 10), {"skip_nonfinite": not scaling}
        optimizer = OPTIMIZERS[name](model.parameters(), lr=lr, backend=backend, **guard)
        for step in steps:
            before = state_of(optimizer)
            poison = math.inf if (step, backend.rank) == (2, 1) else 1
            scaler.scale(model(batches(4)[step, backend.rank]).sum() * poison).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            assert optimizer.step_skipped == (step == 2)
            if step == 2:
                assert_identical(state_of(optimizer), before)
                assert scaler.get_scale() == (512 if scaling else 1)
        assert_replicas_equal(backend, model)
        return state_of(optimizer), optimizer.param_groups[0]["lr"]

    assert_identical(train([0, 1, 2, 3]), train([0, 1, 3]))


def skipping_by_itself(optimizer, grads, scale):
    if not (overflow := not all(grad.isfinite().all() for grad in grads)):
        torch._foreach_div_(grads, scale)
        optimizer.step()
    return overflow


def by_torchs_kernel(optimizer, grads, scale):
    overflow = torch.zeros(())
    torch._amp_foreach_non_finite_check_and_unscale_(grads, overflow, torch.tensor(1 / scale))
    if not overflow:
        optimizer.step()
    return overflow


def leaving_it_to_the_step(optimizer, grads, scale):
    optimizer.found_inf = torch.tensor(float(not all(grad.isfinite().all() for grad in grads)))
    optimizer.grad_scale = torch.tensor(scale)
    optimizer.step()
    return optimizer.found_inf


@pytest.mark.parametrize(
    ("scaler", "name", "common"),
    [
        (skipping_by_itself, "sgd", {"accumulation_steps": 2}),
        (skipping_by_itself, "sgd", {"shard_state": True}),
        (by_torchs_kernel, "sgd", {"shard_state": True}),
        (leaving_it_to_the_step, "sgd", {"shard_state": True}),
        (leaving_it_to_the_step, "dgc", {}),
    ],
)
@on_ranks
def test_a_loss_scaler_that_is_no_gradscaler(backend, scaler, name, common):
    models, scale = [new_model(backend) for _ in range(2)], 1024.0
    scaled, plain = (
        OPTIMIZERS[name](model.parameters(), lr=0.1, backend=backend, **common) for model in models
    )
    for step, batch in enumerate(batches(3)[:, backend.rank]):
        poison = math.inf if (step, backend.rank) == (1, 1) else 1
        (models[0](batch).sum() * scale + models[0][2].bias[0] * (poison - 1)).backward()
        scale /= 2 if scaler(scaled, [param.grad for param in models[0].parameters()], scale) else 1
        if step != 1:
            models[1](batch).sum().backward()
            plain.step()
        for optimizer in (scaled, plain):
            optimizer.zero_grad()
    assert scale == 512
    assert_agree(*(model.state_dict() for model in models))


@pytest.mark.parametrize("name", ["sgd", "dgc"])
@on_ranks
def test_a_sparse_gradient_on_one_rank_is_refused_on_all(backend, name):
    model = backend.prepare(
        nn.Sequential(nn.Embedding(4, 3, sparse=backend.rank == 1), nn.Linear(3, 1))
    )
    optimizer = OPTIMIZERS[name](model.parameters(), lr=0.1, backend=backend)
    before = state_of(optimizer)
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert_identical(state_of(optimizer), before)


@pytest.mark.parametrize("fp16", [False, True])
@on_ranks
def test_gradients_set_by_hand_are_averaged(backend, fp16):
    weight = nn.Parameter(torch.zeros(1000))
    optimizer = ss.SGD([weight], lr=1, backend=backend, fp16_exchange=fp16)
    weight.grad = torch.full((1000,), -60_000.0 + 64 * backend.rank)  # their fp16 sum overflows
    before = backend.bytes_sent
    optimizer.step()
    assert weight.unique().tolist() == [59_968]
    assert backend.bytes_sent - before == 1001 * (2 if fp16 else 4)


@on_ranks
def test_buckets_leave_while_backward_runs(backend):
    first, last = (nn.Parameter(torch.zeros(7_000_000)) for _ in range(2))
    ss.SGD([first, last], lr=1, backend=backend)
    early, before, seen = first * 1, backend.bytes_sent, []
    early.register_hook(lambda grad: seen.append(backend.bytes_sent - before))
    ((early + last) * backend.rank).sum().backward()
    assert seen == [4 * 7_000_001]
    assert first.grad.aminmax() == last.grad.aminmax() == (0.5, 0.5)


@on_ranks
def test_a_layer_used_twice_under_reentrant_checkpointing(backend):
    def gradient(layer, x):
        hidden = layer[0](x)
        for _ in range(2):
            hidden = checkpoint(layer[1], hidden, use_reentrant=True)
        layer[2](hidden).square().mean().backward()
        return [param.grad for param in layer.parameters()]

    model = backend.prepare(nn.Sequential(*(nn.Linear(3, 3) for _ in range(3))))
    expected = gradient(copy.deepcopy(model).double(), batches(1)[0].double())
    ss.SGD(model.parameters(), lr=1, backend=backend)
    assert_agree(gradient(model, batches(1)[0, backend.rank]), expected)


@pytest.mark.parametrize("name", ["dgc", "topk", "vote"])
@on_ranks
def test_many_tensors_take_few_collectives(backend, name):
    params = [nn.Parameter(torch.zeros(shape)) for shape in [(4, 4), (4,)] * 100]
    optimizer = OPTIMIZERS[name](params, lr=1, backend=backend)
    sum(param.sum() for param in params).backward()
    optimizer.step()  # which compares the replicas too
    first = backend._calls
    optimizer.step()
    assert backend._calls - first <= 4


@on_ranks
def test_ranks_that_differ_are_told_at_start_up(backend):
    with pytest.raises(
        ss.SetupError, match=r"weight is float32\[1, 2\] on rank 0 .*\[2, 2\] on rank 1"
    ):
        backend.prepare(nn.Linear(2, 1 + backend.rank))
    with pytest.raises(ss.SetupError, match=r"compress_ratio of group 0 is 2 on rank 0 but 3"):
        ss.DGCSGD(
            new_model(backend).parameters(), 1, compress_ratio=2 + backend.rank, backend=backend
        )
