"""Compression on one rank: seeded properties, and the public helpers."""

import math
import random

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.engine.rules.sparse_grads import SparseGrads
from samestep.optimizers.compression.bits import Bits
from samestep.optimizers.compression.sampling import ElementSampler, draw
from samestep.optimizers.compression.top_k import top_k
from tests.support import (
    assert_agree,
    assert_identical,
    parameters,
    set_gradients,
    state_of,
    take_steps,
)

SELECTIONS = ["block", "random", "topk"]


def random_parameter(rng):
    """Any shape and layout."""
    shape = [rng.randint(1, 5) for _ in range(rng.randint(0, 4))]
    order = rng.sample(range(len(shape)), len(shape))
    return nn.Parameter(torch.zeros(shape).permute(order))


def whole_numbers(like, rng):
    """Gradients whose sums are exact."""
    return torch.tensor([rng.randint(-9, 9) for _ in range(like.numel())]).view(like.shape).float()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", [*SELECTIONS, "dgc"])
def test_sent_plus_remembered_is_what_was_put_in(kind, seed):
    rng = random.Random(seed)
    params = [random_parameter(rng) for _ in range(4)]
    if kind == "dgc":
        optimizer = ss.DGCSGD(params, lr=1, compress_ratio=rng.uniform(0.01, 1))
    else:
        optimizer = ss.SparsifiedSGD(
            params, lr=1, selection=kind, sparse_grad_size=rng.randint(1, 9)
        )
    put_in = [torch.zeros(param.shape) for param in params]
    for _ in range(6):
        for param, total in zip(params, put_in, strict=True):
            param.grad = whole_numbers(param, rng) if rng.random() < 0.8 else None
            total += 0 if param.grad is None else param.grad
        optimizer.step()
    for param, total in zip(params, put_in, strict=True):
        state = optimizer.state[param]
        assert_identical(state.get("memory", state.get("velocity", 0)) - param.detach(), total)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("eager", [True, False], ids=["narrowed", "in a graph"])
