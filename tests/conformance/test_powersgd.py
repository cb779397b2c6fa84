"""An outsider's exchange of two rounds."""

import pytest

from samestep.compat_tests.workloads.digits import make_net
from tests.conformance.powersgd import assert_powersgd_conforms, with_powersgd


@pytest.mark.parametrize("backend", ["cpu", "horovod"])
def test_it_conforms(backend, tmp_path):
    assert_powersgd_conforms(tmp_path, backend, 2, "reference", "guards", "replicas", "resume")


def test_it_learns_the_digits_from_few_bytes(tmp_path):
    report = with_powersgd(tmp_path, "train", "--ranks", 2)
    weights = sum(param.numel() for param in make_net(0).parameters())
    assert report["accuracy"] >= 0.95
    assert report["bytes_sent"] < len(report["losses"]) * 4 * weights / 5
