"""Portable dropout is dropout, and its masks survive recomputation and accumulation."""

import copy
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import samestep as ss
from tests.loops import Tagger, sentences, wave
from tests.support import assert_agree, assert_identical


def portably(function, *inputs, seed=0):
    backend = ss.Backend()
    backend.seed(seed, portable=True)
    return backend.step(function)(*inputs)


def test_masks_have_the_rate_and_are_independent():
    backend, masks = ss.Backend(), []
    step = backend.step(lambda x: [F.dropout(x, 0.3), F.dropout(x, 0.3)])
    for seed in (0, 1):
        backend.seed(seed, portable=True)
        masks += step(torch.ones(200, 500)) + step(torch.ones(200, 500))
    assert masks[0].unique().tolist() == pytest.approx([0, 1 / 0.7])
    masks += [masks[0].roll(shift) for shift in (1, 2, 500)]
    for mask in masks:
        assert (mask == 0).float().mean() == pytest.approx(0.3, abs=0.006)  # 4 sigma
    for pair in itertools.combinations(masks, 2):
        assert torch.stack(pair).flatten(1).corrcoef()[0, 1].abs() < 0.013


def test_otherwise_a_step_runs_torch_s_own():
    backend = ss.Backend()
    backend.seed(1, portable=True)
    backend.seed(1)
    ours = backend.step(lambda x: (F.dropout(x), torch._C._len_torch_function_stack()))
    result = ours(torch.ones(99))
    torch.manual_seed(1)
    assert_identical(result, (F.dropout(torch.ones(99)), 0))


@pytest.mark.parametrize(
    ("drop", "shape"),
    [
        (nn.Dropout(0.4, inplace=True), (8, 8, 3)),
        (partial(torch.dropout, p=0.4, train=True), (8, 8, 3)),
        (nn.AlphaDropout(0.4), (8, 8, 3)),
        (nn.FeatureAlphaDropout(0.4), (8, 8, 3)),
        (nn.Dropout1d(0.4), (8, 8, 3)),
        (nn.Dropout1d(0.4), (32, 3)),
        (nn.Dropout2d(0.4), (8, 8, 2, 2)),
        (nn.Dropout3d(0.4), (8, 8, 2, 2, 2)),
        (lambda x: x * x.new_empty(32, 1).bernoulli_(0.6), (32, 3)),
    ],
)
def test_each_kind_has_torch_s_values_and_axes(drop, shape):
    def varies(result):
        return [bool(result.diff(dim=dim).any()) for dim in range(result.ndim)]

    def ours(seed):
        return portably(lambda x: (torch.manual_seed(seed), drop(x))[1], torch.ones(shape))

    theirs = drop(torch.ones(shape))
    assert_agree(ours(0).unique(), theirs.unique())
    assert varies(ours(0)) == varies(theirs)
    assert_identical(ours(0), ours(1))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": wave(3, 1, 5, 5) + 2 * torch.eye(5) > 0},
        {"attn_mask": wave(5, 5)},
    ],
)
def test_attention_drops_torch_s_weights(options):
    query, key = wave(3, 2, 5, 4), wave(3, 2, 5, 4, phase=1)
    attend = partial(F.scaled_dot_product_attention, key=key, value=torch.eye(5), **options)
    dropped = portably(partial(attend, dropout_p=0.25), query)
    weights = attend(query)
    assert 0.1 < (dropped[weights > 0] == 0).float().mean() < 0.4
    assert_agree(dropped, weights * (dropped != 0) / 0.75)


def test_attention_to_nothing_gives_zeros():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, torch.zeros(3, 3).bool(), 0.5)

    assert not portably(attend, torch.ones(2, 3, 4)).any()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("packed", [False, True])
def test_recurrent_layers_drop_between_themselves(kind, packed):
    layers = kind(3, 4, num_layers=3, dropout=1e-9, bidirectional=True, batch_first=True)

    def run(x, seed=0):
        torch.manual_seed(seed)
        output, last = layers(nn.utils.rnn.pack_padded_sequence(x, [5, 2], True) if packed else x)
        return output.data, last

    x = wave(2, 5, 3)
    assert_agree(portably(run, x), run(x))
    layers.dropout = 0.5
    assert_identical(portably(run, x, 1), portably(run, x, 2))
    assert not torch.allclose(portably(run, x)[0], portably(run, x, seed=1)[0])


def gradients(run):
    model = Tagger()
    tokens, _ = next(iter(sentences(batch_size=6)))
    portably(partial(run, model), tokens)
    return [param.grad for param in model.parameters()]


def whole(model, tokens):
    model(tokens).square().mean().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_repeats_the_masks(reentrant):
    def checkpointed(model, tokens):
        twin = copy.copy(model.encoder)
        model.encoder.forward = partial(checkpoint, twin, use_reentrant=reentrant)
        whole(model, tokens)

    assert_agree(gradients(checkpointed), gradients(whole))


