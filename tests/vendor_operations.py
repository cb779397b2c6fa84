"""Checks strict's table, and what it holds of any operator, against a real vendor."""

import warnings

import torch
from torch import nn

from samestep.quirks.operations import GENERAL
from tools.operations_table import asking
from tools.operations_table.replaying import replay

#: Each is given a batch `x` and a weight `w`, of shape (4, 4).
EXAMPLES = {
    "data": "w.data + x",
    "generator": "x + torch.rand(4, generator=torch.Generator(), device=x.device)",
    "host tensor": "x @ torch.ones(4, 4)",
    "write": "[y := x + 1, y.diagonal().zero_()][0]",
    "complex64": "torch.complex(x, x).abs()",
    "complex128": "torch.complex(x.double(), x.double()).abs()",
    "float64": "x.double().sum()",
    "int8": "x.to(torch.int8) + 1",
    "uint8": "x.to(torch.uint8) + 1",
}
GENERAL_EXAMPLES = [(trouble, EXAMPLES[key]) for key, trouble in GENERAL.items()]
SAMPLE = "cumprod exp index_add linalg.det masked_select max.reduction_with_dim scatter_reduce.prod"


def run_example(backend, example, c=0.3):
    model, results = backend.prepare(nn.Linear(4, 4)), []

    @backend.step
    def step(x):
        return eval(
            example, {"torch": torch, "x": model(x).detach(), "w": model.weight, "c": c}
        ).float()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for batch in backend.batches([torch.ones(4, 4)], steps=1):
            backend.on_host(results.append, step(batch))
    return results


def check_a_sample(backend, vendor, log):
    """With other samples than the table was made from."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        answers = [a for name in SAMPLE.split() for a in asking.ask(backend, name, 7, log)]
    replays = [replay(vendor, answer) for answer in answers]
    assert {found.verdict for found in replays} > {"ok", "dynamic"}
    assert [
        found.about for found in replays if found.verdict != "ok" and found.says == "passed"
    ] == []
    working = [found.says for found in replays if found.verdict == "ok"]
    assert working.count("passed") > 0.85 * len(working)
