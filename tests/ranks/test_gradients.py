"""A gradient is averaged exactly once, and before the user can clip it."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import samestep as ss
from tests.ranks.bodies import on_ranks
from tests.support import assert_agree


class Twins:
    """A model on this rank, and in float64 on the host with every rank's rows."""

    def __init__(self, backend, layers=3, frozen=(), **common):
        torch.manual_seed(0)
        self.backend, self.whole = backend, nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
        for layer in frozen:
            self.whole[layer].requires_grad_(False)
        self.mine = backend.prepare(copy.deepcopy(self.whole))
        self.ours = ss.SGD(self.mine.parameters(), lr=0.5, backend=backend, **common)
        self.theirs = torch.optim.SGD(self.whole.double().parameters(), lr=0.5)
        self.models, self._draws = (self.mine, self.whole), torch.Generator().manual_seed(1)
        self._sent = backend.bytes_sent

    def backward(self, forward=lambda model, x: model(x), failing=False):
        rows = torch.randn(2, 5, 4, generator=self._draws)
        inputs = self.backend.tensor(rows[self.backend.rank]), rows.double()
        for model, x in zip(self.models, inputs, strict=True):
            with pytest.raises(ArithmeticError) if failing else contextlib.nullcontext():
                forward(model, x).square().mean().backward()

    def clip_and_step(self):
        for model, optimizer in zip(self.models, (self.ours, self.theirs), strict=True):
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            model.zero_grad()

    def assert_agree(self, exchanges=None):
        mine = list(map(self.backend.to_host, self.mine.parameters()))
        assert_agree(mine, list(self.whole.parameters()))
        if exchanges is not None:
            flag = self.backend.capabilities.eager
            once = 4 * sum(param.numel() + flag for param in mine)
            assert self.backend.bytes_sent - self._sent == exchanges * once


@on_ranks
def test_layers_that_are_unfrozen_later(backend):
    twins = Twins(backend, frozen=[0, 1])
    for step in range(3):
        for model in twins.models if step == 1 else ():
            model[0].requires_grad_(True)
            model[2].requires_grad_(False)
        twins.backward()
        twins.clip_and_step()
    twins.assert_agree()


@on_ranks
def test_parameters_that_are_put_into_a_group_by_hand(backend):
    twins = Twins(backend)
    optimizers = twins.ours, twins.theirs
    later = [[opt.param_groups[0]["params"].pop() for _ in range(2)] for opt in optimizers]
    for step in range(2):
        twins.backward()
        for optimizer, params in zip(optimizers, later, strict=True):
            if step == 0:
                optimizer.step()
                optimizer.param_groups[0]["params"] += params
        for model in twins.models if step == 0 else ():
            model.zero_grad()
    twins.clip_and_step()
    twins.assert_agree()


def assert_edits_are_averaged(backend, who, how, steps=2, quiet_steps=0):
    twins, shares = Twins(backend), [0.01, 0.03 if who == "all" else 0.0]
    for _ in range(quiet_steps):
        twins.backward()
        twins.clip_and_step()
    for _ in range(steps):
        twins.backward()
        for model, term in zip(twins.models, (shares[backend.rank], sum(shares) / 2), strict=True):
            for param in model[1].parameters() if term else ():
                extra = backend.tensor([term]) if model is twins.mine else term
                if how == "replaced":
                    param.grad = param.grad + extra
                else:
                    (param.grad if how == "in place" else param.grad.data).add_(extra)
        for optimizer in (twins.ours, twins.theirs):
            optimizer.step()
            optimizer.zero_grad()
    twins.assert_agree(exchanges=quiet_steps + 2 * steps)


@on_ranks
def test_gradients_that_every_rank_replaces_after_backward(backend):
    assert_edits_are_averaged(backend, "all", "replaced")


@pytest.mark.parametrize("who", ["all", "rank 0"])
@pytest.mark.parametrize("how", ["replaced", "in place", "through data"])
@on_ranks
def test_any_edit_on_a_cpu(backend, who, how):
    assert_edits_are_averaged(backend, who, how, steps=6, quiet_steps=5)


@on_ranks
def test_a_cast_that_swaps_tensors(backend):
    twins = Twins(backend)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        twins.mine.double().float()
        twins.ours.zero_grad()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    twins.backward()
    twins.clip_and_step()
    twins.assert_agree(exchanges=1)


def fail(grad):
    raise ArithmeticError


def failing_midway(model, x):
    hidden = model[0](x)
    hidden.register_hook(fail)
    return model[1:](hidden)


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("cleared", [False, True])
@on_ranks
def test_a_backward_that_fails_midway(backend, window, cleared):
    twins = Twins(backend, accumulation_steps=window)
    twins.backward(failing_midway, failing=True)
    for model in twins.models if cleared else ():
        model.zero_grad()
    for _ in range(window):
        twins.backward()
    twins.clip_and_step()
    twins.assert_agree(exchanges=1)


