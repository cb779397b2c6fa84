"""strict's table and verdicts, against Cerebras's real tracer."""

import gc
import os

import pytest

import samestep as ss
from samestep.processes.child import forked
from tests.checking import specimens
from tests.vendor_operations import ROWS, run_examples


def verdict(backend, rows):
    def lower():
        try:
            run_examples(backend, rows)
        except ss.PortabilityError:
            return "frozen"
        except RuntimeError:
            return "error"
        return "frozen" if backend.lowering.frozen else "ok"

    return forked(lower)  # a failure spoils the process


def verdicts(backend):
    from samestep.backends.cerebras.foreign import leaving_no_debris

    run_examples(backend, ROWS[:1])  # loads, once, what each fork would
    gc.freeze()  # and spares each a collection
    with leaving_no_debris():
        allowed = [row for row in ROWS if row.cerebras == "ok"]
        together = verdict(backend, allowed) == "ok"
        alone = [row for row in ROWS if not (together and row.cerebras == "ok")]
        return {row.key: (row.cerebras, verdict(backend, [row])) for row in alone}


def test_the_table_says_what_the_tracer_does(tracer):
    (found,) = tracer.run(verdicts)
    assert {key: pair for key, pair in found.items() if pair[0] != pair[1]} == {}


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
