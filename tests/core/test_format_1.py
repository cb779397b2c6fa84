"""Format 1 is a promise: this fixture must load for ever, and must never be made again.

It is what `train(backend, 0, 3, save=FIXTURE)` wrote on two ranks.
"""

import hashlib
import json
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import samestep as ss
from tests.support import assert_agree, assert_identical, state_of

FIXTURE = Path(__file__).parent / "data" / "format-1"


def wave(shape, phase):
    """Values that no version of torch will draw differently."""
    return (torch.arange(torch.Size(shape).numel()) * 0.7 + phase).sin().view(shape)


def build(backend):
    model = nn.ModuleDict({"embedding": nn.Embedding(5, 4), "head": nn.Linear(4, 5)})
    model.head.weight = model.embedding.weight
    model.register_parameter("gain", nn.Parameter(torch.ones(4, dtype=torch.bfloat16)))
    for phase, param in enumerate(model.parameters()):
        param.data.copy_(wave(param.shape, phase))
    optimizer = ss.DGCSGD(
        backend.prepare(model).named_parameters(),
        lr=0.1,
        momentum=0.9,
        weight_decay=0.01,
        compress_ratio=0.1,
        warmup_epochs=2,
        backend=backend,
    )
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], gamma=0.5),
        "scaler": torch.amp.GradScaler("cpu"),
        "progress": {},
    }


def train(backend, first, last, load=None, save=None):
    objects = build(backend)
    optimizer = objects["optimizer"]
    if load:
        ss.load(load, **objects)
    else:
        optimizer.prune(0.25)
        optimizer.set_epoch(1)
    for step in range(first, last):
        for param in objects["model"].parameters():
            param.grad = wave(param.shape, 2 * step + backend.rank + 0.1).to(param.dtype)
        optimizer.step()
        objects["scheduler"].step()
    if save:
        objects["scaler"] = torch.amp.GradScaler("cpu", init_scale=512.0)
        objects["progress"] = {"rank": backend.rank, "best": (float("inf"), b"\x01"), 7: {"a"}}
        ss.save(save, **objects)
    return state_of(optimizer)


def test_the_fixture_is_untouched():
    digest = hashlib.sha256((FIXTURE / "manifest.json").read_bytes()).hexdigest()
    assert digest[:16] == "e9cf494e5c11b9c5"


def test_it_loads():
    objects = build(ss.get_backend("cpu"))
    with pytest.warns(UserWarning, match="progress differs between 2 ranks"):
        ss.load(FIXTURE, **objects)
    first, second, shared = (load_file(file) for file in sorted(FIXTURE.glob("*.safetensors")))
    model, optimizer = objects["model"], objects["optimizer"]
    for name, param in model.named_parameters():
        assert_identical(param.detach(), shared[f"model/{name}"])
        for slot, value in optimizer.state[param].items():
            if (key := f"optimizer/slots/{name}/{slot}") in shared:
                assert_identical(value, shared[key])
            else:
                assert not torch.equal(first[key], second[key])
                assert_agree(value, (first[key] + second[key]) / 2)
    tied = optimizer.state[model.head.weight]
    assert (int(tied["step"]), int((~tied["mask"]).sum())) == (3, 5)
    assert optimizer.state[model.gain]["remainder"].any()
    group = optimizer.param_groups[0]
    assert (group["lr"], group["epoch"], objects["scheduler"].last_epoch) == (0.05, 1, 3)
    assert objects["scaler"].get_scale() == 512
    assert objects["progress"] == {"rank": 0, "best": (float("inf"), b"\x01"), 7: {"a"}}


def check_as_the_specification_says(folder):
    """With the standard library alone. Returns the manifest."""
    data = (folder / "manifest.json").read_bytes()
    manifest = json.loads(data)
    blank = data.replace(manifest["crc32"].encode(), b"00000000", 1)
    assert zlib.crc32(blank) == int(manifest["crc32"], 16)
    for entry in manifest["files"]:
        data = (folder / entry["name"]).read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        assert (len(data), zlib.crc32(data[:end])) == (
            entry["size"],
            int(entry["header_crc32"], 16),
        )
        header = json.loads(data[8:end])
        checksums = header.pop("__metadata__")
        for key, tensor in header.items():
            start, stop = tensor["data_offsets"]
            assert zlib.crc32(data[end + start : end + stop]) == int(checksums[key], 16)
    return manifest


def test_what_is_written_today_is_still_format_1(tmp_path):
    train(ss.get_backend("cpu"), 0, 3, save=tmp_path)
    old, new = map(check_as_the_specification_says, (FIXTURE, tmp_path))
    assert (new["version"], list(new)) == (1, list(old))
    assert new["parts"]["model"] == old["parts"]["model"]
    (old_state,), (new_state,) = (content["parts"]["optimizer"]["states"] for content in (old, new))
    assert {**new_state, "groups": None} == {**old_state, "groups": None}
