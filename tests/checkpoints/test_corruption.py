"""Whatever is done to a manifest, loading either works or gives a clear error."""

import copy
import json
import warnings
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import samestep as ss
from samestep.checkpoint.format import manifest
from samestep.cli import inspect
from samestep.cli.output import Output
from tests.support import assert_identical, state_of, take_steps

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def objects(steps):
    torch.manual_seed(steps)
    model = nn.Linear(3, 2)
    optimizer = ss.DGCSGD(model.parameters(), 0.1, 0.9, compress_ratio=0.5)
    optimizer.prune(0.3)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])
    take_steps(optimizer, range(steps))
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "notes": {"at": steps}}


def snapshot(live):
    plain = [live["schedule"].state_dict(), live["notes"], live["optimizer"].param_groups[0]["lr"]]
    return state_of(live["optimizer"]), copy.deepcopy(plain)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "run"
    ss.save(path, **objects(2))
    return path, (path / "manifest.json").read_bytes()


def refusal(path, data):
    """The error from loading with `data` as the manifest, or None."""
    (path / "manifest.json").write_bytes(data)
    live = objects(1)
    tensors, plain = snapshot(live)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ss.load(path, **live)
    except ss.CheckpointError as error:
        assert str(path) in str(error) and len(str(error)) < 1000
        assert_identical(snapshot(live)[0], tensors)
        assert snapshot(live)[1] == plain
        return str(error)
    return None


@seeded
@given(place=st.floats(0, 1), removed=st.integers(0, 40), inserted=st.binary(max_size=4))
def test_any_change_of_bytes_is_noticed(saved, place, removed, inserted):
    path, data = saved
    start = int(place * len(data))
    changed = data[:start] + inserted + data[start + removed :]
    assert (refusal(path, changed) is None) == (changed == data)


def places(node):
    """(container, key) for every value in a JSON tree."""
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


REMOVE = object()
TAGS = ["$tensor", "$residual", "$array", "$float", "$bytes", "$tuple", "$set", "$dict", "$counter"]
WORDS = ["", "model/bias", "model/weight", "optimizer/slots/weight/velocity", "module", "bias"]
values = st.recursive(
    st.sampled_from([None, True, 0, -1, 2, 2**31, 10**400, 0.5, float("nan"), *WORDS]),
    lambda inner: st.lists(inner, max_size=2)
    | st.dictionaries(st.sampled_from([*TAGS, "step"]), inner, max_size=1),
    max_leaves=3,
)


@settings(seeded, max_examples=400)
@given(random=st.randoms(use_true_random=True), value=st.just(REMOVE) | values)
def test_a_wrong_manifest_with_a_right_checksum(saved, random, value):
    path, data = saved
    content = json.loads(data)
    holder, key = random.choice(list(places(content)))
    if value is REMOVE:
        del holder[key]
    else:
        holder[key] = value
    error = refusal(path, manifest.sign(json.dumps(content).encode()))
    with Output(as_json=True) as output:
        try:
            assert inspect.run(Namespace(path=path), output) == 0 or error is not None
        except ss.CheckpointError:
            assert error is not None


@pytest.mark.parametrize("name", ["../{}", "{folder}/../{}", "inner/{}", "{}\n"])
def test_a_manifest_cannot_point_outside_its_folder(saved, name):
    path, data = saved
    content = json.loads(data)
    entry = content["files"][0]
    elsewhere = name.format(entry["name"], folder=path)
    (path / "inner").mkdir(exist_ok=True)
    Path(path, elsewhere).write_bytes((path / entry["name"]).read_bytes())
    entry["name"] = elsewhere
    error = refusal(path, manifest.sign(json.dumps(content).encode()))
    assert "is not the name of a file inside the checkpoint" in error


def test_brackets_in_text_are_no_nesting(tmp_path):
    notes = {"text": '\\"[{' * 100 + "\\"}
    ss.save(tmp_path, notes=notes)
    ss.load(tmp_path, notes=(loaded := {}))
    assert loaded == notes
