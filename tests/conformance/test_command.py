"""`samestep conform` on bad input, and on backends that crash, hang or misdeclare."""

import json
import sys
from xml.etree import ElementTree

import pytest
import torch

from samestep.cli import main
from tests.support import ROOT, importing_from, run, samestep, use_awkward_tmpdir

ENTRY_POINTS = """
[samestep.backends]
unreliable = tests.conformance.broken_backends:Unreliable
crashes-at-start = tests.conformance.broken_backends:CrashesAtStart
crashes-on-import = crashes_on_import:Backend
stale = tests.conformance.broken_backends:ExpectsTheUnknown
missing = no_such_package:Backend

[samestep.optimizers]
wrong = tests.conformance.broken_optimizers:WrongFirstStep
unproven = tests.conformance.broken_optimizers:WithoutReference
unfusable = tests.conformance.broken_optimizers:RefusesFusing
uninstalled = no_such_package:Optimizer
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (metadata := folder / "faults-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: faults\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    (folder / "crashes_on_import.py").write_text("import os\nos._exit(7)\n")
    return folder


@pytest.fixture
def conform(site, monkeypatch, capfd):
    monkeypatch.syspath_prepend(site)

    def call(arguments, *more, status):
        assert main(["conform", *arguments.split(), *more, "--json"]) == status
        return json.loads(capfd.readouterr().out)

    return call


@pytest.fixture(scope="module")
def unreliable(site):
    """One run, in which each row meets another fate."""
    rows = "adagrad or lars or lion or muon or wrong or unproven or uninstalled"
    done = samestep(
        *("conform", "--backend", "unreliable", "-k", f"reference and ({rows})", "--timeout", 15),
        *("--json", "--junit", site / "out.xml", "--markdown", site / "out.md"),
        status=1,
        env=importing_from(site, ROOT),
    )
    results = json.loads(done.stdout)
    return results, {test["name"].partition("::weights")[2]: test for test in results["tests"]}


def test_a_crash_and_a_hang_are_failed_rows_and_the_others_still_come(unreliable):
    results, tests = unreliable
    verdicts = [results["matrix"][row]["reference"] for row in ("lars", "muon", "adagrad")]
    assert verdicts == ["fail", "pass*", "fail"]
    assert "had not finished after 15 s" in tests["[lars-float32]"]["message"]
    assert "Not run after reference::weights[lars-float32]" in tests["[lars-float16]"]["message"]
    assert "Rank 0 died" in tests["[adagrad-float32]"]["message"]
    assert "last words" in tests["[adagrad-float32]"]["details"]


def test_an_expected_failure_must_fail(unreliable):
    results, tests = unreliable
    assert results["matrix"]["wrong"] == {"reference": "xfail*"}
    assert tests["[wrong-float32]"]["message"] == "Known to be wrong."
    assert results["matrix"]["lion"] == {"reference": "fail"}
    assert tests["[lion-float32]"]["message"].startswith(
        "The test passed, but was expected to fail"
    )


def test_skips_and_missing_references_are_visible(unreliable, site):
    results, tests = unreliable
    assert tests["[muon-float64]"]["lacking"] == ["float64"]
    assert results["matrix"]["unproven"] == {"reference": "self*"}
    page = (site / "out.md").read_text()
    assert "self: the optimizer has no reference" in page
    assert "the backend lacks float64" in page


def test_an_optimizer_that_cannot_be_imported_is_a_failed_row(unreliable):
    assert "cannot be loaded" in unreliable[1]["[uninstalled-float32]"]["message"]


def test_junit_has_every_failure(unreliable, site):
    failed = ElementTree.parse(site / "out.xml").findall(".//failure/..")
    expected = [test["name"] for test in unreliable[0]["tests"] if test["status"] == "fail"]
    assert [case.get("name") for case in failed] == expected


def test_any_tmpdir_will_do(conform, tmp_path, monkeypatch):
    folder = use_awkward_tmpdir(tmp_path, monkeypatch)
    assert conform("--backend cpu --ranks 2 --optimizer lars -k resume", status=0)["passed"]
    assert not list(folder.glob("samestep-*"))


def test_fused_reaches_the_optimizer(conform):
    (test,) = conform("--backend cpu --optimizer unfusable -k guards --fused", status=1)["tests"]
    assert test["message"] == "RuntimeError: fused is True"


@pytest.mark.parametrize(
    ("backend", "message"),
    [("crashes-at-start", "did not start"), ("crashes-on-import", "exit status 7")],
)
def test_a_backend_that_never_starts_fails_with_no_evidence(conform, backend, message):
    results = conform(f"--backend {backend} -k reference", status=1)
    assert (results["passed"], results["evidence"]) == (False, "not-run")
    assert all(message in test["message"] for test in results["tests"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--ranks 0", "--ranks must be 1 or more"),
        ("--timeout nan", "--timeout must be above 0"),
        ("--junit no/such/folder.xml", "cannot be written"),
        ("--markdown .", "cannot be written"),
        ("--junit out --markdown out", "the same file"),
        ("--optimizer uninstalled", "cannot be loaded"),
        ("--backend cpu -k nothing_has_this_name", "No test matches"),
        ("--backend cpu -k (", "Wrong expression"),
        ("--backend missing", "Reinstall the package"),
        ("--backend stale", "no test has such a name"),
        (f"--backend cuda --ranks {torch.cuda.device_count() + 1}", "GPU"),
    ],
)
def test_bad_input_is_exit_2(conform, arguments, message):
    assert message in conform(arguments, status=2)["error"]


def test_a_skip_without_a_missing_capability_fails(tmp_path):
    (tmp_path / "test_lazy.py").write_text("import pytest\ndef test_it(): pytest.skip('hard')\n")
    plugin = "samestep.compat_tests.plugin"
    alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = run(sys.executable, "-m", "pytest", "-p", plugin, cwd=tmp_path, env=alone, status=1)
    assert "declares no missing capability" in done.stdout
