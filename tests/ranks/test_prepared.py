"""A prepared model's replicas stay equal, whoever steps it."""

import copy
import gc
import io
import weakref
from functools import partial

import pytest
import torch
from torch import nn

import samestep as ss
from tests.loops import wave
from tests.ranks.bodies import on_ranks
from tests.support import assert_agree, assert_identical

SGD = partial(torch.optim.SGD, lr=0.2, momentum=0.9)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


def on_host(backend, model):
    return {name: backend.to_host(value) for name, value in model.state_dict().items()}


def assert_follows_one_process(backend, loop, make=mlp):
    """`loop(model, batches)` on a prepared model, and in float64 on every rank's rows."""
    model, whole = backend.prepare(make()), make().double()
    batches = [wave(6, 4, phase=phase) for phase in range(3)]
    loop(model, [backend.tensor(x.chunk(backend.world_size)[backend.rank]) for x in batches])
    loop(whole, [x.double() for x in batches])
    assert_agree(on_host(backend, model), whole.state_dict())


def loss_of(model, x):
    return model(x).sin().mean()


def plain(model, batches, make=SGD):
    optimizer = make(model.parameters())
    for x in batches:
        loss_of(model, x).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()


def accumulating(model, batches):
    optimizer = ss.SGD(model.parameters(), lr=0.2, accumulation_steps=2)
    for window in (batches[:2], batches[2:]):
        for x in window:
            loss_of(model, x).backward()
        optimizer.step()
        optimizer.zero_grad()


def by_hand(model, batches):
    for x in batches:
        model.zero_grad()
        loss_of(model, x).backward()
        for param in model.parameters():
            param.data -= 0.2 * param.grad


def from_autograd_grad(model, batches):
    optimizers = [SGD(layer.parameters()) for layer in model[::2]]
    for x in batches:
        for layer, optimizer in zip(model[::2], optimizers, strict=True):
            grads = torch.autograd.grad(loss_of(model, x), list(layer.parameters()))
            layer.weight.grad, layer.bias.grad = grads
            optimizer.step()


def adversaries(model, batches):
    first, second = SGD(model[0].parameters()), SGD(model[2].parameters())
    for x in batches:
        hidden = model[:2](x)
        second.zero_grad()
        loss_of(model[2], hidden.detach()).backward()
        second.step()
        first.zero_grad()
        (-loss_of(model[2], hidden)).backward()
        first.step()


def in_backward(model, batches):
    optimizers = {param: SGD([param]) for param in model.parameters()}

    def step(param):
        optimizers[param].step()
        optimizers[param].zero_grad()

    for param in optimizers:
        param.register_post_accumulate_grad_hook(step)
    for x in batches:
        loss_of(model, x).backward()


def line_search(model, batches):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := (model(batches[0]) - batches[0][:, :2]).square().mean()).backward()
        return loss

    optimizer.step(closure)


def with_a_new_head(model, batches):
    model.requires_grad_(False)
    model[2] = mlp()[2].to(batches[0])
    optimizer = SGD(model[2].parameters())
    for x in batches:
        loss_of(model, x).backward()
        optimizer.step()
        model.zero_grad()
        model[0].requires_grad_()


LOOPS = {
    "torch's": plain,
    "ours": partial(plain, make=partial(ss.SGD, lr=0.2)),
    "compressed": partial(plain, make=partial(ss.SignSGD, lr=0.01, majority_vote=True)),
    **{
        loop.__name__: loop
        for loop in (
            *(accumulating, by_hand, from_autograd_grad, adversaries),
            *(in_backward, line_search, with_a_new_head),
        )
    },
}


@pytest.mark.parametrize("loop", LOOPS)
@on_ranks
def test_any_loop_follows_one_process(backend, loop):
    assert_follows_one_process(backend, LOOPS[loop])


