"""The pytest plugin behind the suite. It is loaded only on request, with `-p`.

A test that takes `backend` runs on every rank, in processes that the session keeps.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from samestep.backends.base import Backend, Capabilities
from samestep.backends.pool import RankPool

_LIMIT = 120  # seconds for one test


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--samestep-backend", default="cpu", help="the backend to judge")
    parser.addoption("--samestep-ranks", type=int, default=1, help="how many local ranks")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "needs(*capabilities): skip on a backend without them")


@pytest.fixture(scope="session")
def backend(pytestconfig: pytest.Config) -> Iterator[RankPool]:
    """In this process the pool of ranks. The test itself gets its rank's backend."""
    option = pytestconfig.getoption
    with RankPool(option("--samestep-backend"), option("--samestep-ranks")) as pool:
        yield pool


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    names = inspect.signature(pyfuncitem.obj).parameters
    if "backend" not in names:
        return None
    arguments: dict[str, Any] = {name: pyfuncitem.funcargs[name] for name in names}
    pool: RankPool = arguments.pop("backend")
    capabilities = pool.run(_capabilities, limit=_LIMIT)[0]
    for marker in pyfuncitem.iter_markers("needs"):
        if missing := [name for name in marker.args if not getattr(capabilities, name)]:
            pytest.skip(f"{pool.backend} declares that it lacks: {', '.join(missing)}")
    pool.run(_call, pyfuncitem.obj, arguments, limit=_LIMIT)
    return True


def _capabilities(backend: Backend) -> Capabilities:
    return backend.capabilities


def _call(backend: Backend, test: Callable[..., None], arguments: dict[str, Any]) -> None:
    test(backend=backend, **arguments)
