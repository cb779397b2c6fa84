"""The fine-tuning example on real XLA."""

import pytest
import torch_xla.debug.metrics as metrics

import samestep as ss
from examples.finetune import finetune
from tests.finetuning import parse, write_job


def test_it_follows_the_cpu_without_new_graphs(tmp_path):
    job, backend = [*write_job(tmp_path), "--dropout", 0.2], ss.get_backend("xla")
    finetune(backend, *parse(*job, "--steps", 2))
    metrics.clear_all()
    # A new model, the rest of the warm-up and beyond, and two more passes.
    losses, held_out = finetune(backend, *parse(*job, "--steps", 12))
    backend.seed(0)
    assert not metrics.counter_value("UncachedCompile")
    assert not [name for name in metrics.counter_names() if name.startswith("aten::")]
    expected, expected_held_out = finetune(ss.Backend(), *parse(*job, "--steps", 12))
    assert losses + held_out == pytest.approx(expected + expected_held_out, abs=1e-5, rel=0)