@on_ranks
def test_two_optimizers_share_one_exchange_and_ranks_may_use_different_parameters(backend):
    heads = backend.prepare(nn.ParameterList(torch.zeros(2) for _ in "ABC"))
    optimizers, before = [torch.optim.SGD([head], lr=1) for head in heads], backend.bytes_sent
    (heads[backend.rank].sum() * -4).backward()
    for optimizer in optimizers:
        optimizer.step()
    assert [head[0].item() for head in heads] == [2, 2, 0] and heads[2].grad is None
    assert backend.bytes_sent - before == 4 * (6 + 3)


@on_ranks
def test_parameters_that_ours_does_not_take(backend):
    def loop(model, batches):
        common = {"backend": backend} if batches[0].dtype == torch.float32 else {}
        optimizers = ss.SGD(model[0].parameters(), lr=0.2, **common), SGD(model[2].parameters())
        for x in batches:
            loss_of(model, x).backward()
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()

    assert_follows_one_process(backend, loop)


@on_ranks
def test_sparse_gradients(backend):
    def train(table, batches):
        optimizer = torch.optim.SparseAdam(table.parameters(), lr=0.1)
        for rows in batches:
            table(rows).sin().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return table.weight

    table = nn.Embedding.from_pretrained(wave(6, 2), freeze=False, sparse=True)
    rows = torch.tensor([[[0, 1], [1, 2]], [[4, 4], [0, 3]]])
    expected = train(copy.deepcopy(table).double(), rows)
    assert_agree(train(backend.prepare(table), rows[:, backend.rank]), expected)


@on_ranks
def test_an_own_exchange_and_a_torch_optimizer_take_turns(backend):
    def sent_by(optimizer):
        before = backend.bytes_sent
        loss_of(model, wave(3, 4, phase=backend.rank)).backward()
        in_backward = backend.bytes_sent - before
        optimizer.step()
        optimizer.zero_grad()
        assert_identical(*backend.all_gather(model[0].weight))
        return in_backward

    model = backend.prepare(mlp())
    ours, theirs = ss.DGCSGD(model.parameters(), lr=0.1, backend=backend), SGD(model.parameters())
    sent = [sent_by(optimizer) for optimizer in (ours, theirs, theirs, ours, ours)]
    assert sent[0] == sent[-1] == 0 < sent[2]


@on_ranks
def test_kfac_without_a_backend_takes_the_models(backend):
    def train(**common):
        model = backend.prepare(mlp())
        steppers = ss.KFAC(model, **common), SGD(model.parameters())
        for step in range(2):
            loss_of(model, wave(3, 4, phase=step + 2 * backend.rank)).backward()
            for stepper in steppers:
                stepper.step()
            model.zero_grad()
        return model.state_dict()

    assert_identical(train(), train(backend=backend))


@on_ranks
def test_replicas_that_are_meant_to_differ(backend):
    model, alone = backend.prepare(Centering()), Centering()
    backend.prepare(model, average_gradients=False)
    batches, before = [wave(3, 4, phase=backend.rank)] * (2 + backend.rank), backend.bytes_sent
    plain(model, batches)
    plain(alone, batches)
    assert_identical(model.state_dict(), alone.state_dict())
    assert backend.bytes_sent == before


@on_ranks
def test_replicas_that_diverge_in_another_way_are_found(backend):
    model = backend.prepare(mlp())
    torch.manual_seed(backend.rank)
    model[2] = nn.Linear(4, 2)
    with pytest.raises(ss.DivergenceError, match=r"prepare\(model\).*average_gradients=False"):
        plain(model, [wave(3, 4)])


@on_ranks
def test_the_model_is_still_a_plain_one_and_can_be_freed(backend):
    model = backend.prepare(Centering())
    plain(model, [wave(3, 4)])
    torch.save(model, file := io.BytesIO())
    assert b"samestep" not in file.getvalue()
    if backend.rank == 0:
        plain(copy.deepcopy(model), [wave(3, 4)])
    weight = weakref.ref(model.layer.weight)
    del model
    gc.collect()
    assert weight() is None


