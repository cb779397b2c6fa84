"""What a release pickled opens whole, and goes on as that release went on."""

import pickle

import pytest
import torch

import samestep as ss
from tests.core.released_optimizers import AFTER, BEFORE, BUILDERS, DATA, advance, contents
from tests.core.released_results import results
from tests.core.released_runs import check_attributes, check_names
from tests.support import assert_agree, assert_identical

CASES = {
    f"{file.stem}-{name}": case | {"name": name}
    for file in sorted(DATA.glob("pickles-*.pkl"))
    for name, case in pickle.loads(file.read_bytes()).items()
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_pickled_optimizer_goes_on(case):
    optimizer = pickle.loads(case["pickle"])
    assert_identical(contents(optimizer), case["then"])
    optimizer = pickle.loads(pickle.dumps(optimizer))
    advance(optimizer, AFTER)
    assert_agree(contents(optimizer), case["later"])


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_state_dict_goes_on(case):
    optimizer = BUILDERS[case["name"]]()
    params = (param for group in optimizer.param_groups for param in group["params"])
    with torch.no_grad():
        for param, then in zip(params, case["then"], strict=True):
            param.copy_(then["weight"])
    optimizer.load_state_dict(pickle.loads(case["state_dict"]))
    advance(optimizer, AFTER)
    assert_agree(contents(optimizer), case["later"])
    check_attributes(pickle.loads(case["pickle"]), optimizer)


def test_a_missing_attribute_is_found():
    released = pickle.loads(CASES["pickles-0.2.0-lion"]["pickle"])
    today = BUILDERS["lion"]()
    today.state_store.newer = 1
    with pytest.raises(AssertionError, match=r"StateStore\.newer"):
        check_attributes(released, today)


def test_a_subclass_keeps_its_own_attributes():
    optimizer = pickle.loads(CASES["pickles-0.1.0-subclass"]["pickle"])
    assert (optimizer.backend, optimizer.config, optimizer.store) == ("mine", {"mine": 1}, ["mine"])


def test_a_port_keeps_its_class_and_its_attributes():
    edited, subclass, nadam = (
        pickle.loads(CASES[f"pickles-0.2.0-port-{name}"]["pickle"])
        for name in ("edited", "subclass", "nadam")
    )
    assert (edited.gain, edited.calls, subclass.log) == (0.25, len(BEFORE), ["built"])
    assert type(nadam) is ss.port(torch.optim.NAdam)


@pytest.mark.parametrize("file", sorted(DATA.glob("results-*.pkl")), ids=lambda file: file.stem)
def test_pickled_reports_and_errors_open(file):
    released, today = pickle.loads(file.read_bytes()), results()
    assert list(map(type, released)) == list(map(type, today))
    assert list(map(str, released[:-1])) == list(map(str, today[:-1]))
    assert_identical(released[-1].state_dict(), today[-1].state_dict())
    check_names(today)
