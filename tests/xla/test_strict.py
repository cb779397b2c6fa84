"""strict's table and verdicts, against real XLA."""

import pytest
import torch

import samestep as ss
from tests.checking import specimens
from tests.vendor_operations import ROWS, Examples, operands, run_examples

RANDOM = ("rand", "normal", "uniform", "bernoulli", "multinomial")


@pytest.fixture
def xla():
    return ss.get_backend("xla")


def having(verdict):
    return [row for row in ROWS if row.xla == verdict]


def compilations(xla):
    return xla.inspector.graph_counts()["compilations"]


def stops(xla, rows):
    """How often XLA's counters say that it left the device, while it recorded these."""
    model = xla.prepare(Examples(rows))
    (batch,) = xla.batches(operands)
    before = sum(xla.inspector.graph_counts().values())
    model.forward(batch)  # past the hooks that would mend it
    return sum(xla.inspector.graph_counts().values()) - before


def wrong(xla, rows):
    results = zip(rows, run_examples(xla, rows), Examples(rows)(operands()[0]), strict=True)
    return [
        row.key
        for row, ours, right in results
        if not row.key.startswith(RANDOM)
        and not torch.allclose(ours, right, rtol=1e-3, atol=1e-4, equal_nan=True)
    ]


def test_what_the_table_allows_stays_on_the_device(xla):
    assert [row.key for row in having("ok") + having("static") if stops(xla, [row])] == []


def test_what_the_table_allows_is_right(xla):
    assert wrong(xla, having("ok") + having("static") + having("cpu")) == []


def test_what_the_table_sends_to_the_cpu_still_goes_there(xla):
    assert [row.key for row in having("cpu") if not stops(xla, [row])] == []


def test_only_the_static_operations_compile_for_a_new_number(xla):
    def compiles(rows):
        run_examples(xla, rows, c=0.3)
        before = compilations(xla)
        run_examples(xla, rows, c=0.7)
        return compilations(xla) > before

    with_a_number = [
        row for row in having("ok") if "c" in compile(row.example, "", "eval").co_names
    ]
    assert not compiles(with_a_number)
    assert all(compiles([row]) for row in having("static"))


@pytest.mark.parametrize(
    ("specimen", "kinds"),
    [
        (specimens.Sound, set()),
        (specimens.SquareRoot, {"host-read"}),
        (specimens.Mode, {"operation"}),
        (specimens.Exponent, {"recompile"}),
    ],
)
def test_check_on_xla_finds_what_strict_finds(xla, specimen, kinds):
    real, emulated = ss.check(specimen, backend="xla"), ss.check(specimen, vendors=["xla"])
    assert real.evidence == "vendor-cpu"
    assert {f.kind for f in real.findings} == {f.kind for f in emulated.findings} == kinds
    if "recompile" not in kinds:  # XLA's counters do not say which line that is for
        assert {(f.line, f.kind) for f in real.findings} == specimens.marks(specimen)