@on_ranks
def test_submodules_outlive_the_container_that_was_prepared(backend):
    (weight,) = backend.prepare(nn.ParameterList([torch.zeros(2)]))
    (weight.sum() * backend.rank).backward()
    assert weight.grad.tolist() == [0.5, 0.5]


class Centering(nn.Module):
    """It trains on a running buffer, which it replaces, and has a batch norm's too."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.norm = nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4)
        self.register_buffer("center", torch.zeros(4))

    def forward(self, x):
        result = self.norm(self.layer(x)) * (x - self.center)
        if self.training:
            self.center = (self.center + x.mean(0)) / 2
        return result


MAKERS = {
    "torch's": lambda params, backend: SGD(params),
    "ours": partial(ss.SGD, lr=0.2, momentum=0.9),
    "sharded": partial(ss.SGD, lr=0.2, momentum=0.9, shard_state=True),
    "compressed": partial(ss.DGCSGD, lr=0.2, momentum=0.9),
}


def train_centering(backend, model, optimizer, steps):
    @backend.step
    def step(x):
        loss_of(model, x).backward()
        optimizer.step()
        optimizer.zero_grad()

    for number in steps:
        step(backend.tensor(wave(3, 4, phase=number + 5 * backend.rank) + backend.rank))


@pytest.mark.parametrize("maker", MAKERS)
@on_ranks
def test_buffers_follow_rank_0s_through_a_resume(backend, maker, tmp_path):
    def start():
        model = backend.prepare(Centering())
        return {"model": model, "optimizer": MAKERS[maker](model.parameters(), backend=backend)}

    run, resumed, first = start(), start(), Centering()
    train_centering(backend, **run, steps=range(2))
    ss.save(tmp_path / "run", **run, backend=backend)
    ss.load(tmp_path / "run", **resumed, backend=backend)
    for objects in (run, resumed):
        train_centering(backend, **objects, steps=range(2, 4))
    assert_identical(on_host(backend, resumed["model"]), on_host(backend, run["model"]))
    for number in range(4):
        first(wave(3, 4, phase=number))
    assert_agree(backend.to_host(run["model"].center), first.center)


@on_ranks
def test_an_example_has_one_result_on_whichever_rank(backend):
    model = backend.prepare(Centering())
    train_centering(backend, model, SGD(model.parameters()), range(2))
    with torch.no_grad():  # as in recalibrating, which no exchange follows
        model(backend.tensor(wave(3, 4) * (1 + backend.rank)))
    assert_identical(*backend.evaluate(model, [wave(1, 4).repeat(2, 1)]))


@on_ranks
def test_a_rank_may_evaluate_alone_and_regrow_a_cache(backend):
    model = Centering()
    model.register_buffer("cache", torch.arange(2), persistent=False)
    model = backend.prepare(model)
    optimizer = SGD(model.parameters())
    for step in range(3):
        train_centering(backend, model, optimizer, [step])
        if backend.rank == step:
            with torch.inference_mode():
                model.eval()(wave(3, 4))
                model.train().cache = torch.arange(5 + step)
    assert model.cache.tolist() == list(range(5 + backend.rank))
    assert_identical(*backend.all_gather(model.center))


@on_ranks
def test_a_graph_with_batch_norm_may_be_used_twice(backend):
    model = backend.prepare(Centering())
    loss = loss_of(model, backend.tensor(wave(3, 4, phase=backend.rank)))
    loss.backward(retain_graph=True)
    once = model.layer.weight.grad.clone()
    loss.backward()
    assert_agree(backend.to_host(model.layer.weight.grad), 2 * backend.to_host(once))


def under_horovods_optimizer(backend):
    import horovod.torch as hvd

    def loop(model, batches):
        optimizer = SGD(model.parameters())
        if batches[0].dtype == torch.float32:
            optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        before = backend.bytes_sent
        for x in batches:
            loss_of(model, x).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert backend.bytes_sent == before

    assert_follows_one_process(backend, loop)


def test_horovods_own_optimizer_is_left_to_it(pools):
    pools("horovod", 2).run(under_horovods_optimizer)
