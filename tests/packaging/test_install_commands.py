"""Every `pip install` that the manual or a message gives, resolved by pip as it is written."""

import json
import re
import shlex
import sys

import pytest

from tests.support import ROOT, env_python, run

FOLDERS = ("docs", "samestep", "examples", "benchmarks", "tools")
# These only say where a package goes, or would download torch to change nothing.
WITHOUT_EFFECT = re.compile(r"--force-reinstall|--upgrade|--target \S+")


def commands():
    """The arguments of each one."""
    files = [*ROOT.glob("*.md"), *(path for name in FOLDERS for path in (ROOT / name).rglob("*"))]
    texts = (path.read_text() for path in files if path.suffix in (".md", ".py", ".toml"))
    found = {line for text in texts for line in re.findall(r"pip3? install ([^`#\n]+)", text)}
    return [shlex.split(WITHOUT_EFFECT.sub("", command)) for command in sorted(found)]


def kind_of(arguments):
    """Commands of one kind can be resolved together."""
    kinds = ("--no-deps", "xla", "cerebras")
    return next((kind for kind in kinds if kind in " ".join(arguments)), "main")


def test_none_asks_an_index_for_samestep():
    assert not [arg for command in commands() for arg in command if re.match(r"samestep\b", arg)]


@pytest.mark.parametrize("kind", ["main", "xla", "cerebras", "--no-deps"])
def test_they_resolve(kind):
    arguments = {arg for command in commands() if kind_of(command) == kind for arg in command}
    python = env_python("main" if kind == "--no-deps" else kind)
    flags = ["--dry-run", "--quiet", "--report", "-", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "--python", python]
    done = run(*pip, "install", *flags, *sorted(arguments), cwd=ROOT, env={"WARM_STARTS": ""})
    assert "does not provide the extra" not in done.stderr
    # A vendor's command must lead to the versions that its tests ran on.
    packages = json.loads(done.stdout)["install"]
    replaced = {package["metadata"]["name"].replace("_", "-") for package in packages}
    assert not replaced & {"torch", "torch-xla", "cerebras-pytorch", "horovod"}
