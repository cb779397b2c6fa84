"""`samestep convert` on torch's files, as people save them. tests/cerebras has the vendor's."""

import argparse
import importlib.util
import json
import os
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import samestep as ss
from samestep.checkpoint.format.reading import Checkpoint
from samestep.cli import main
from tests.support import (
    assert_agree,
    assert_identical,
    env_python,
    run,
    state_of,
    take_steps,
)


@pytest.fixture
def convert(tmp_path, capfd):
    """Runs the command, on a path or on something to `torch.save`, and returns its JSON."""

    def convert(source, target="out", status=0):
        if not isinstance(source, os.PathLike):
            torch.save(source, source := tmp_path / "in.pt")
        capfd.readouterr()
        found = main(["convert", str(source), str(tmp_path / target), "--json"])
        report = json.loads(capfd.readouterr().out)
        assert found == status, report
        return report | {"said": " ".join(report.get("notes", ()))}

    return convert


def net(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 5), nn.Linear(4, 5))
    model[3].weight = model[2].weight
    return model


def trained(kind=torch.optim.AdamW, steps=3, **options):
    model = net()
    optimizer = kind(model.parameters(), lr=0.05, **options)
    take_steps(optimizer, range(steps))
    return model, optimizer


def assert_continues(path, model, optimizer, kind=ss.AdamW):
    ours = net(1)
    ss.load(path, ours, resumed := kind(ours.parameters(), lr=1))
    for each in (optimizer, resumed):
        take_steps(each, range(5, 8))
    assert_agree(ours.state_dict(), model.state_dict())


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


