"""Checkpoints in the vendor's runner, and conversions checked by its own `save` and `load`."""

import warnings
from dataclasses import replace
from functools import partial

import cerebras.pytorch as cstorch
import pytest
import torch
from torch import nn

import samestep as ss
from samestep.checkpoint.convert.conversion import convert
from samestep.compat_tests.suite.resuming import SmallRun, make_batches
from samestep.compat_tests.workloads.training import Settings, train
from tests.support import assert_agree, assert_identical, take_steps

# The vendor rounds its betas to float32, and adds eps elsewhere. These make neither matter.
PAIRS = {
    "AdamW": {"weight_decay": 0.1, "eps": 1e-12, "betas": (0.875, 0.96875), "amsgrad": True},
    "Adam": {"weight_decay": 0.1, "eps": 1e-12, "betas": (0.75, 0.9375)},
    "SGD": {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True},
}


def net(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))


def assert_both_continue(*runs):
    for _, optimizer in runs:
        take_steps(optimizer, range(10, 14))
    assert_agree(*(model.state_dict() for model, _ in runs))


def to_the_vendor(backend, folder, name, steps):
    model, theirs = net(0), net(1)
    optimizer = getattr(ss, name)(model.parameters(), lr=0.05, **PAIRS[name])
    take_steps(optimizer, range(steps))
    ss.save(folder / "ours", model, optimizer)
    convert(folder / "ours", folder / "theirs.mdl", "cerebras")

    saved = cstorch.load(str(folder / "theirs.mdl"))
    theirs.load_state_dict(saved["model"])
    resumed = getattr(cstorch.optim, name)(theirs.parameters(), lr=1.0)
    resumed.load_state_dict(saved["optimizer"])
    assert saved["global_step"] == steps
    assert_both_continue((model, optimizer), (theirs, resumed))


def from_the_vendor(backend, folder, name, steps):
    model, theirs = net(1), net(0)
    optimizer = getattr(cstorch.optim, name)(theirs.parameters(), lr=0.05, **PAIRS[name])
    take_steps(optimizer, range(steps))
    state = {"model": theirs.state_dict(), "optimizer": optimizer.state_dict()}
    cstorch.save(state, str(folder / "theirs.mdl"))
    convert(folder / "theirs.mdl", folder / "ours", "samestep")

    ss.load(folder / "ours", model, resumed := getattr(ss, name)(model.parameters(), lr=1.0))
    if name != "SGD":
        assert [int(state["step"]) for state in resumed.state.values()] == [steps] * 4
    assert_both_continue((model, resumed), (theirs, optimizer))


@pytest.mark.parametrize("steps", [0, 7])
@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("direction", [to_the_vendor, from_the_vendor])
def test_the_other_optimizer_continues_the_run(cpu_mode, tmp_path, direction, name, steps):
    cpu_mode.run(direction, tmp_path, name, steps)


def count_after(backend, folder, steps, more):
    model = nn.Linear(1, 1, bias=False)
    optimizer = cstorch.optim.AdamW(model.parameters())
    (state,) = optimizer.state.values()
    for index, beta in enumerate((0.9, 0.999), start=1):
        powers = torch.full((steps + 1,), beta).numpy().cumprod()  # in float32, as it multiplies
        state[f"beta{index}_power"].fill_(powers[-1])
    (folder / "theirs.mdl").unlink(missing_ok=True)
    cstorch.save({"optimizer": optimizer.state_dict(), **more}, str(folder / "theirs.mdl"))
    contents = convert(folder / "theirs.mdl", folder / "ours", "samestep")
    return int(contents.parts["optimizer"].state["slots"]["0"]["step"]), " ".join(contents.notes)


def test_step_counts_come_from_the_powers_of_beta_until_those_underflow(cpu_mode, tmp_path):
    assert cpu_mode.run(count_after, tmp_path, 50_000, {})[0][0] == 50_000
    assert cpu_mode.run(count_after, tmp_path, 200_000, {"global_step": 200_000})[0][0] == 200_000
    assert "only a lower bound" in cpu_mode.run(count_after, tmp_path, 200_000, {})[0][1]


def every_kind_of_value(backend, folder):
    dtypes = [torch.bfloat16, torch.float16, torch.float64, torch.bool, torch.int64, torch.uint8]
    model = {str(dtype): (torch.arange(6).view(2, 3) / 3).to(dtype) for dtype in dtypes}
    model |= {"tied": model["torch.bfloat16"], "scalar": torch.tensor(2.5), "none": torch.ones(0)}
    notes = {"text": "é", "nothing": None, "nested": [(1, 2.5), {3: True}], "empty": {}}
    paths = [str(folder / f"{name}.mdl") for name in ("first", "again", "back")]
    cstorch.save({"model": model, "notes": notes}, paths[0])
    cstorch.save(cstorch.load(paths[0]), paths[1])  # of tensors that it has not yet read
    convert(folder / "again.mdl", folder / "ours", "samestep")
    convert(folder / "ours", folder / "back.mdl", "cerebras")
    back = cstorch.load(paths[2])
    assert back["model"]["tied"] is back["model"]["torch.bfloat16"]
    assert_identical({name: tensor.to("cpu") for name, tensor in back["model"].items()}, model)
    assert back["notes"] == notes