def test_top_k_is_exact(eager, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    size = rng.choice([1, 7, 300, 8192, 20_011])
    k = rng.choice([1, size, math.ceil(size / 1000), math.ceil(size / 100), rng.randint(1, size)])
    values = torch.randn(size, generator=generator)
    values = rng.choice([values, values.round(), values * 0, values.abs().sort().values])
    for special in rng.sample([math.nan, -math.inf, math.inf], rng.randint(0, 3)):
        values[rng.randrange(size)] = special
    scores = [math.inf if math.isnan(value) else abs(value) for value in values.tolist()]
    expected = sorted(range(size), key=lambda index: (-scores[index], index))[:k]
    assert sorted(top_k([values], [k], eager)[0].tolist()) == sorted(expected)


class Receiver(ss.SGD):
    """Gets seeded entries from `ranks` others, as such or added up in plain loops."""

    ranks, as_entries = 1, False

    def gradient_exchange(self, step):
        yield []
        rng = random.Random(int(self.state_store.counter))
        counts = [math.ceil(param.numel() / 500) for param in step.params]
        totals = [torch.zeros(param.numel()) for param in step.params]
        values, indices = [[] for _ in range(self.ranks)], [[] for _ in range(self.ranks)]
        for total, count in zip(totals, counts, strict=True):
            popular = rng.sample(range(len(total)), min(len(total), 2 * count))
            for rank in range(self.ranks):
                for index in rng.sample(popular, count):
                    value = rng.choice([2.0**26, -(2.0**26), 1, 3])  # so the order of a sum shows
                    total[index] += value / 2
                    values[rank].append(value), indices[rank].append(index)
        if self.as_entries:
            return SparseGrads(torch.tensor(values).float(), torch.tensor(indices).int(), counts, 2)
        return [total.view(param.shape) for total, param in zip(totals, step.params, strict=True)]


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", ["plain", "masked", "skipped", "absent", "overlapping"])
def test_a_few_entries_take_the_step_of_the_dense_gradient(case, dtype, ranks, monkeypatch):
    shapes = {"matrix": (41, 53), "kernel": (9, 14, 3, 5), "strided": (30, 40), "scale": ()}
    results, filled, dense = [], [], SparseGrads.dense
    monkeypatch.setattr(
        SparseGrads, "dense", lambda grads, like: filled.extend(like) or dense(grads, like)
    )
    for as_entries in (False, True):
        params = parameters(shapes=shapes, dtype=dtype)
        params[1].data = params[1].data.contiguous(memory_format=torch.channels_last)
        params[2].data = params[2].data[:, ::2]
        if case == "overlapping":
            params.append(nn.Parameter(params[0].data))
        # Products with powers of two are exact, so that not even a rounding may differ.
        options = {"lr": 0.5, "momentum": 0.5, "dampening": 0.5, "weight_decay": 0.25}
        optimizer = Receiver(params, skip_nonfinite=case == "skipped", **options)
        optimizer.ranks, optimizer.as_entries = ranks, as_entries
        if case == "masked":
            optimizer.prune(0.5)
        for step in range(4):
            set_gradients(params, step)
            if case == "skipped" and step == 1:
                params[0].grad[0, 0] = math.inf
            if case == "absent" and step < 2:  # its first, undampened step comes later
                params[1].grad = None
            optimizer.step()
        results.append(state_of(optimizer))
    assert_identical(*results)
    assert any(tensor.ndim for tensor in filled) == (case == "overlapping")


@pytest.mark.parametrize("name", ["DGCSGD", "SparsifiedSGD"])
def test_entries_that_were_not_sent_still_follow_masks_and_a_subclasss_rule(name):
    class Halving(getattr(ss, name)):
        @staticmethod
        def rule(weight, grad, state, options):
            return weight / 2 - grad, {}

    for kind in (getattr(ss, name), Halving):
        weight = nn.Parameter(torch.ones(40, 50))
        optimizer, weight.grad = kind([weight], lr=1), torch.zeros(40, 50)
        expected = torch.full((40, 50), 0.5)
        if kind is not Halving:
            optimizer.set_masks({weight: torch.ones(40, 50).tril().bool()})
            weight.data.fill_(1)
            expected = torch.ones(40, 50).tril()
        optimizer.step()
        assert_identical(weight.detach(), expected)


@pytest.mark.parametrize("name", ["DGCSGD", "SparsifiedSGD"])
def test_autograd_notices_a_step_that_changes_only_a_few_entries(name):
    (weight,) = parameters(shapes={"matrix": (40, 50)})
    optimizer, loss = getattr(ss, name)([weight], lr=1), (weight * weight).sum()
    take_steps(optimizer, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("selection", ["block", "scattered"])
@pytest.mark.parametrize(
    ("size", "k", "pruned"), [(10, 4, []), (7, 7, []), (9, 2, [0, 4]), (4, 3, [1, 2])]
)
def test_every_live_entry_is_equally_likely(selection, size, k, pruned):
    mask = torch.tensor([index not in pruned for index in range(size)]) if pruned else None
    sampler, trials, counts = ElementSampler(torch.zeros(size), mask, k), 1200, torch.zeros(size)
    for draws in draw(0, torch.tensor(0), list(torch.arange(trials)), [0] * trials, k + 1):
        source = sampler.block_start(draws[0]) if selection == "block" else draws
        indices, real = getattr(sampler, selection)(source)
        assert len(set(indices.tolist())) == k
        counts[indices[real]] += 1
    live = size - len(pruned)
    chance = 1 / math.ceil(live / k) if selection == "block" else min(1, k / live)
    spread = 4 * math.sqrt(trials * chance * (1 - chance))
    expected = [0 if index in pruned else trials * chance for index in range(size)]
    assert counts.tolist() == pytest.approx(expected, abs=spread)
    assert not counts[pruned].any()


def test_a_draw_depends_on_its_four_inputs_and_nothing_else():
    def one(seed=0, rank=0, step=0, number=0):
        return draw(seed, torch.tensor(rank), [torch.tensor(step)], [number], 1).item()

    generator = torch.get_rng_state()
    changed = [one(**{name: 1}) for name in ("seed", "rank", "step", "number")]
    assert len({one(), one(), *changed}) == 5
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("int32_indices", [False, True])
def test_indices_above_2_to_the_24_survive(int32_indices):
    weight, index = nn.Parameter(torch.zeros(1, 2**24 + 4)), 2**24 + 1
    options = {"fp16_values": True, "int32_indices": int32_indices, "fused": False}
    optimizer = ss.DGCSGD([weight], lr=1, compress_ratio=1e-9, **options)
    weight.grad = torch.zeros_like(weight)
    weight.grad[0, index] = 3
    optimizer.step()
    assert weight.nonzero().tolist() == [[0, index]]


@pytest.mark.parametrize("backend", ["cpu", "strict"])
def test_bits_are_packed_by_rows_and_least_significant_first(backend):
    bits = Bits(ss.get_backend(backend))
    flags = torch.tensor([[1, 1, 0, 0, 0], [0, 0, 1, 0, 1]]).bool()
    packed = bits.pack(flags.T.contiguous().T)
    assert (packed.dtype, packed.tolist()) == (torch.uint8, [0b10000011, 0b10])
    assert bits.count_ones(torch.stack([packed, packed]))[6:11].tolist() == [0, 2, 0, 2, 0]


@pytest.mark.parametrize("nesterov", [False, True])
def test_dgc_at_ratio_1_is_sgd(nesterov):
    ours, theirs = parameters(), parameters(dtype=torch.float64)
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, "nesterov": nesterov}
    take_steps(ss.DGCSGD(ours, compress_ratio=1, **options), range(5))
    take_steps(torch.optim.SGD(theirs, **options), range(5))
    assert_agree(ours, theirs)


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"compress_ratio": 64, "warmup_epochs": 2, "warmup_coeff": 0.5}, [128, 64, 4, 4]),
        ({"compress_ratio": 0.01, "warmup_epochs": 1}, [26, 3, 3, 3]),
        (
            {"compress_ratio": 0.25, "warmup_epochs": 2, "warmup_coeff": [1, 0.125]},
            [256, 32, 64, 64],
        ),
    ],
)
def test_warm_up_sets_how_much_is_sent(options, counts):
    weight = nn.Parameter(torch.zeros(16, 16))
    optimizer = ss.DGCSGD([weight], lr=1, **options)
    for epoch, count in enumerate(counts):
        optimizer.set_epoch(epoch)
        weight.data.zero_()
        take_steps(optimizer, [epoch])
        assert weight.count_nonzero() == count


