"""Our wheel and the third-party example, installed into a folder and run from another."""

import json
import os
import shutil
import sys
from xml.etree import ElementTree

import pytest

from tests.support import ROOT, importing_from, run


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    example = shutil.copytree(ROOT / "examples" / "third_party", folder / "source")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    run(
        sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", ROOT, example
    )
    return folder / "site"


def conform(site, cwd, *arguments, **env):
    env |= importing_from(site)
    return run(sys.executable, site / "bin" / "samestep", "conform", *arguments, cwd=cwd, env=env)


def test_the_wheel_is_what_runs(site, tmp_path):
    where = "from importlib.util import find_spec; print(find_spec('samestep').origin)"
    done = run(sys.executable, "-c", where, cwd=tmp_path, env=importing_from(site))
    assert done.stdout.startswith(str(site))


def test_the_plugin_never_joins_a_users_tests(site, pytestconfig):
    assert "pytest11" not in next(site.glob("samestep-*/entry_points.txt")).read_text()
    assert pytestconfig.getoption("--samestep-backend", None) is None


def test_the_example_backend_conforms_whatever_the_users_pytest_settings(site, tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag\n")
    (tmp_path / "conftest.py").write_text("raise SystemExit('conftest.py was loaded')\n")
    (site / "conftest.py").write_text("raise SystemExit('conftest.py was loaded')\n")
    done = conform(
        site,
        tmp_path,
        *("--backend", "folder", "--ranks", 2, "--junit", "out.xml", "--markdown", "out.md"),
        *("-k", "collectives or tensors or runner or qhm or vote"),
        PYTEST_ADDOPTS="--no-such-flag",
        PYTEST_PLUGINS="no_such_plugin",
        COLUMNS="200",
    )
    assert sorted(os.listdir(tmp_path)) == ["conftest.py", "out.md", "out.xml", "pytest.ini"]

    rows = {words[0]: words[1:] for words in map(str.split, done.stdout.splitlines()) if words}
    assert set(rows["folder"]) == {"pass"}
    qhm = dict(zip(rows["optimizer"], rows["qhm"], strict=True))
    assert (qhm["reference"], qhm["replicas"], qhm["graphs"]) == ("pass", "pass", "skip")
    assert rows["evidence"][0] == "hardware:"
    assert f"| qhm | {' | '.join(rows['qhm'])} |" in (tmp_path / "out.md").read_text()
    suite = ElementTree.parse(tmp_path / "out.xml").find("testsuite")
    assert (suite.get("failures"), int(suite.get("tests"))) == ("0", len(suite.findall("testcase")))


def test_the_example_optimizer_conforms_on_strict(site, tmp_path):
    done = conform(site, tmp_path, "--backend", "strict", "--optimizer", "qhm", "--json")
    results = json.loads(done.stdout)
    assert (list(results["matrix"]), results["evidence"]) == (["qhm"], "emulated")
    assert results["matrix"]["qhm"]["graphs"] == "pass"
    assert results["matrix"]["qhm"]["reference"] == "pass*"