LAYOUTS = {
    "model": lambda m, o: {"model": m, "optimizer": o},
    "state_dict": lambda m, o: {"state_dict": prefixed("module.", m), "optimizer": o, "epoch": 3},
    "tutorial": lambda m, o: {"model_state_dict": m, "optimizer_state_dict": o},
    "compiled": lambda m, o: {"net": prefixed("_orig_mod.module.", m), "opt": o, "ema": m},
    "deeper": lambda m, o: {"state": {"model": m, "optimizer": o}, "seed": 1},
    "tuple": lambda m, o: (m, o),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_usual_layouts(tmp_path, convert, layout):
    model, optimizer = trained()
    report = convert(LAYOUTS[layout](model.state_dict(), optimizer.state_dict()))
    assert report["parts"]["optimizer"]["names"] == "inferred"
    assert report["parts"]["model"]["tensors"] == len(model.state_dict()) - 1
    assert_continues(tmp_path / "out", model, optimizer)


def test_bare_state_dicts(tmp_path, convert):
    model, optimizer = trained()
    convert(model.state_dict(), "model")
    assert "no model to take them from" in convert(optimizer.state_dict(), "optimizer")["said"]
    ss.load(tmp_path / "model", ours := net(1))
    ss.load(tmp_path / "optimizer", optimizer=(resumed := ss.AdamW(ours.parameters())))
    torch.testing.assert_close(state_of(resumed), state_of(optimizer), check_dtype=False)


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {"momentum": 0.9, "dampening": 0.5}), ("Adam", {"amsgrad": True}), ("AdamW", {})],
)
def test_both_directions(tmp_path, convert, name, options, steps):
    model, optimizer = trained(getattr(torch.optim, name), steps, **options)
    convert({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    assert_continues(tmp_path / "out", model, optimizer, getattr(ss, name))

    model, optimizer = trained(getattr(ss, name), steps, **options)
    ss.save(tmp_path / "ours", model, optimizer)
    convert(tmp_path / "ours", "back.pt")
    saved, theirs = torch.load(tmp_path / "back.pt", weights_only=True), net(1)
    theirs.load_state_dict(saved["model"])
    resumed = getattr(torch.optim, name)(theirs.parameters(), lr=1)
    resumed.load_state_dict(saved["optimizer"])
    for each in (optimizer, resumed):
        take_steps(each, range(5, 8))
    assert_agree(theirs.state_dict(), model.state_dict())


@pytest.mark.parametrize("suffix", [".pt", ".mdl"])
def test_our_own_state_survives_the_round_trip(tmp_path, convert, suffix):
    def make():
        model = net().bfloat16()
        return model, ss.LARS(model.parameters(), lr=ss.schedules.cosine(0.5, 9))

    source, target = make(), make()
    source[1].prune(0.5)
    take_steps(source[1], range(3))
    ss.save(tmp_path / "first", *source, progress={"epoch": 2})
    convert(tmp_path / "first", "middle" + suffix)
    convert(tmp_path / f"middle{suffix}")
    ss.load(tmp_path / "out", *target, progress=(progress := {}))
    for _, optimizer in (source, target):
        take_steps(optimizer, [4])
    assert_identical(state_of(target[1]), state_of(source[1]))
    assert progress == {"epoch": 2}


def test_tensors_saved_on_a_gpu(tmp_path, convert):
    """A GPU's file differs from a CPU's in the device that it names for each storage."""
    model, optimizer = trained()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "a")
    torch.serialization.register_package(0, lambda _: on_gpu and "cuda:7", lambda *_: None)
    on_gpu = True
    try:
        torch.save(torch.load(tmp_path / "a"), tmp_path / "gpu.pt")
    finally:
        on_gpu = None
    assert b"cuda:7" in zipfile.ZipFile(tmp_path / "gpu.pt").read("gpu/data.pkl")
    convert(tmp_path / "gpu.pt")
    assert_continues(tmp_path / "out", model, optimizer)


def test_lightning(tmp_path, convert):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, width=3):
            super().__init__()
            self.save_hyperparameters()
            self.layer = nn.Linear(width, 2)

        def training_step(self, batch):
            return self.layer(batch).square().sum()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(4, 3), batch_size=2))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    convert(tmp_path / "last.ckpt")

    optimizer = ss.AdamW((model := Module()).parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    ss.load(tmp_path / "out", model, optimizer, scheduler=scheduler, extra=(extra := {}))
    expected = state_of(trainer.optimizers[0])
    torch.testing.assert_close(state_of(optimizer), expected, rtol=0, atol=0, check_dtype=False)
    assert (scheduler.last_epoch, extra["global_step"]) == (2, 4)


def test_trainer(tmp_path, convert):
    from transformers import Trainer, TrainingArguments

    from tests.tiny_gpt2 import tiny_gpt2

    arguments = TrainingArguments(
        tmp_path, max_steps=2, use_cpu=True, report_to="none", disable_tqdm=True, weight_decay=0.1
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(9, (16, 4))]
    trainer = Trainer(source := tiny_gpt2(), arguments, train_dataset=rows)
    trainer.train()
    report = convert(tmp_path / "checkpoint-2")
    assert "do not keep its weights in order" in report["said"]
    assert_accounted_for(tmp_path / "checkpoint-2", report)
    assert "training_args.bin was left out" in report["said"]

    model = tiny_gpt2()
    twins = dict(zip(source.parameters(), model.parameters(), strict=True))
    groups = [[twins[p] for p in group["params"]] for group in trainer.optimizer.param_groups]
    optimizer = ss.AdamW([{"params": params} for params in groups])
    ss.load(tmp_path / "out", model, optimizer)
    assert_identical(model.state_dict(), source.state_dict())
    for theirs, ours in twins.items():
        assert_identical(
            optimizer.state[ours]["exp_avg"], trainer.optimizer.state[theirs]["exp_avg"]
        )

    source.save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 1
    assert "-of-" not in convert(tmp_path / "sharded")["said"]
    ss.load(tmp_path / "out", model := tiny_gpt2())
    assert_identical(model.state_dict(), source.state_dict())


def assert_accounted_for(folder, report):
    for file in folder.iterdir():
        assert file.stem in report["parts"] or file.stem in report["said"], file.name


def parts_of(path):
    checkpoint = Checkpoint(path)
    return {name: part.state for name, part in checkpoint.read(checkpoint.manifest.parts).items()}


class Tally:
    def __init__(self, total):
        self.total = torch.full((2,), total)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


@pytest.mark.parametrize("safetensors", [True, False])
def test_accelerates_folder_of_two_models_and_a_custom_object(tmp_path, convert, safetensors):
    from accelerate import Accelerator

    def make(kind):
        models = [nn.Linear(3, 2), nn.Linear(3, 2)]
        return [*models, *(kind(model.parameters()) for model in models)]

    accelerator, theirs, ours = Accelerator(cpu=True), make(torch.optim.AdamW), make(ss.AdamW)
    accelerator.prepare(*theirs)
    accelerator.register_for_checkpointing(Tally(7.0))
    take_steps(theirs[2], [0])
    take_steps(theirs[3], [1, 2])
    accelerator.save_state(tmp_path / "state", safe_serialization=safetensors)
    report = convert(tmp_path / "state")
    assert "left out" not in report["said"] and "random_states_0" in report["parts"]

    live = dict(zip(["model", "model_1", "optimizer", "optimizer_1"], ours, strict=True))
    ss.load(tmp_path / "out", **live, custom_checkpoint_0=(tally := Tally(0.0)))
    assert tally.total.tolist() == [7, 7]
    for loaded, saved in zip(ours[2:], theirs[2:], strict=True):
        torch.testing.assert_close(state_of(loaded), state_of(saved), check_dtype=False)


def test_pefts_folder_from_trainer(tmp_path, convert):
    import peft
    from transformers import Trainer, TrainingArguments

    from tests.tiny_gpt2 import tiny_gpt2

    def make():
        config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        return peft.get_peft_model(tiny_gpt2(), config)

    arguments = TrainingArguments(
        tmp_path, max_steps=2, use_cpu=True, report_to="none", disable_tqdm=True
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(9, (16, 4))]
    Trainer(source := make(), arguments, train_dataset=rows).train()
    report = convert(tmp_path / "checkpoint-2")
    assert "The model is what the source calls adapter_model" in report["said"]
    assert_accounted_for(tmp_path / "checkpoint-2", report)
    peft.set_peft_model_state_dict(model := make(), parts_of(tmp_path / "out")["model"])
    assert_identical(model.state_dict(), source.state_dict())


def test_odd_files_in_a_folder_are_named(tmp_path, convert):
    (folder := tmp_path / "in").mkdir()
    for name in ["model", "model-00001-of-00002", "ema"]:
        save_file({"weight": torch.ones(2)}, folder / f"{name}.safetensors")
    torch.save({"weight": torch.zeros(2)}, folder / "pytorch_model.bin")
    torch.save(MakesAFolder(tmp_path / "ran"), folder / "sampler.bin")
    others = [f"notes{number}.txt" for number in range(9)]
    for name in others:
        (folder / name).touch()
    (folder / "unet").mkdir()
    report = convert(folder)
    assert list(report["parts"]) == ["model", "ema"] and not (tmp_path / "ran").exists()
    for name in [*others, "unet/", "pytorch_model.bin", "sampler.bin", "model-00001-of-00002"]:
        assert name in report["said"]

    (tmp_path / "out" / "tokenizer.json").touch()
    assert "tokenizer.json" in convert(tmp_path / "out", "out.pt")["said"]


REAL = {"fc.weight": torch.full((2, 2), 1.0), "fc.bias": torch.full((2,), 2.0)}
MEAN = {"fc.weight": torch.full((2, 2), 3.0), "fc.bias": torch.full((2,), 4.0)}
TANGLES = {
    "a flag hides the averages": {"state": {"model": REAL, "ema": True}, "ema": MEAN},
    "and a list of them": {"state": {"model": REAL, "ema": 1}, "ema": {"all": [*MEAN.values()]}},
    "flat": REAL | {"ema": MEAN, "epoch": 3},
    "flat, with nested averages": REAL | {"ema": {"model": MEAN, "step": 5}},
    "a string": {"model": REAL | {"v": "1"}, "ema": {"model": MEAN, "step": 5}, "step": 100},
    "two usual keys": {"state_dict": MEAN, "model": REAL},
    "keys that collide": {"model": REAL, "a.b": MEAN["fc.bias"], "a_b": MEAN["fc.weight"]},
    "keywords of load": {"net": REAL, "path": MEAN, "model": "resnet"},
    "averages first": {"ema": {"model": MEAN}, "run": {"model": REAL}},
}


def values_in(state):
    if isinstance(state, dict | list):
        items = state.values() if isinstance(state, dict) else state
        return sorted(value for item in items for value in values_in(item))
    return [repr(state)]


@pytest.mark.parametrize("layout", TANGLES)
def test_the_real_weights_are_the_model_and_every_value_is_kept(tmp_path, convert, layout):
    assert convert(TANGLES[layout])["notes"]
    parts = parts_of(tmp_path / "out")
    assert_identical(parts["model"], REAL)
    assert values_in(parts) == values_in(TANGLES[layout])


@pytest.mark.parametrize(
    "content",
    [{"g": {"model": REAL}, "d": {"model": MEAN}}, {"weights": REAL | {"v": 1}, "ema": MEAN}],
)
def test_no_part_is_called_the_model_where_that_is_in_doubt(tmp_path, convert, content):
    assert "could be the model" in convert(content)["said"]
    parts = parts_of(tmp_path / "out")
    assert "model" not in parts and values_in(parts) == values_in(content)


def test_state_that_no_group_lists_is_kept_or_named(tmp_path, convert):
    packed = trained()[1].state_dict()
    packed["state"] |= {"k": torch.tensor([3]), 99: {"step": 1}}
    assert "state for 99 was left out" in convert(packed)["said"]
    convert(tmp_path / "out", "back.pt")
    assert torch.load(tmp_path / "back.pt")["optimizer"]["state"]["k"] == 3


def test_a_files_name_decides_nothing(tmp_path, convert):
    save_file(REAL, tmp_path / "weights.bin")
    torch.save(MEAN, tmp_path / "weights.safetensors")
    torch.save(REAL, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    for name, expected in [("weights.bin", REAL), ("weights.safetensors", MEAN), ("old.pt", REAL)]:
        convert(tmp_path / name)
        (file,) = (tmp_path / "out").glob("*.safetensors")
        assert_identical(load_file(file), prefixed("model/", expected))


def tar(path):
    with tarfile.open(path, "w") as archive:
        archive.add(__file__)


def truncated(path):
    torch.save(REAL, path)
    path.write_bytes(path.read_bytes()[:-99])


UNREADABLE = {
    "pickle protocol 4": lambda path: torch.save(
        MakesAFolder(path.with_name("ran")), path, pickle_protocol=4
    ),
    "pickle protocol 5": lambda path: torch.save(
        REAL, path, pickle_protocol=5, _use_new_zipfile_serialization=False
    ),
    "TorchScript": lambda path: torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).save(path),
    "plain pickle": lambda path: path.write_bytes(pickle.dumps(REAL)),
    "Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "zip archive": lambda path: zipfile.ZipFile(path, "w").close(),
    "tar archive": tar,
    "is truncated": truncated,
}


@pytest.mark.parametrize("reason", UNREADABLE)
def test_the_true_reason_for_what_cannot_be_read(tmp_path, convert, reason):
    UNREADABLE[reason](tmp_path / "in.pt")
    assert reason in convert(tmp_path / "in.pt", status=2)["error"]
    assert [path.name for path in tmp_path.iterdir()] == ["in.pt"]


# The vendor rounds its betas to float32, and adds eps elsewhere. These make neither matter.
ALIKE = {"betas": (0.75, 0.9375), "eps": 1e-12, "weight_decay": 0.1}
VENDOR_RUN = """
import sys, torch, cerebras.pytorch as cstorch
from tests.checkpoints.test_convert import ALIKE, trained
cstorch.backend("CPU")
model, optimizer = trained(cstorch.optim.AdamW, **ALIKE)
cstorch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, sys.argv[1])
"""


def test_a_cerebras_checkpoint_with_no_vendor_package_installed(tmp_path, convert):
    assert importlib.util.find_spec("cerebras") is None
    run(env_python("cerebras"), "-c", VENDOR_RUN, tmp_path / "vendor.mdl", cwd=tmp_path)
    assert "eps before the bias correction" in convert(tmp_path / "vendor.mdl")["said"]
    assert_continues(tmp_path / "out", *trained(**ALIKE))

    (tmp_path / "vendor.mdl").write_bytes((tmp_path / "vendor.mdl").read_bytes()[:-99])
    assert "vendor.mdl is truncated" in convert(tmp_path / "vendor.mdl", status=2)["error"]


def test_an_hdf5_file_cannot_point_outside_itself(tmp_path, convert):
    import h5py

    convert({"weight": torch.ones(2)}, "linked.mdl")
    convert({"weight": torch.ones(2)}, "other.mdl")
    with h5py.File(tmp_path / "linked.mdl", "a") as file:
        del file["model.weight"]
        file["model.weight"] = h5py.ExternalLink(tmp_path / "other.mdl", "model.weight")
    assert "is a link" in convert(tmp_path / "linked.mdl", status=2)["error"]


def test_ambiguities_are_explained(tmp_path, convert):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    optimizer = torch.optim.AdamW(model[1].parameters())
    take_steps(optimizer, [0])
    packed = optimizer.state_dict()
    del packed["param_groups"][0]["decoupled_weight_decay"]  # as torch before 2.6 saved it
    said = convert({"model": model.state_dict(), "optimizer": packed})["said"]
    assert "parameter 0 could be 0.weight or 1.weight" in said or "1.weight or 0.weight" in said
    assert "could be Adam or AdamW" in said
    ss.load(tmp_path / "out", model, ours := ss.AdamW(model[1].parameters()))
    assert_identical(state_of(ours)[0]["exp_avg"], state_of(optimizer)[0]["exp_avg"])
    for kind in (ss.SGD, torch.optim.SGD):
        with pytest.raises(ss.CheckpointError, match="another optimizer's state"):
            ss.load(tmp_path / "out", model, kind(model[1].parameters(), lr=1))
    assert "Adam's or AdamW's" in convert(tmp_path / "out", "out.mdl", status=2)["error"]

    report = convert({"generator": model.state_dict(), "critic": net().state_dict()})
    assert "Any of generator, critic could be the model" in report["said"]
    assert list(report["parts"]) == ["generator", "critic"]


def test_inferred_names_that_disagree_with_positions_that_fit_are_refused(tmp_path, convert):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    params = list(model.parameters())
    take_steps(optimizer := torch.optim.AdamW(params), range(2))
    convert({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    with pytest.raises(ss.CheckpointError, match="inferred from the model's order"):
        ss.load(tmp_path / "out", model, ss.AdamW(params[2:] + params[:2]))
    ss.load(tmp_path / "out", model, backwards := ss.AdamW(params[::-1]))  # only the names fit
    assert_identical(*(side.state[params[0]]["exp_avg"] for side in (backwards, optimizer)))


def test_arguments_and_numpy_numbers_come_along(tmp_path, convert):
    extras = {"args": argparse.Namespace(lr=0.1, out=tmp_path), "best": np.float64(0.5)}
    said = convert({"model": net().state_dict(), "dtype": torch.half, **extras})["said"]
    assert "dtype was left out" in said
    ss.load(tmp_path / "out", **(loaded := {"args": {}, "extra": {}}))
    assert loaded == {"args": {"lr": 0.1, "out": str(tmp_path)}, "extra": {"best": 0.5}}


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickled_code_is_named_and_never_run(tmp_path, convert):
    error = convert({"model": MakesAFolder(tmp_path / "ran")}, status=2)["error"]
    assert "pickled posix.mkdir" in error
    assert [path.name for path in tmp_path.iterdir()] == ["in.pt"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (nn.Linear(1, 1), "pickled torch.nn.modules.linear.Linear"),
        (torch.ones(1), "holds a Tensor, not a dict"),
        ({"epoch": 1}, "no model's or optimizer's state_dict, only: epoch"),
        ({"state": 1, "param_groups": [{}]}, "malformed state"),
    ],
    ids=["module", "tensor", "no state", "malformed"],
)
def test_what_is_no_checkpoint(convert, source, message):
    error = convert(source, status=2)["error"]
    assert message in error and "in.pt" in error


def test_bad_paths_lose_nothing(tmp_path, convert):
    (tmp_path / "mine.pt").write_text("notes")
    assert "left alone" in convert(net().state_dict(), "mine.pt", status=2)["error"]
    assert "left alone" in convert(net().state_dict(), ".", status=2)["error"]
    assert "is not a checkpoint of torch" in convert(tmp_path / "mine.pt", status=2)["error"]
    assert "does not exist" in convert(tmp_path / "absent", status=2)["error"]
    assert "Name the checkpoint's file" in convert(tmp_path, status=2)["error"]
    assert (tmp_path / "mine.pt").read_text() == "notes"
    assert not (tmp_path / "out").exists()
