"""A wheel, an sdist and a git URL, each installed with no extras, away from the checkout."""

import json
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import samestep as ss
from tests.support import ROOT, run

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return {"sdist": next(folder.glob("*.tar.gz")), "wheel": next(folder.glob("*.whl"))}


def needed_by(distribution, found):
    """Add to `found` all that pip would install for `distribution`, given no extras."""
    for requirement in map(Requirement, distribution.requires or []):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            dependency = metadata.distribution(requirement.name)
            assert requirement.specifier.contains(dependency.version, prereleases=True)
            if dependency.name not in found:
                found[dependency.name] = dependency
                needed_by(dependency, found)
    return found


def install(source, home):
    """Make an environment that has `source`, what its metadata asks for, and nothing else.

    The dependencies are links into this environment, which spares a download of torch.
    """
    venv.create(home, symlinks=True)
    run(*PIP, "--python", home / "bin" / "python", "install", "--no-deps", source, cwd=home)
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": home}))
    (installed,) = metadata.distributions(path=[str(packages)])
    link_dependencies(installed, packages)


def link_dependencies(distribution, packages):
    for dependency in needed_by(distribution, {}).values():
        for name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(dependency.locate_file(name))


WHAT_IT_SEES = """
import importlib.util, json
names = "samestep tests horovod h5py hdf5plugin transformers hypothesis xdist matplotlib".split()
print(json.dumps({n: spec.origin for n in names if (spec := importlib.util.find_spec(n))}))
"""


@pytest.mark.parametrize(
    ("kind", "checks"),
    [
        ("wheel", ["--optimizer", "lars"]),
        ("sdist", ["-k", "trajector"]),
        ("git", ["-k", "trajector"]),
    ],
)
def test_it_installs_trains_and_conforms(built, tmp_path, kind, checks):
    home, elsewhere = tmp_path / "environment", tmp_path / "work"
    elsewhere.mkdir()
    install(f"git+{ROOT.as_uri()}" if kind == "git" else built[kind], home)

    def output_of(command, *arguments):
        how = {"cwd": elsewhere, "env": {"PYTHONPATH": ""}, "timeout": 1500}
        return run(home / "bin" / command, *arguments, **how).stdout

    seen = json.loads(output_of("python", "-c", WHAT_IT_SEES))
    assert list(seen) == ["samestep"] and Path(seen["samestep"]).is_relative_to(home)

    losses = json.loads(output_of("samestep", "train", "--steps", 40, "--json"))["losses"]
    assert losses[-1] < losses[0] / 2

    report = json.loads(output_of("samestep", "conform", "--backend", "strict", "--json", *checks))
    assert report["passed"] and report["evidence"] == "emulated"
    assert not list(elsewhere.iterdir())


def test_the_wheel_holds_the_package_with_its_types_and_data(built):
    with zipfile.ZipFile(built["wheel"]) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    files = (path for path in (ROOT / "samestep").rglob("*") if path.is_file())
    assert shipped == {path.relative_to(ROOT).as_posix() for path in files if path.suffix != ".pyc"}
    data = "samestep/compat_tests/data"
    assert {"samestep/py.typed", f"{data}/digits.csv.gz", f"{data}/trajectories.json"} <= shipped
    assert built["wheel"].name == f"samestep-{ss.__version__}-py3-none-any.whl"
