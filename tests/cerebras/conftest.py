"""The vendor allows one backend in a process, so each mode has a process of its own."""

import pytest

from samestep.processes.pool import RankPool


@pytest.fixture(scope="package")
def cpu_mode():
    with RankPool("cerebras:cpu", 1) as pool:
        yield pool


@pytest.fixture(scope="package")
def tracer():
    with RankPool("cerebras:validate", 1) as pool:
        yield pool
