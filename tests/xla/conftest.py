import os

import pytest

os.environ["PJRT_DEVICE"] = "CPU"  # before torch_xla can look for a TPU


@pytest.fixture(scope="module")
def pool(pools):
    return pools("xla", 2)
