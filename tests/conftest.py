"""Starting a process costs more than most tests do. So ranks are shared, and start warm."""

import gc
import os
import sys
import tempfile

import pytest

from samestep.processes.pool import RankPool
from tests.support import ROOT, importing_from


def pytest_configure(config):
    """Have new Pythons fork from one that has imported torch, unless WARM_STARTS is set empty."""
    if sys.platform == "linux" and "WARM_STARTS" not in os.environ:
        sockets = tempfile.TemporaryDirectory(prefix="samestep-warm-", dir="/tmp")
        config.add_cleanup(sockets.cleanup)
        os.environ["WARM_STARTS"] = sockets.name
        os.environ.update(importing_from(ROOT / "tests" / "warm"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that the tests have imported
    gc.set_threshold(20_000)


@pytest.fixture
def cold(monkeypatch):
    """For a test of how processes start and end: its own are ordinary ones."""
    monkeypatch.setenv("WARM_STARTS", "")


@pytest.fixture(scope="session")
def _open_pools():
    open_pools = {}
    yield open_pools
    for pool in open_pools.values():
        pool.close()


@pytest.fixture(scope="session")
def pools(_open_pools):
    """`pools(backend_name, ranks)` is a `RankPool`. It starts on demand, and anew after a failure.

    Other tests use the same processes, so put back any global setting that you change.
    """

    def shared_pool(name, ranks):
        if (name, ranks) not in _open_pools:
            _open_pools[name, ranks] = RankPool(name, ranks, timeout=60)
        return _open_pools[name, ranks]

    return shared_pool


@pytest.fixture(scope="module", autouse=True)
def _no_idle_horovod(_open_pools):
    """Horovod's ranks poll each other even when they have nothing to do."""
    yield
    for pool in _open_pools.values():
        if pool.backend == "horovod":
            pool.close()


@pytest.fixture(scope="module", params=["cpu", "horovod"])
def pool(request, pools):
    """Where an `on_ranks` test runs. A folder or a module may override it."""
    return pools(request.param, 2)
