import pytest

from samestep.processes.pool import RankPool


@pytest.fixture(scope="package")
def two_ranks():
    """Two processes in a gloo group, as torchrun would leave them."""
    with RankPool("cpu", 2) as pool:
        yield pool
