"""The whole conformance suite with every optimizer fused, on each environment's torch."""

from tests.support import samestep_json


def test_the_fused_path_conforms():
    results = samestep_json("conform", "--backend", "cpu", "--fused", timeout=2400)
    assert results["fused"] and results["passed"]
