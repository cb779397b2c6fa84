"""Operators that the vendor alone gets wrong or refuses, through its real tracer."""

import torch

from samestep.processes.child import forked
from tests.rewrite_cases import CASES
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


REFUSED = {
    "a write through unfold",
    "a write to a diagonal",
    "a scalar squeezed",
    "a spectrum",
    "a range of doubles",
    "rarer ones in half precision",
}


def lowers(backend, names):
    def lower():
        model = backend.prepare(torch.nn.Linear(5, 5))

        @backend.step
        def step(x):
            results = [CASES[name](model(x).float()).float().sum() for name in names]
            sum(results, model(x).sum()).backward()
            return results, model.weight.grad

        for x in backend.batches([torch.ones(4, 6, 5)], steps=1):
            step(x)
        return not backend.lowering.frozen

    return forked(lower)  # a failure spoils the process


def test_the_calls_that_op_db_lacks_lower_too(tracer):
    assert tracer.run(lowers, sorted(CASES.keys() - REFUSED)) == [True]


def traced_facts(backend):
    model, facts = backend.prepare(torch.nn.Linear(2, 2)), []

    @backend.step
    def step(x):
        (model(x).detach() @ model.weight.detach() + model.bias).sum().backward()
        facts.extend([model.weight.grad is None, model.weight.to(x.device, torch.bfloat16).dtype])
        return model.bias.grad + x

    for x in backend.batches([torch.ones(2, 2)], steps=1):
        step(x)
    return facts


def test_a_parameter_can_be_detached_and_cast(tracer):
    assert tracer.run(traced_facts) == [[True, torch.bfloat16]]
