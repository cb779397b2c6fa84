"""strict's table and verdicts, against Cerebras's real tracer."""

import os
import sys
from functools import partial

import pytest

import samestep as ss
from samestep.processes.child import forked
from tests.checking import specimens
from tests.support import ROOT, importing_from, run
from tests.vendor_operations import GENERAL_EXAMPLES, run_example


def refusals(backend):
    from samestep.backends.cerebras.foreign import leaving_no_debris

    def is_refused(example):
        try:
            run_example(backend, example)
        except RuntimeError:
            return True
        return False

    with leaving_no_debris():  # a failure spoils the process
        return [forked(partial(is_refused, example)) for _, example in GENERAL_EXAMPLES]


def test_what_holds_for_any_operator(tracer):
    expected = ["cerebras" in trouble.verdicts for trouble, _ in GENERAL_EXAMPLES]
    assert tracer.run(refusals) == [expected]


AUDIT = """
import pathlib
from tests.vendor_operations import asking, check_a_sample
check_a_sample(asking.start("cerebras"), "cerebras", pathlib.Path("log"))
"""


def test_the_table_foresees_a_fresh_sample_of_the_census(tmp_path):
    run(sys.executable, "-c", AUDIT, cwd=tmp_path, env=importing_from(ROOT))


def checked(backend, target, folder):
    home = os.getcwd()
    os.chdir(folder)
    try:
        return ss.check(target, backend=backend.name)
    finally:
        os.chdir(home)


@pytest.mark.parametrize(
    "specimen", [specimens.SquareRoot, specimens.Strided, specimens.Mode, specimens.Lazy]
)
def test_check_on_the_tracer_names_the_line(tracer, tmp_path, specimen):
    (report,) = tracer.run(checked, specimen, tmp_path)
    assert {(found.line, found.kind) for found in report.findings} == specimens.marks(specimen)
    assert {found.file for found in report.findings} == {specimens.__file__}
    assert not list(tmp_path.iterdir()), "the vendor's graph dump was left behind"


@pytest.mark.parametrize(
    ("target", "kinds"),
    [
        (specimens.Counter, ["python-state"]),
        (specimens.HostNoise, ["host-tensor"]),
        (specimens.Sound, []),  # after failures, in the same process
        ("cerebras.pytorch.optim:AdamW", []),
        (ss.AdamW, []),
    ],
)
def test_check_reads_the_ir_and_not_just_the_exit(tracer, tmp_path, target, kinds):
    (report,) = tracer.run(checked, target, tmp_path)
    assert (report.evidence, [found.kind for found in report.findings]) == ("lowered", kinds)
