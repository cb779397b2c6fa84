"""The whole suite in both offline modes, and that the IR shows what it should."""

import pytest

from samestep.compat_tests.trials.observing import find_frozen, observe
from samestep.compat_tests.trials.trial import Trial
from tests.conformance.broken_optimizers import LazyState
from tests.conformance.powersgd import assert_powersgd_conforms
from tests.conformance.registering import registered
from tests.conformance.support_matrix import assert_conforms


@pytest.mark.parametrize("backend", ["cerebras:cpu", "cerebras:validate"])
def test_conforms(backend):
    assert_conforms(backend)


def frozen_in_lazy_state(backend):
    with registered(LazyState) as name:
        trial = Trial(name, ranks=1, float64=False, guarded=True)
        return find_frozen(backend, trial, observe(backend, trial).lowering)


def test_the_graph_check_catches_state_that_the_tracer_accepts(tracer):
    assert tracer.run(frozen_in_lazy_state) == [["trail of matrix_0", "trail of bias_0"]]


def test_an_outsiders_exchange_lowers_with_its_state_carried(tmp_path):
    assert_powersgd_conforms(tmp_path, "cerebras:validate", 1, "graphs")
