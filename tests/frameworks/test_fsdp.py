"""FSDP2 on two gloo ranks, where every parameter is a DTensor with rows on each."""

from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import samestep as ss
from samestep.cli import main
from tests.frameworks import workload
from tests.rules import Around
from tests.support import assert_agree, assert_identical


def sharded_model():
    model, mesh = workload.make_model(), init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole_weights(model):
    return [param.detach().full_tensor() for param in model.parameters()]


def train(backend, build):
    model = sharded_model()
    optimizer = build(model.named_parameters())
    workload.take_steps(model, optimizer, workload.make_batches(backend.rank, 2))
    for param, state in optimizer.state.items():
        for name, tensor in state.items():
            assert tensor.ndim == 0 or tensor.placements == param.placements, (
                f"{name} is not sharded"
            )
    return whole_weights(model)


@pytest.mark.parametrize("name", workload.PAIRS)
def test_it_matches_an_independent_unsharded_run(two_ranks, name):
    build = workload.PAIRS[name][0]
    assert_agree(two_ranks.run(train, build), [workload.expected_weights(name)] * 2)


@pytest.mark.parametrize("name", ["Adam", "SignSGD", "LAMB", "Lion", "Muon", "RMSprop", "Adagrad"])
def test_other_dense_optimizers_match_their_unsharded_run(two_ranks, name):
    build = partial(getattr(ss, name), lr=0.01)
    assert_agree(two_ranks.run(train, build), [workload.expected_weights(name, build=build)] * 2)


def test_clipping_uses_the_norm_of_all_shards(two_ranks):
    build = partial(workload.ours, "sgd", max_grad_norm=0.5, skip_nonfinite=True)
    assert_agree(two_ranks.run(train, build), [workload.expected_weights("sgd", max_norm=0.5)] * 2)


def test_a_schedule_runs_on_the_device(two_ranks):
    build = partial(workload.ours, "lars", lr=ss.schedules.step_decay(0.3, [2, 4], gamma=0.5))
    expected = workload.expected_weights("lars", scheduled=True)
    assert_agree(two_ranks.run(train, build), [expected] * 2)


def unfreeze_after_a_resume(backend, build, folder):
    model, batches = sharded_model(), workload.make_batches(backend.rank, 2)
    weight = model[0].weight.requires_grad_(False)
    optimizer = build(model.parameters(), lr=0.01)
    workload.take_steps(model, optimizer, batches[:2])
    if build is ss.AdamW:
        state = {"optimizer": get_state_dict(model, optimizer)[1]}
        dcp.save(state, checkpoint_id=folder)
        dcp.load(state, checkpoint_id=folder)
        ss.save(folder / "ours", model=model, optimizer=optimizer)
        ss.load(folder / "ours", model=model, optimizer=optimizer)
        local = optimizer.state[weight]["exp_avg"].to_local()
        assert local.untyped_storage().nbytes() == 4 < local.numel()
    weight.requires_grad_(True)
    workload.take_steps(model, optimizer, batches[2:])
    return whole_weights(model)


def test_frozen_state_takes_no_memory_until_it_trains(two_ranks, tmp_path):
    expected = two_ranks.run(unfreeze_after_a_resume, torch.optim.AdamW, tmp_path)
    assert_agree(two_ranks.run(unfreeze_after_a_resume, ss.AdamW, tmp_path), expected)


def train_and_save_with_torch(backend, name, folder, keywords):
    model, batches = sharded_model(), workload.make_batches(backend.rank, 2)
    optimizer = workload.PAIRS[name][1](model.parameters())
    workload.take_steps(model, optimizer, batches[:3])
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    dcp.save({"app": state}, checkpoint_id=folder, **keywords)


@pytest.mark.parametrize(("name", "keywords"), [("adamw", {}), ("sgd", {"use_collectives": False})])
def test_torchs_sharded_checkpoint_converts_and_goes_on(two_ranks, tmp_path, name, keywords):
    two_ranks.run(train_and_save_with_torch, name, tmp_path / "dcp", keywords)
    assert main(["convert", str(tmp_path / "dcp"), str(tmp_path / "run")]) == 0
    model = workload.make_model()
    optimizer = workload.ours(name, model.parameters())
    ss.load(tmp_path / "run", model=model, optimizer=optimizer)
    workload.take_steps(model, optimizer, workload.make_batches()[3:])
    assert_agree(workload.weights_of(model), workload.expected_weights(name))
    if keywords:
        (tmp_path / "dcp" / "__1.metadata").unlink()
        assert main(["convert", str(tmp_path / "dcp"), str(tmp_path / "half")]) == 2


