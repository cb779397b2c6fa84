"""Mends, stock models and whole loops, in the vendor's CPU mode and through its tracer."""

from functools import partial

import pytest

from benchmarks.models import OK, verdict
from samestep.processes.child import forked
from samestep.quirks.findings import CEREBRAS
from samestep.quirks.mends.table import MENDS
from tests.mend_cases import names_for, run_cases
from tests.wafer_loops import LOOPS, assert_verdict, refusal

NAMES = names_for(CEREBRAS)


def test_every_mend_lowers(tracer):
    assert tracer.run(run_cases, NAMES) == [set(NAMES)]
    assert tracer.run(frozen) == [0]


def frozen(backend):
    return backend.lowering.frozen


def test_every_mend_gives_the_results_of_plain_torch(cpu_mode):
    of_calls = {mend.name for mend in MENDS} & set(NAMES)
    assert cpu_mode.run(run_cases, NAMES) == [of_calls - {"autocast", "mixed-products"}]


def in_a_fork(backend, function, name):
    from samestep.backends.cerebras.foreign import leaving_no_debris

    with leaving_no_debris():
        return forked(partial(function, backend, name))  # a failure spoils the process


@pytest.mark.parametrize("family", ["llama:checkpointed", "mixtral", "modernbert"])
def test_a_stock_model_trains_and_lowers(cpu_mode, tracer, family):
    assert cpu_mode.run(verdict, family) == tracer.run(verdict, family) == [OK]


@pytest.mark.parametrize("name", LOOPS)
def test_the_tracer_refuses_the_loops_that_strict_does(tracer, name):
    assert_verdict(name, *tracer.run(in_a_fork, refusal, name))


def test_the_cpu_mode_refuses_only_what_it_cannot_run(cpu_mode):
    assert [name for name in LOOPS if cpu_mode.run(refusal, name) != [None]] == ["nested"]
