"""Saves a trained model in the usual ways, and opens the files without samestep."""

import copy
import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.patterns import kit
from tests.support import run

OPEN = """
import sys, torch
sys.modules["samestep"] = sys.modules["cerebras"] = sys.modules["torch_xla"] = None
from transformers import GPT2LMHeadModel
load = lambda name: torch.load(name, "cpu", weights_only=False)
expected, model = load("expected.pt"), load("model.pt").eval()
language_model = GPT2LMHeadModel.from_pretrained("pretrained")
found = {"state": load("state.pt"), "model": model.state_dict(), "gpt": language_model.state_dict()}
torch.testing.assert_close(found, expected)
assert model(torch.ones(1, 5)).shape == (1, 3) and not model.training
assert language_model.lm_head.weight is language_model.transformer.wte.weight
"""


def save(backend, folder, train=True):
    model, optimizer = kit.setup(backend, kit.net(torch.nn.BatchNorm1d(8)))
    gpt = backend.prepare(GPT2LMHeadModel(GPT2Config(9, 4, n_embd=4, n_layer=1, n_head=1)))
    for x, y in backend.batches(kit.loader(8)) if train else ():
        kit.fit(model, optimizer, x, y)
    weight = gpt.lm_head.weight
    torch.save(model.state_dict(), folder / "state.pt")
    torch.save(model, folder / "model.pt")
    gpt.save_pretrained(folder / "pretrained")
    assert gpt.lm_head.weight is weight
    assert not copy.deepcopy(model).eval().training and model.training
    owners = {"state": model, "model": model, "gpt": gpt}
    values = {
        name: {key: value.cpu() for key, value in owner.state_dict().items()}
        for name, owner in owners.items()
    }
    torch.save(values, folder / "expected.pt")


def assert_they_open(folder):
    run(sys.executable, "-c", OPEN, cwd=folder)
