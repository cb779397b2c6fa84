"""`samestep convert` on what each version of torch.distributed.checkpoint writes."""

import json
import os
import pickle
import shutil
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import samestep as ss
from samestep.checkpoint.convert.conversion import convert
from samestep.cli import main
from tests.support import assert_agree, assert_identical, take_steps

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def build(kind=torch.optim.AdamW, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[3].weight = model[2].weight
    groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (2, 1)]
    groups[1]["weight_decay"] = 0.3
    return model, kind(groups, lr=0.01)


def by_name(model, optimizer, **options):
    state = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return dict(zip(("model", "optim"), state, strict=True))


class App:
    def __init__(self, *objects):
        self.state_dict = partial(by_name, *objects)

    def load_state_dict(self, state):
        raise NotImplementedError


def weights_at_the_top(model, optimizer):
    state = by_name(model, optimizer, flatten_optimizer_state_dict=True)
    return state["model"] | {"optimizer": state["optim"]}


FORMS = [
    by_name,
    partial(by_name, flatten_optimizer_state_dict=True),
    weights_at_the_top,
    lambda model, optimizer: {"app": App(model, optimizer), "epoch": 3},
    lambda model, optimizer: {"model": model, "optimizer": optimizer},
]


@pytest.fixture
def saved(tmp_path):
    dcp.save(by_name(*build()), checkpoint_id=tmp_path / "dcp")
    return tmp_path / "dcp"


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
@pytest.mark.parametrize("form", FORMS)
def test_a_run_goes_on_as_torchs_does(tmp_path, name, form):
    model, theirs = build(getattr(torch.optim, name))
    take_steps(theirs, range(3))
    theirs.zero_grad()
    dcp.save(form(model, theirs), checkpoint_id=tmp_path / "dcp")
    convert(tmp_path / "dcp", tmp_path / "run", "samestep")
    twin, ours = build(getattr(ss, name), seed=1)
    ss.load(tmp_path / "run", model=twin, optimizer=ours)
    for optimizer in (theirs, ours):
        take_steps(optimizer, range(3, 6))
    assert_agree(twin.state_dict(), model.state_dict())


def test_a_model_alone_goes_to_a_torch_file(tmp_path):
    state = build()[0].bfloat16().state_dict()
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    convert(tmp_path / "dcp", tmp_path / "run.pt", "torch")
    assert_identical(torch.load(tmp_path / "run.pt", weights_only=True), {"model": dict(state)})


def test_accelerates_subfolders_and_a_scheduler(tmp_path):
    model, theirs = build()
    take_steps(theirs, range(2))
    scheduler = torch.optim.lr_scheduler.MultiStepLR(theirs, [1])
    state = by_name(model, theirs)
    dcp.save({"model": state["model"]}, checkpoint_id=tmp_path / "in/pytorch_model_fsdp_0")
    dcp.save({"optimizer": state["optim"]}, checkpoint_id=tmp_path / "in/optimizer_0")
    assert convert(tmp_path / "in", tmp_path / "a", "samestep").parts.keys() == {
        "model",
        "optimizer",
    }
    dcp.save({"model": model, "scheduler": scheduler}, checkpoint_id=tmp_path / "dcp")
    convert(tmp_path / "dcp", tmp_path / "b", "samestep")
    twin, ours = build(ss.AdamW)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(ours, [7])
    ss.load(tmp_path / "a", model=twin, optimizer=ours)
    ss.load(tmp_path / "b", scheduler=scheduler)
    take_steps(ours, [0])
    scheduler.step()
    assert ours.param_groups[0]["lr"] == pytest.approx(0.001)


def test_load_and_inspect_name_convert(saved, capsys):
    with pytest.raises(ValueError, match="samestep convert"):
        ss.load(saved, model=build()[0])
    assert main(["inspect", str(saved), "--json"]) == 0
    assert "samestep convert" in json.loads(capsys.readouterr().out)["notes"][-1]


def halve(file):
    os.truncate(file, file.stat().st_size // 2)


def alter_a_weight(file):
    weight = build()[0][0].weight.detach().numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(weight, weight[::-1]))


@pytest.mark.parametrize(
    ("name", "harm", "words"),
    [
        (".metadata", os.remove, "has no .metadata"),
        (".metadata", halve, "metadata is truncated"),
        ("__0_0.distcp", os.remove, "distcp is missing"),
        ("__0_0.distcp", halve, "distcp is truncated"),
        ("__0_0.distcp", alter_a_weight, r"model.0.weight in .*CRC"),
    ],
)
def test_damage_is_named_and_nothing_is_written(saved, name, harm, words):
    harm(saved / name)
    with pytest.raises(ValueError, match=words):
        convert(saved, saved.parent / "run", "samestep")
    assert os.listdir(saved.parent) == ["dcp"]


def test_no_pickled_code_runs(saved):
    class Removal:
        def __reduce__(self):
            return shutil.rmtree, (str(saved),)

    dcp.save({"model": build()[0], "odd": Removal()}, checkpoint_id=saved.parent / "other")
    notes = convert(saved.parent / "other", saved.parent / "a", "samestep").notes
    assert any("odd was left out" in note for note in notes)
    (saved / ".metadata").write_bytes(pickle.dumps(Removal()))
    with pytest.raises(ValueError, match=r"pickled shutil\.rmtree"):
        convert(saved, saved.parent / "b", "samestep")
    assert saved.exists()