def overflow_in_one_shard(backend):
    model = sharded_model()
    optimizer = workload.ours("adamw", model.parameters(), skip_nonfinite=True)
    workload.loss_of(model, workload.make_batches(backend.rank, 2)[0]).backward()
    if backend.rank == 1:
        model[0].weight.grad.to_local()[0, 0] = torch.inf
    optimizer.step()
    return optimizer.step_skipped, whole_weights(model)


def test_all_ranks_skip_when_one_shard_overflows(two_ranks):
    for skipped, weights in two_ranks.run(overflow_in_one_shard):
        assert skipped
        assert_identical(weights, workload.weights_of(workload.make_model()))


def resume(backend, name, folder):
    batches = workload.make_batches(backend.rank, 2)
    model = sharded_model()
    optimizer = workload.ours(name, model.parameters())
    workload.take_steps(model, optimizer, batches[:3])
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    workload.take_steps(model, optimizer, batches[3:])
    whole = whole_weights(model)

    model = sharded_model()
    optimizer = workload.ours(name, model.parameters())
    saved = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    workload.take_steps(model, optimizer, batches[3:])
    return whole_weights(model), whole


@pytest.mark.parametrize("name", ["adamw", "lars"])
def test_torchs_distributed_checkpoint_resumes_exactly(two_ranks, tmp_path, name):
    assert_identical(*two_ranks.run(resume, name, tmp_path)[0])


def with_a_backend(backend):
    ss.SGD(sharded_model().parameters(), lr=0.1, backend=backend)


def test_a_second_exchange_is_refused(two_ranks):
    with pytest.raises(ValueError, match="FSDP exchanges its sharded gradients itself"):
        two_ranks.run(with_a_backend)


def continue_sharded(backend):
    model = workload.make_model()
    unsharded = workload.ours("adamw", model.named_parameters())
    workload.take_steps(model, unsharded, workload.make_batches()[:3])
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = workload.ours("adamw", model.named_parameters())
    optimizer.load_state_dict(unsharded.state_dict())
    workload.take_steps(model, optimizer, workload.make_batches(backend.rank, 2)[3:])
    return whole_weights(model)


def test_an_unsharded_run_continues_sharded(two_ranks):
    assert_agree(two_ranks.run(continue_sharded), [workload.expected_weights("adamw")] * 2)


def with_flat_shards(backend, original_parameters):
    cpu = torch.device("cpu")
    model = FullyShardedDataParallel(
        workload.make_model(), device_id=cpu, use_orig_params=original_parameters
    )
    for kind in (ss.LARS, ss.LAMB, ss.Muon, ss.DGCSGD):
        with pytest.raises(ValueError, match=r"needs whole tensors.*fully_shard"):
            kind(model.parameters(), lr=0.1)
    with pytest.raises(ValueError, match=r"each rank has its own shard.*clip_grad_norm_"):
        ss.AdamW(model.parameters(), max_grad_norm=1.0)
    normalized = Around(model.parameters(), lambda weight, grad: grad / grad.norm())
    with pytest.raises(ValueError, match=r"is not `elementwise`.*fully_shard"):
        workload.take_steps(model, normalized, workload.make_batches(backend.rank, 2))
    model.zero_grad()
    optimizer = workload.ours("adamw", model.parameters())
    workload.take_steps(model, optimizer, workload.make_batches(backend.rank, 2))
    with FullyShardedDataParallel.summon_full_params(model):
        return [param.detach().clone() for param in model.parameters()]


@pytest.mark.parametrize("original_parameters", [False, True])
def test_the_first_fsdp_suits_only_elementwise_rules(two_ranks, original_parameters):
    weights = two_ranks.run(with_flat_shards, original_parameters)
    assert_agree(weights, [workload.expected_weights("adamw")] * 2)
