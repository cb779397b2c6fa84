"""The examples need only public names, and the one that records graphs gets that column."""

import ast
import runpy
from types import SimpleNamespace

import pytest

import samestep as ss
from samestep.compat_tests.runner.ranks import Ranks
from samestep.compat_tests.suite import test_graphs as graphs
from samestep.compat_tests.trials.trial import Trial
from tests.conformance.registering import registered
from tests.support import ROOT
from tests.surface import MODULES

EXAMPLES = ROOT / "examples"
PUBLIC = {module.__name__: module.__all__ for module in MODULES.values()}


def private_names(source):
    """What `source` takes from samestep that no public module exports, and private members."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            ours = (alias.name for alias in node.names if alias.name.startswith("samestep"))
            yield from (name for name in ours if name not in PUBLIC)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("samestep"):
            yield from (a.name for a in node.names if a.name not in PUBLIC.get(node.module, ()))
        elif isinstance(node, ast.Attribute) and not node.attr.startswith("__"):
            owner = ast.unparse(node.value)
            exported = MODULES[owner].__all__ if owner in MODULES else None
            unlisted = exported and node.attr not in exported and ast.unparse(node) not in MODULES
            if unlisted or (node.attr.startswith("_") and not owner.startswith("torch")):
                yield node.attr


def test_the_examples_use_only_public_names():
    found = {
        str(path.relative_to(ROOT)): names
        for path in EXAMPLES.rglob("*.py")
        if (names := list(private_names(path.read_text())))
    }
    assert not found
    planted = "import samestep.engine\nfrom samestep.backends import base\nss.state, backend._calls"
    assert set(private_names(planted)) == {"samestep.engine", "base", "state", "_calls"}


class Recompiles(ss.SGD):
    """Its Python number is another in each step."""

    calls = 0

    def step(self):
        self.calls += 1
        self.param_groups[0]["params"][0].grad.mul_(1 / self.calls)
        super().step()


class ReadsTheHost(ss.SGD):
    def step(self):
        if self.param_groups[0]["params"][0].grad.isfinite().all():
            super().step()


def check_graphs(optimizer, guarded=False):
    backend = runpy.run_path(EXAMPLES / "third_party/recording_backend.py")["RecordingBackend"]()
    pool = SimpleNamespace(ranks=1, run=lambda function, *args, limit: [function(backend, *args)])
    ranks = Ranks(pool, limit=60)
    assert ranks.facts.capabilities["graphs"]
    graphs.test_stable(ranks, Trial(optimizer, 1, True), guarded)


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("optimizer", ["adamw", "lars", "dgcsgd"])
def test_the_recording_backend_passes_the_graphs_column(optimizer, guarded):
    check_graphs(optimizer, guarded)


@pytest.mark.parametrize("fault, counter", [(Recompiles, "compilations"), (ReadsTheHost, "reads")])
def test_it_catches_an_optimizer_that_would_not_port(fault, counter):
    with registered(fault) as name, pytest.raises(AssertionError, match=counter):
        check_graphs(name)
