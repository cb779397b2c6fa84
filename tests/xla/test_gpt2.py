"""The GPT-2 example on real XLA."""

import pytest
import torch_xla.debug.metrics as metrics

import samestep as ss
from examples.finetune_gpt2 import finetune
from tests.finetuning import parse, plain_losses, write_job


def test_it_follows_the_plain_loop_in_one_graph(tmp_path):
    job, backend = write_job(tmp_path), ss.get_backend("xla")
    finetune(backend, *parse(*job, "--steps", 1))
    metrics.clear_all()
    # A new model, and the rest of the warm-up and beyond, all in the first step's graph.
    losses = finetune(backend, *parse(*job, "--steps", 12))
    assert not metrics.counter_value("UncachedCompile")
    assert not [name for name in metrics.counter_names() if name.startswith("aten::")]
    assert losses == pytest.approx(plain_losses(job, steps=12), abs=1e-5, rel=0)
