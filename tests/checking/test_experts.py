"""Mixtures of experts with fixed shapes: torch's numbers, or a refusal."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import samestep as ss
from samestep.backends.registry import create_backend
from samestep.quirks.findings import XLA
from samestep.quirks.mends import Mender
from samestep.quirks.mends.experts.grouped import grouped_mm
from tests import experts
from tests.experts import DYNAMIC, EXPERTS, SPOILED, STATIC, TOKENS, WIDTH, Mixture, batches


@pytest.mark.parametrize("name", STATIC)
def test_it_passes_strict_with_the_weights_of_plain_torch(name):
    backend = create_backend("strict")
    experts.check(backend, name)
    assert "experts" in backend.mends_used
    assert backend.inspector.graph_counts() == {"compilations": 1, "transfers to the host": 0}


@pytest.mark.parametrize("name", ["busy experts", "checkpointed"])
def test_so_it_does_in_an_ordinary_loop(name):
    experts.check(create_backend("strict"), name, marked=False)


@pytest.mark.parametrize("name", DYNAMIC)
def test_a_use_that_padding_would_change_is_reported_and_gets_the_true_rows(name):
    backend = create_backend("strict")
    with backend.inspector.findings() as findings:
        experts.check(backend, name, steps=2)
    assert any((f.kind, f.file) == ("dynamic-shape", experts.__file__) for f in findings)


@pytest.mark.parametrize("name", SPOILED)
def test_an_idle_expert_s_turn_that_leaves_a_trace_raises(name):
    with pytest.raises(ss.PortabilityError, match="which experts are busy"), Mender(XLA).active():
        Mixture(SPOILED[name])(batches()[0])


def test_rows_that_a_step_returns_are_reported_and_true():
    backend, x = create_backend("strict"), torch.randn(8, 3)
    with backend.inspector.findings() as findings:
        rows = backend.step(lambda x: x[x.argmax(1) == 0])(x)
    assert [finding.kind for finding in findings] == ["dynamic-shape"]
    assert rows.tolist() == x[x.argmax(1) == 0].tolist()


def test_rows_may_be_assigned_to_the_places_of_another_mask():
    def moved(x):
        best, y = x.argmax(1), torch.zeros_like(x)
        y[best.flip(0) == 0] = x[best == 0] * 2
        return y

    x = torch.randn(9, 2)
    torch.testing.assert_close(create_backend("strict").step(moved)(x), moved(x))


@pytest.mark.parametrize("ported", [False, True])
def test_an_idle_expert_s_count_of_steps_stands_still(ported):
    backend, model = create_backend("strict"), Mixture(experts.by_busy_experts)
    options = {"lr": 0.01, "eps": 1e-3, "weight_decay": 1.0}
    expected = experts.in_plain_torch(model, batches(), make=partial(torch.optim.AdamW, **options))
    ours = partial(ss.port(torch.optim.AdamW) if ported else ss.AdamW, **options, backend=backend)
    experts.assert_same(backend, experts.train(backend, model, batches(), ours), expected)


class Reading(torch.optim.SGD):
    """`ss.port` cannot capture it."""

    def step(self):
        self.first = self.param_groups[0]["params"][0].numpy(force=True).copy()
        super().step()


def test_an_optimizer_that_steps_as_itself_gets_no_gradient_for_an_idle_expert():
    backend, model = create_backend("cpu"), Mixture(experts.by_busy_experts)
    expected = experts.in_plain_torch(model, batches())
    Mender(XLA).follow(model)
    ported = partial(ss.port(Reading), **experts.OPTIONS, backend=backend)
    with pytest.warns(ss.SamestepWarning, match="itself"):
        experts.assert_same(backend, experts.train(backend, model, batches(), ported), expected)


def test_a_loop_over_the_classes_in_a_batch_is_no_loop_over_experts():
    def loss(logits):
        total, masks = 0, F.one_hot(logits.argmax(1), 9)
        for label in masks.sum(0).nonzero():
            total = total + logits[:, label].exp().sum()
        return total

    logits = torch.randn(3, 9)
    assert Mender(XLA).active()(loss)(logits) == loss(logits)


def test_an_expert_is_idle_only_if_it_is_so_in_every_pass_of_a_step():
    backend, model = create_backend("strict"), Mixture(experts.by_busy_experts)
    expected = experts.in_plain_torch(model, batches(), passes=2)
    optimizer = ss.SGD(backend.prepare(model).parameters(), **experts.OPTIONS, backend=backend)

    @backend.step
    def step(pair):
        for batch in pair:
            (model(batch) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()

    step(batches()[:2])
    step(batches()[2:])
    experts.assert_same(backend, model, expected)


class Products(TorchDispatchMode):
    """torch's own counter hooks every module's inputs, which would make it read the true rows."""

    flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if count := flop_registry.get(func.overloadpacket):
            self.flops += count(*args, out_val=result)
        return result


def flops(function, *args):
    with Products() as products:
        function(*args).sum().backward()
    return products.flops


@pytest.mark.parametrize("name", ["busy experts", "pairs", "one mask"])
def test_each_token_passes_each_expert_once(name):
    model, x = Mixture(None), torch.randn(TOKENS, WIDTH, requires_grad=True)
    dense = flops(model.experts[0], x)
    with Mender(XLA).active():
        assert (
            flops(STATIC[name], model, x, *torch.rand(TOKENS, EXPERTS).topk(3)) == EXPERTS * dense
        )


@pytest.mark.parametrize("seed", range(30))
def test_grouped_products_are_right_and_cost_less_than_double(seed):
    pick = random.Random(seed)
    rows, groups = pick.randint(1, 40), pick.randint(1, 9)
    ends = sorted(pick.choice([0, rows, pick.randint(0, rows)]) for _ in range(groups))
    x, weight = torch.randn(rows, 3), torch.randn(groups, 3, 2)
    x[ends[-1] :] = weight[torch.tensor(ends) == torch.tensor([0, *ends[:-1]])] = torch.nan
    inputs = x.requires_grad_(), weight.requires_grad_()
    results = grouped_mm(*inputs, torch.tensor(ends)), experts.grouped_by_hand(*inputs, ends)
    ours, expected = ([y, *torch.autograd.grad(y.sin().sum(), inputs)] for y in results)
    torch.testing.assert_close(ours, expected)
    assert flops(grouped_mm, *inputs, torch.tensor(ends)) < 2 * flops(torch.mm, x, weight[0])


def test_torch_s_grouped_product_is_mended():
    backend, x, weight = create_backend("strict"), torch.randn(8, 4), torch.randn(3, 4, 4)
    ends = torch.tensor([5, 5, 8], dtype=torch.int32)
    found = backend.step(lambda *args: F.grouped_mm(*args, offs=ends))(x, weight)
    torch.testing.assert_close(found, F.grouped_mm(x, weight, offs=ends))
    assert backend.mends_used == {"experts"}
