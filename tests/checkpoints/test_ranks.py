"""Checkpoints on several ranks, and between numbers of them."""

import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.checkpoint.format import tensor_files
from samestep.compat_tests.workloads import digits
from samestep.compat_tests.workloads.training import Settings, train
from tests.core import test_format_1
from tests.support import assert_agree, assert_identical, state_of, take_steps

ALONE = ss.get_backend("cpu")


@pytest.fixture(scope="module")
def two(pools):
    return pools("cpu", 2)


def build(backend, kind, seed=0, **options):
    torch.manual_seed(seed)
    model = backend.prepare(nn.Linear(6, 5))
    return model, kind(model.named_parameters(), backend=backend, **options)


def dgc(backend, first, steps, load=None, save=None):
    """Each rank has gradients of its own."""
    model, optimizer = build(backend, ss.DGCSGD, first, lr=0.1, momentum=0.9, compress_ratio=0.1)
    if load:
        ss.load(load, model, optimizer)
    take_steps(optimizer, [10 * step + backend.rank for step in range(first, first + steps)])
    if save:
        ss.save(save, model, optimizer)
    return state_of(optimizer)


def test_dgc_resumes_exactly_and_keeps_its_mean_residual_on_other_ranks(two, pools, tmp_path):
    saved = two.run(dgc, 0, 3, None, tmp_path)
    assert_identical(two.run(dgc, 3, 3, tmp_path), two.run(dgc, 0, 6))

    assert not torch.equal(saved[0][0]["velocity"], saved[1][0]["velocity"])
    for ranks in (1, 4):
        loaded = (
            [dgc(ALONE, 3, 0, tmp_path)] if ranks == 1 else pools("cpu", 4).run(dgc, 3, 0, tmp_path)
        )
        for name in ("velocity", "momentum", "weight"):
            before, after = (
                torch.stack([state[0][name] for state in states]).double().mean(dim=0)
                for states in (saved, loaded)
            )
            assert_agree(after, before)


def resume_with_another_rate(backend, path):
    model, optimizer = build(backend, ss.AdamW, lr=0.1, weight_decay=0.5)
    take_steps(optimizer, [backend.rank])
    optimizer.param_groups[0]["lr"] = 0.025
    ss.save(path, model, optimizer)
    expected = state_of(optimizer)
    model, optimizer = build(backend, ss.AdamW, seed=1, lr=0.3)
    ss.load(path, model, optimizer)
    assert_identical(state_of(optimizer), expected)
    return optimizer.param_groups[0]["lr"]


def test_both_ranks_get_the_saved_rate_and_state_and_no_weight_moves(two, tmp_path):
    assert two.run(resume_with_another_rate, tmp_path) == [0.025, 0.025]
    assert not list(tmp_path.glob("*rank*")), "replicas need no file of their own"


def test_adamw_from_two_ranks_to_one_with_the_same_global_batch(two, tmp_path):
    two.run(train, Settings("adamw", steps=3, save=tmp_path / "a"))
    train(ALONE, Settings("adamw", steps=3, resume=tmp_path / "a", save=tmp_path / "a"))
    train(ALONE, Settings("adamw", steps=6, save=tmp_path / "b"))
    ends = []
    for name in "ab":
        model = digits.make_net(9)
        ss.load(tmp_path / name, model, optimizer := ss.AdamW(model.parameters()))
        ends.append([model.state_dict(), optimizer.param_groups[0]["lr"]])
    torch.testing.assert_close(ends[0], ends[1], rtol=0, atol=1e-5)
    assert ends[0][1] == ends[1][1] != 1e-3


def kfac(backend, first, steps, method, load=None, save=None):
    """Every rank has the same batch, so that any number of them takes the same steps."""
    torch.manual_seed(first)
    model = backend.prepare(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)))
    objects = {
        "model": model,
        "kfac": ss.KFAC(model, backend=backend, inv_update_freq=4, comm_method=method),
        "optimizer": ss.SGD(model.parameters(), 0.1, 0.9, backend=backend),
    }
    if load:
        ss.load(load, **objects)
    for step in range(first, first + steps):
        inputs = torch.randn(16, 4, generator=torch.Generator().manual_seed(step))
        model(inputs).square().mean().backward()
        objects["kfac"].step()
        objects["optimizer"].step()
        objects["optimizer"].zero_grad()
    if save:
        ss.save(save, **objects)
    return model.state_dict()


