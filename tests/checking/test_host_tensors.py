"""strict takes the host's tensors that Cerebras does, and refuses the others."""

import pytest

from samestep.backends.registry import create_backend
from tests.host_tensors import BETWEEN_STEPS, CONSTANT, VARYING, is_refused


@pytest.mark.parametrize("name", CONSTANT | VARYING | BETWEEN_STEPS)
def test_only_what_varies_is_refused(name):
    assert is_refused(create_backend("strict"), name) == (name not in CONSTANT)
