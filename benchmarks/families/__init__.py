"""Families of models from four libraries, with the batches that users give them.

Each has its library's settings, but for its sizes and for what is random, such as dropout.
A name with a colon is another way to run a family, and does not count as one.
"""

from __future__ import annotations

import torch
from torch import nn

from benchmarks.families import of_diffusers, of_peft, of_timm, of_transformers
from benchmarks.families.family import Batch

FAMILIES = of_transformers.FAMILIES | of_timm.FAMILIES | of_diffusers.FAMILIES | of_peft.FAMILIES


def build(name: str) -> nn.Module:
    """The model with random weights, as a function from a batch to its loss."""
    torch.manual_seed(0)
    return FAMILIES[name].model().train()


def batches(name: str, steps: int = 2) -> list[Batch]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return [FAMILIES[name].batch() for _ in range(steps)]