def test_kfac_is_placed_anew_between_two_decompositions(two, tmp_path):
    two.run(kfac, 0, 2, "mem-opt", None, tmp_path)
    kfac(ALONE, 2, 1, "comm-opt", tmp_path, tmp_path)
    for weights in two.run(kfac, 3, 3, "mem-opt", tmp_path):
        assert_agree(weights, kfac(ALONE, 0, 6, "comm-opt"))


def own_objects(backend, path, saving):
    memory, generator = ss.DGCSGDMemory(), torch.Generator()
    memory.initialize([("w", torch.zeros(2))])
    if saving:
        memory.compensate(torch.full((2,), 1.0 + backend.rank), "w")
        generator.manual_seed(7 + backend.rank)
    (ss.save if saving else ss.load)(path, backend=backend, memory=memory, generator=generator)
    return memory.velocities["w"][0].item(), generator.initial_seed()


def test_objects_that_differ_between_ranks(two, tmp_path):
    two.run(own_objects, tmp_path, True)
    assert two.run(own_objects, tmp_path, False) == [(1, 7), (2, 8)]
    assert own_objects(ALONE, tmp_path, False) == (1.5, 7)


def refused_load(backend, path):
    model, optimizer = build(backend, ss.DGCSGD, 5, lr=0.1)
    before = state_of(optimizer)
    with pytest.raises(ss.CheckpointError) as caught:
        ss.load(path, model, optimizer)
    assert_identical(state_of(optimizer), before)
    return str(caught.value)


def test_one_ranks_damaged_file_stops_all_ranks(two, tmp_path):
    two.run(dgc, 0, 1, None, tmp_path)
    (file,) = tmp_path.glob("*rank1*")
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    for error in two.run(refused_load, tmp_path):
        assert file.name in error and "velocity" in error


def refused_save(backend, folder, fault):
    model, optimizer = build(backend, ss.DGCSGD, lr=0.1)
    path = folder / f"run{backend.rank * (fault == 'paths')}"
    notes = {"hook": os.getcwd if fault == "value" and backend.rank else None}
    with pytest.raises(ss.CheckpointError) as caught:
        ss.save(path, model, optimizer, notes=notes)
    return str(caught.value)


@pytest.mark.parametrize(("fault", "message"), [("paths", "same arguments"), ("value", "hook")])
def test_one_ranks_mistake_stops_a_save_on_all(two, tmp_path, fault, message):
    assert all(message in error for error in two.run(refused_save, tmp_path, fault))
    assert not list(tmp_path.iterdir())


def unreadable_on_rank_1(backend, path):
    model, optimizer = build(backend, ss.DGCSGD, lr=0.1)
    broken = mock.patch.object(
        tensor_files, "bytes_of", side_effect=MemoryError("the host is full")
    )
    with broken if backend.rank else nullcontext(), pytest.raises(Exception, match="host is full"):
        ss.save(path, model, optimizer)
    return backend.all_reduce(torch.ones(())).item()


def test_any_error_while_one_rank_writes_stops_all_and_leaves_them_in_step(two, tmp_path):
    assert two.run(unreadable_on_rank_1, tmp_path / "run") == [2, 2]
    assert not list(tmp_path.iterdir())


def unlike_masks(backend):
    model, optimizer = build(backend, ss.SGD, lr=0.1)
    with pytest.raises(ss.SetupError, match="mask of bias"):
        optimizer.set_masks({"bias": torch.arange(5) > backend.rank})
    assert model.bias.all()


def test_ranks_must_agree_on_masks(two):
    two.run(unlike_masks)


def test_the_format_1_fixture_continues_as_an_unbroken_run_does(two):
    resumed = two.run(test_format_1.train, 3, 6, test_format_1.FIXTURE)
    assert_agree(resumed, two.run(test_format_1.train, 0, 6))
