"""The fine-tuning example through the vendor's tracer."""

from examples.finetune import finetune
from tests.finetuning import parse, tiny_llama, write_job


def lower(backend, job):
    assert finetune(backend, *parse(*job)) == ([], [])
    backend.seed(0)
    return backend.lowering


def test_it_lowers_with_every_weight_moment_and_average_carried(tracer, tmp_path):
    flags = ["--dropout", 0.1, "--accumulation", 2, "--evaluate-every", 0, "--bf16"]
    (lowering,) = tracer.run(lower, [*write_job(tmp_path), *flags])
    count = len(list(tiny_llama().parameters()))
    for pattern in ("weight", ".exp_avg", ".exp_avg_sq"):
        of_optimizers = [name for name in lowering.carried if name.startswith("optimizers")]
        assert len([name for name in of_optimizers if name.endswith(pattern)]) == count
    weights = [name for name in lowering.carried if name.startswith("model") and "weight" in name]
    assert len(weights) == count
    assert lowering.frozen == 0


def test_its_evaluation_lowers(tracer, tmp_path):
    (lowering,) = tracer.run(lower, [*write_job(tmp_path), "--steps", 1])
    assert lowering.frozen == 0
