"""Operators that the vendor alone gets wrong or refuses, through its real tracer."""

import torch

from tests.support import samestep_json

REWRITTEN = """
cdist diagonal expm1 index_add index_put log1p masked_scatter norm.inf searchsorted tile triu
nn.functional.adaptive_avg_pool2d nn.functional.batch_norm nn.functional.binary_cross_entropy
""".split()  # noqa: SIM905


def test_a_sample_of_the_census():
    command = "conform", "--backend", "cerebras:validate", "--operations", *REWRITTEN
    census = samestep_json(*command, "nonzero", "fft.rfft", status=1)
    verdicts = {result["operator"]: result["verdict"] for result in census["results"]}
    refused = {"nonzero": "dynamic", "fft.rfft": "failing"}
    assert verdicts == dict.fromkeys(REWRITTEN, "lowers") | refused


def rewrites_used(backend):
    for x in backend.batches([torch.ones(300, 300)], steps=1):
        backend.step(lambda x: x.bfloat16().triu(1) + x.log1p())(x)
    return backend.mends_used


def test_ours_take_the_place_of_the_vendors_inexact_decompositions(tracer):
    assert tracer.run(rewrites_used)[0] >= {"triangles", "near-zero"}