def test_every_kind_of_value_goes_there_and_back(cpu_mode, tmp_path):
    cpu_mode.run(every_kind_of_value, tmp_path)


def save_from(backend, path, place):
    run = SmallRun(backend, "adamw", seed=0)
    save = partial(ss.save, path, **run.objects)

    @backend.step
    def step(inputs, targets):
        (loss := (run.model(inputs) - targets).square().mean()).backward()
        if place == "the step":  # before the update, which it must wait for
            save()
        run.optimizer.step()
        run.optimizer.zero_grad()
        return loss

    for done, batch in enumerate(backend.batches(partial(make_batches, 0, 0, 5), 5), start=1):
        step(*batch)
        if place == "on_host":
            backend.on_host(save)
        if place == "a loop left early" and done == 2:
            save()
            break
    if place == "afterwards":
        save()
    ss.load(path, **(loaded := SmallRun(backend, "adamw", seed=1)).objects)
    assert_identical(loaded.values(), run.values())


@pytest.mark.parametrize("place", ["the step", "on_host", "a loop left early", "afterwards"])
def test_saving_in_the_runner(cpu_mode, tmp_path, place):
    cpu_mode.run(save_from, tmp_path, place)


def change_while_replaying(backend, path):
    run = SmallRun(backend, "sgd", seed=0)
    ss.save(path, **run.objects)
    for _ in backend.batches(partial(make_batches, 0, 0, 1), 1):
        for change in (
            partial(ss.load, path, **run.objects),
            partial(run.optimizer.prune, 0.5),
        ):
            with pytest.raises(ss.SetupError, match="between two calls"):
                change()


def test_the_host_cannot_change_state_under_a_running_trace(cpu_mode, tmp_path):
    cpu_mode.run(change_while_replaying, tmp_path)


def lower_a_resumed_run(backend, path):
    run = SmallRun(backend, "adamw", seed=1)
    ss.load(path, **run.objects)
    with pytest.raises(ss.SetupError, match="keeps no values"):
        run.values()
    run.optimizer.prune({"bias": 0.5})
    with warnings.catch_warnings(record=True) as caught:
        run.take(0, 1, save_to=path / "lowered")
    assert any("was not saved" in str(warning.message) for warning in caught)
    return backend.lowering.carried, backend.lowering.frozen


def pass_through_the_wafers_device(backend, path):
    """Before a run, a wafer's tensors are the tracer's, if that is told to keep their data."""
    config = backend._vendor.device.config
    before = config.drop_data, config.skip_weight_init
    config.drop_data = config.skip_weight_init = False
    backend.capabilities = replace(backend.capabilities, numbers=True)
    try:
        run = SmallRun(backend, "adamw", seed=1)
        ss.load(path, **run.objects)
        run.optimizer.prune(0.75)
        ss.save(path, **run.objects)
    finally:
        del backend.capabilities
        config.drop_data, config.skip_weight_init = before


def test_loading_pruning_and_saving_on_the_wafers_device(tracer, tmp_path):
    expected = save_a_pruned_run(cpu := ss.get_backend("cpu"), tmp_path)
    expected.optimizer.prune(0.75)
    tracer.run(pass_through_the_wafers_device, tmp_path)
    ss.load(tmp_path, **(found := SmallRun(cpu, "adamw", seed=2)).objects)
    assert_identical(found.values(), expected.values())


def save_a_pruned_run(backend, path):
    run = SmallRun(backend, "adamw", seed=0)
    run.optimizer.prune(0.5)
    run.take(0, 2, save_to=path)
    return run


def test_a_resumed_run_lowers_with_its_state_and_masks_carried(tracer, tmp_path):
    save_a_pruned_run(ss.get_backend("cpu"), tmp_path)
    ((carried, frozen),) = tracer.run(lower_a_resumed_run, tmp_path)
    names = ["state.0.exp_avg", "state.0.mask", "state.1.mask", "updates"]
    assert {"model.weight", *(f"optimizer.{name}" for name in names)} <= carried
    assert not frozen


def test_train_continues_a_cpu_run(cpu_mode, tmp_path):
    cpu = ss.get_backend("cpu")
    train(cpu, Settings("lars", steps=3, save=tmp_path))
    (report,) = cpu_mode.run(train, Settings("lars", steps=3, resume=tmp_path))
    assert report.losses == pytest.approx(train(cpu, Settings("lars", 6)).losses[3:], abs=1e-5)