def test_recomputation_that_would_draw_anew_is_refused():
    def step(x):
        checkpoint(F.dropout, x, use_reentrant=True, preserve_rng_state=False).sum().backward()

    with pytest.raises(ss.SetupError, match="preserve_rng_state=True"):
        portably(step, torch.ones(3, requires_grad=True))


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_after_the_step_is_refused(reentrant):
    def step(x):
        return checkpoint(lambda x: F.dropout(x).sin(), x, use_reentrant=reentrant).sum()

    loss = portably(step, x := torch.ones(3, requires_grad=True))
    with pytest.raises(ss.SetupError, match="in the same step"):
        loss.backward()
    assert x.grad is None


def forked(x):
    with torch.random.fork_rng(devices=[]):
        first = F.dropout(x)
    return first, F.dropout(x)


def seeded(x):
    return [(torch.manual_seed(7), F.dropout(x))[1] for _ in range(2)]


class Reversible(torch.autograd.Function):
    """Checkpointing by hand. The gradient is the recomputed result."""

    @staticmethod
    def forward(ctx, x):
        ctx.x, ctx.state = x, torch.get_rng_state()
        return F.dropout(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(ctx.state)
            return F.dropout(ctx.x)


def by_hand(x):
    first = Reversible.apply(x)
    return first, *torch.autograd.grad((first + F.dropout(x).detach()).sum(), x)


@pytest.mark.parametrize("twice", [forked, seeded, by_hand])
def test_a_mask_repeats_where_torch_s_would(twice):
    def step(x):
        return F.dropout(x), *twice(x), F.dropout(x)

    before, first, second, after = portably(step, torch.ones(4, 16, requires_grad=True))
    assert torch.equal(first, second)
    assert not torch.equal(before, first) and not torch.equal(after, first)


def test_it_leaves_torch_and_its_generator_alone():
    def step(x):
        before = torch.get_rng_state()
        F.dropout(x)
        return before, torch.get_rng_state()

    assert_identical(*portably(step, torch.ones(3)))
    assert torch.set_rng_state.__module__ == torch.manual_seed.__module__ == "torch.random"


def test_micro_batches_do_not_change_later_epochs():
    def train(parts):
        backend, model = ss.Backend(), Tagger()
        backend.seed(0, portable=True)
        optimizer = ss.SGD(model.parameters(), lr=0.3, backend=backend)

        @backend.step
        def step(tokens):
            for part in tokens.chunk(parts):
                (model(part).square().mean() / parts).backward()
            optimizer.step()
            optimizer.zero_grad()

        for tokens, _ in backend.batches(partial(sentences, 12, batch_size=6, shuffle=True), 6):
            step(tokens)
        return model.state_dict()

    assert_agree(train(2), train(1))


def test_the_masks_are_those_that_saved_runs_have():
    def step(x):
        shared, lost = torch.ones(4, 4), x.repeat(2, 1)[:, :2]
        with torch.random.fork_rng(devices=[]):
            F.dropout(x)
        return [F.dropout(tensor) for tensor in (x, x.T, x[2:], shared, lost)]

    released = ["95bf5eb9", "489a7c6a", "9cfc", "7ec4", "5921"]  # by 0.2.0
    masks = portably(step, torch.ones(4, 8), seed=5)
    bits = ["".join(str(int(kept)) for kept in mask.bool().flatten()) for mask in masks]
    assert [f"{int(mask, 2):x}" for mask in bits] == released


@pytest.mark.parametrize(
    "split", [lambda x: x.chunk(3), lambda x: x.split(1), lambda x: [x[::2], x[1::2]]]
)
def test_an_example_has_its_masks_in_any_micro_batch(split):
    def accumulated(model, tokens):
        for part in split(tokens):
            (model(part).square().mean() * len(part) / len(tokens)).backward()

    assert_agree(gradients(accumulated), gradients(whole))


def test_a_compiled_model_draws_the_same_masks_or_is_refused():
    def three_steps(model):
        backend = ss.Backend()
        backend.seed(0, portable=True)
        return [backend.step(model)(torch.ones(4, 9)) for _ in range(3)]

    model = nn.Sequential(nn.Dropout(), nn.Tanh(), nn.Dropout())
    compiled = torch.compile(model, backend="eager")
    if torch.__version__ < "2.5":
        with pytest.raises(RuntimeError, match="masks of its own"):
            three_steps(compiled)
    else:
        assert_identical(three_steps(compiled), three_steps(model))


def test_an_update_runs_outside_the_mode():
    backend, depths = ss.Backend(), []
    backend.seed(0, portable=True)

    def note():
        depths.append(torch._C._len_torch_function_stack())

    backend.step(lambda: (backend.run_update(None, note), note()))()
    assert depths == [0, 1]
