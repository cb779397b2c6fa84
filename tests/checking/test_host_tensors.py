"""strict takes the host's tensors that Cerebras does, and refuses the others."""

import pytest

from samestep.backends.registry import create_backend
from tests.host_tensors import BETWEEN_STEPS, CONSTANT, VARYING, is_refused


@pytest.mark.parametrize("name", CONSTANT | VARYING | BETWEEN_STEPS)
def test_only_what_varies_is_refused(name):
    assert is_refused(create_backend("strict"), name) == (name not in CONSTANT)


@pytest.mark.parametrize("name", CONSTANT | VARYING)
def test_so_it_is_in_an_ordinary_loop(name):
    assert is_refused(create_backend("strict"), name, marked=False) == (name not in CONSTANT)
