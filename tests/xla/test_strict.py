"""strict's table and verdicts, against real XLA."""

import pytest

import samestep as ss
from samestep.quirks.operations import STATIC
from tests.checking import specimens
from tests.vendor_operations import GENERAL_EXAMPLES, check_a_sample, run_example

WITH_A_NUMBER = """
x+c x.sub(x,alpha=c) x*c x/c c-x x.addcmul(x,x,value=c) x.addcdiv(x,x,value=c) x.clamp(-c,c)
x.clamp_min(c) x.clamp_max(c) x.eq(c) x.ge(c) x.lt(c) x.fmod(c) x.remainder(c) x.lerp(w,c)
x.masked_fill(x>0,c) x.clone().fill_(c) torch.full_like(x,c) torch.where(x>0,x,c)
"""


@pytest.fixture
def xla():
    return ss.get_backend("xla")


def test_the_table_foresees_a_fresh_sample_of_the_census(xla, tmp_path):
    check_a_sample(xla, "xla", tmp_path / "log")


@pytest.mark.parametrize(("trouble", "example"), GENERAL_EXAMPLES, ids=str)
def test_what_holds_for_any_operator(xla, trouble, example):
    def fallbacks():
        return sum(n for name, n in xla.inspector.graph_counts().items() if "aten::" in name)

    before = fallbacks()
    try:
        run_example(xla, example)
        verdict = "slow" if fallbacks() > before else None
    except (RuntimeError, ValueError):
        verdict = "failing"
    assert verdict == trouble.verdicts.get("xla")


def test_only_the_static_operations_compile_for_a_new_number(xla):
    def compiles(example):
        run_example(xla, example, c=0.3)
        before = xla.inspector.graph_counts()["compilations"]
        run_example(xla, example, c=0.7)
        return xla.inspector.graph_counts()["compilations"] > before

    assert not compiles(f"torch.stack([{', '.join(WITH_A_NUMBER.split())}])")
    assert all(compiles(f"x.abs().{name}(c)") for name in STATIC)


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
