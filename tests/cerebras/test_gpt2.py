"""The GPT-2 example through the vendor's tracer."""

from examples.finetune_gpt2 import finetune
from tests.finetuning import parse, write_job
from tests.tiny_gpt2 import tiny_gpt2


def lower(backend, job):
    assert finetune(backend, *parse(*job)) == []
    return backend.lowering


def test_it_lowers_with_every_weight_and_moment_carried(tracer, tmp_path):
    (lowering,) = tracer.run(lower, write_job(tmp_path))
    model = tiny_gpt2()
    names = set(dict(model.named_parameters(remove_duplicate=False)))
    names.remove("transformer.wte.weight")  # the vendor knows the tied weight by the head's name
    moments = [name for name in lowering.carried if name.endswith((".exp_avg", ".exp_avg_sq"))]
    weights = {name.partition(".")[2] for name in lowering.carried if name.startswith("model")}
    assert weights - set(dict(model.named_buffers())) == names
    assert len(moments) == 2 * len(names)
    assert lowering.frozen == 0