def test_fp16_values_round_and_saturate():
    params = [nn.Parameter(torch.zeros(shape)) for shape in [(1, 2), (2,)]]
    optimizer = ss.DGCSGD(params, lr=1, compress_ratio=0.9, fp16_values=True)
    for param in params:
        param.grad = torch.tensor([-2049.0, -1e9]).view(param.shape)
    optimizer.step()
    assert [param.flatten().tolist() for param in params] == [[2048, 65504]] * 2


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("masking", [False, True])
def test_a_users_own_exchange_through_the_memory_matches_the_formulas(nesterov, masking):
    def clip(grad):
        return grad.clamp(-1, 1)

    weight = nn.Parameter(torch.zeros(2, 3))
    options = {"nesterov": nesterov, "gradient_clipping": clip, "momentum_masking": masking}
    memory, optimizer = (
        ss.DGCSGDMemory(0.5, **options),
        ss.DGCSGD([weight], 1, 0.5, compress_ratio=6, **options),
    )
    memory.initialize([("w", weight)])
    u, v = torch.zeros(6, dtype=torch.float64), torch.zeros(6, dtype=torch.float64)
    for step in range(4):
        take_steps(optimizer, [step])
        g = clip(weight.grad).flatten()
        u = 0.5 * (u + g) if nesterov else 0.5 * u + g
        v = v + (u + g if nesterov else u)
        assert_agree(memory.compensate(weight.grad, "w").flatten(), v)
        sent = v.abs().argmax()
        memory.update("w", (sent[None],))
        v[sent], u[sent] = 0, 0 if masking else u[sent]
        assert_agree(optimizer.state[weight]["velocity"].flatten(), v)
    assert_agree(memory.state_dict()["momentums"]["w"].flatten(), u)


def test_loading_a_memory_copies_and_keeps_absent_entries():
    memory, saved = ss.DGCSGDMemory(), {"momentums": {"a": torch.ones(2)}, "velocities": {}}
    with pytest.raises(RuntimeError, match="initialize"):
        memory.load_state_dict(saved)
    memory.initialize([("a", torch.zeros(2)), ("b", torch.zeros(2))])
    assert memory.compensate(torch.full((2,), 5.0), "b", accumulate=False).tolist() == [5, 5]
    memory.load_state_dict(saved)
    saved["momentums"]["a"].zero_()
    assert {name: u.tolist() for name, u in memory.momentums.items()} == {"a": [1, 1], "b": [5, 5]}
    assert not memory.velocities["b"].any()
    grad = torch.ones(2)
    assert ss.Memory().compensate(grad, "a") is grad


@pytest.mark.parametrize("selection", SELECTIONS)
def test_sparsify_gradients_takes_the_optimizers_own_step(selection):
    options = {"lr": 0.5, "weight_decay": 0.1, "selection": selection, "sparse_grad_size": 3}
    stepped, by_hand = (ss.SparsifiedSGD(parameters(), **options) for _ in range(2))
    for step in range(4):
        take_steps(stepped, [step])
        for source, param in zip(stepped.state, by_hand.state, strict=True):
            param.grad = source.grad
            indices, values = by_hand.sparsify_gradients(param, 0.5)
            param.data.view(-1)[indices] -= values
    assert_agree(state_of(by_hand), state_of(stepped))


def test_estimated_weights_are_the_weighted_mean_of_iterates():
    weight, iterates = nn.Parameter(torch.ones(12)), []
    optimizer = ss.SparsifiedSGD([weight], lr=0.1, sparse_grad_size=4)
    for t in range(6):
        take_steps(optimizer, [t])
        optimizer.update_estimated_weights(t, 4)
        iterates.append(weight.detach().double())
    shares = [(t + 3) ** 2 for t in range(6)]
    mean = sum(share * iterate for share, iterate in zip(shares, iterates, strict=True)) / sum(
        shares
    )
    assert_agree(optimizer.get_estimated_weights(), [mean])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DGCSGD", {"compress_ratio": 0}),
        ("DGCSGD", {"compress_ratio": math.nan}),
        ("DGCSGD", {"warmup_coeff": 1.5}),
        ("DGCSGD", {"warmup_coeff": [0.5], "warmup_epochs": 2}),
        ("DGCSGD", {"gradient_clipping": 1.0}),
        ("DGCSGD", {"fp16_exchange": True}),
        ("SparsifiedSGD", {"sparse_grad_size": 2.5}),
        ("SparsifiedSGD", {"selection": "best"}),
    ],
    ids=str,
)
def test_invalid_arguments_are_named(name, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        getattr(ss, name)(parameters(), lr=0.1, **options)
