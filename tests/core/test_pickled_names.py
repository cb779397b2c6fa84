"""Whatever a pickle names is a stored format, so a new name is a decision and an old one stays."""

import pkgutil
import sys

import pytest

import samestep as ss
from tests.core.released_optimizers import BEFORE, BUILDERS, advance
from tests.core.released_runs import PICKLED_NAMES, check_names, check_names_in_a_run
from tests.support import run

VENDORS = tuple(f"samestep.backends.{name}" for name in ("horovod", "xla", "cerebras"))


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_an_optimizer_names_only_what_is_listed(build):
    optimizer = build()
    advance(optimizer, BEFORE)
    check_names([optimizer, optimizer.state_dict()])


@pytest.mark.parametrize("name", ["cpu", "strict"])
def test_a_run_names_only_what_is_listed(name):
    check_names_in_a_run(ss.get_backend(name))


def test_a_name_that_is_not_listed_is_found():
    with pytest.raises(AssertionError, match=":launch"):
        check_names(ss.launch)


def test_what_is_listed_is_there():
    names = [name for name in PICKLED_NAMES if not name.startswith(VENDORS)]
    assert all(callable(pkgutil.resolve_name(name)) for name in names)


def test_a_deleted_module_can_be_the_first_import_and_no_vendor_comes_with_it():
    code = """
import pickle, sys
assert pickle.loads(b"csamestep.backends.drift\\nDriftWatch\\n(NtR.") is None
assert not {"horovod", "torch_xla", "cerebras.pytorch"} & set(sys.modules)
"""
    run(sys.executable, "-c", code)


def test_an_old_module_has_only_the_names_that_moved():
    with pytest.raises(AttributeError, match=r"'samestep\.backends\.drift' has no attribute 'x'"):
        pkgutil.resolve_name("samestep.backends.drift:x")