@pytest.mark.parametrize("set_to_none", [False, True])
@on_ranks
def test_a_window_that_the_model_clears(backend, set_to_none):
    twins = Twins(backend, accumulation_steps=2)
    twins.backward()
    for model in twins.models:
        model.zero_grad(set_to_none)
    twins.backward()
    twins.backward()
    twins.clip_and_step()
    twins.assert_agree(exchanges=1)


@on_ranks
def test_more_passes_than_the_window_has(backend):
    twins = Twins(backend, accumulation_steps=2)
    for _ in range(3):
        twins.backward()
    twins.clip_and_step()
    twins.assert_agree(exchanges=2)


def in_checkpoints(model, x):
    x = x.requires_grad_()
    for block in model:
        x = checkpoint(block, x, use_reentrant=True, preserve_rng_state=False)
    return x


def in_nested_checkpoints(model, x):
    for half in (model[:6], model[6:]):
        inner = lambda x, half=half: in_checkpoints(half, x)  # noqa: E731
        x = checkpoint(inner, x.requires_grad_(), use_reentrant=True, preserve_rng_state=False)
    return x


@pytest.mark.parametrize("forward", [in_checkpoints, in_nested_checkpoints])
@pytest.mark.parametrize("window", [1, 2])
@on_ranks
def test_reentrant_checkpointing(backend, forward, window):
    twins = Twins(backend, layers=12, accumulation_steps=window)
    for _ in range(2):
        for _ in range(window):
            twins.backward(forward)
        twins.clip_and_step()
    twins.assert_agree(exchanges=2)


@pytest.mark.parametrize("clip_between", [False, True])
@on_ranks
def test_a_use_inside_a_window_gets_the_mean(backend, clip_between):
    twins = Twins(backend, accumulation_steps=3)
    for passes in (3, 2, 1):
        for _ in range(passes):
            twins.backward()
            for model in twins.models if clip_between else ():
                for param in model.parameters():
                    param.grad.data.clamp_(-0.02, 0.02)
        twins.clip_and_step()
    twins.assert_agree(exchanges=6 if clip_between else 3)


@on_ranks
def test_a_gradient_that_is_kept_and_used_later_is_the_mean(backend):
    twins = Twins(backend, accumulation_steps=2)
    twins.backward()
    kept = [[param.grad for param in model.parameters()] for model in twins.models]
    for model in twins.models:
        model.zero_grad()
    assert_agree(copy.deepcopy(kept[0]), kept[1])


@on_ranks
def test_clipping_gradients_that_were_set_by_hand_is_refused(backend):
    twins = Twins(backend)
    for param in twins.mine.parameters():
        param.grad = backend.tensor(torch.full(param.shape, 1.0 - 3 * backend.rank))
    with pytest.raises(RuntimeError, match=r"set by hand.*average_gradients"):
        twins.clip_and_step()
    twins.assert_agree()


@on_ranks
def test_gradients_that_are_built_in_place_may_be_averaged_and_then_clipped(backend):
    twins = Twins(backend)
    for ours, theirs in zip(*(model.parameters() for model in twins.models), strict=True):
        ours.grad = torch.ones_like(ours).sub_(3 * backend.rank)
        theirs.grad = torch.full_like(theirs, -0.5)
    twins.ours.average_gradients()
    twins.clip_and_step()
    twins.assert_agree(exchanges=1)


@on_ranks
def test_clipping_through_another_view_is_refused_on_every_rank(backend):
    twins, flat = Twins(backend, accumulation_steps=2), torch.zeros(4, 4)
    twins.mine[0].weight.grad = flat[:]
    twins.backward()
    if backend.rank == 1:
        flat.clamp_(-0.01, 0.01)
    with pytest.raises(RuntimeError, match=r"another view.*average_gradients"):
        twins.ours.step()
    twins.assert_agree()


@pytest.mark.parametrize("shard_state", [False, True])
@pytest.mark.parametrize("window", [1, 2])
@on_ranks
def test_a_hook_that_zeroes_rows_through_data(backend, window, shard_state):
    def zero_rows(param):
        param.grad.data[:2] = 0

    twins = Twins(backend, accumulation_steps=window, shard_state=shard_state)
    for step in range(3):
        for model in twins.models:  # the last one to get its gradient sends the bucket off
            for param in model[2 - step].parameters():
                param.register_post_accumulate_grad_hook(zero_rows)
        for _ in range(window):
            twins.backward()
        twins.clip_and_step()
    twins.assert_agree()


@pytest.mark.parametrize("shard_state", [False, True])
@on_ranks
def test_a_weight_that_is_used_only_as_a_sum(backend, shard_state):
    def by_sums(model, x):
        return x * sum(param.sum() for param in model.parameters()) / 10

    twins = Twins(backend, accumulation_steps=2, shard_state=shard_state)
    for forwards in ([by_sums], [by_sums, lambda model, x: model(x)], [by_sums] * 2):
        for forward in forwards:
            twins.backward(forward)
        twins.clip_and_step()
    twins.assert_agree()
