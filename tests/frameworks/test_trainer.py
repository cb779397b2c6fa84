"""transformers' Trainer, on a GPT-2 with tied embeddings."""

import json

import pytest
import torch
from transformers import Trainer, TrainingArguments

import samestep as ss
from tests.frameworks.workload import PlainLARS, weights_of
from tests.support import assert_identical
from tests.tiny_gpt2 import CONTEXT, VOCABULARY, tiny_gpt2

STEPS = 6
TOKENS = torch.randint(VOCABULARY, (64, CONTEXT), generator=torch.Generator().manual_seed(0))


def train(folder, build=None, *, by_class=None, resume=None, dtype=torch.float32, **arguments):
    model = tiny_gpt2().to(dtype)
    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        warmup_steps=2,
        logging_steps=1,
        save_steps=3,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        **arguments,
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS],
        optimizers=(build(model) if build else None, None),
        optimizer_cls_and_kwargs=by_class,
    )
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def adamw(model):
    return ss.AdamW(model.named_parameters(), lr=0.01)


def torch_adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def lars(model):
    return ss.LARS(model.named_parameters(), lr=1.0, weight_decay=0.01, eta=0.05)


def plain_lars(model):
    return PlainLARS(model.parameters(), lr=1.0, weight_decay=0.01, eta=0.05)


def assert_same_run(ours, theirs):
    assert logged(ours, "learning_rate") == logged(theirs, "learning_rate")
    # Trainer rounds the losses that it logs to four places.
    assert logged(ours, "loss") == pytest.approx(logged(theirs, "loss"), abs=1.5e-4, rel=0)
    assert logged(ours, "grad_norm") == pytest.approx(logged(theirs, "grad_norm"), rel=1e-4)


@pytest.mark.parametrize(("ours", "theirs"), [(adamw, torch_adamw), (lars, plain_lars)])
def test_it_logs_what_an_independent_optimizer_does(tmp_path, ours, theirs):
    trainer = train(tmp_path / "ours", ours)
    assert_same_run(trainer, train(tmp_path / "theirs", theirs))
    saved = json.loads((tmp_path / "ours" / "checkpoint-6" / "trainer_state.json").read_text())
    assert len(saved["log_history"]) == STEPS


def test_it_can_build_the_optimizer_with_its_own_decay_groups(tmp_path):
    ours, theirs = (
        train(tmp_path / kind.__module__, by_class=(kind, {"lr": 0.01}), weight_decay=0.5)
        for kind in (ss.AdamW, torch.optim.AdamW)
    )
    assert [group["weight_decay"] for group in ours.optimizer.param_groups] == [0.5, 0.0]
    assert_same_run(ours, theirs)


@pytest.mark.parametrize(
    ("build", "dtype"), [(adamw, torch.float32), (lars, torch.float32), (adamw, torch.bfloat16)]
)
def test_a_resumed_run_is_bit_equal(tmp_path, build, dtype):
    whole = train(tmp_path / "whole", build, dtype=dtype)
    halfway = tmp_path / "whole" / "checkpoint-3"
    state = torch.load(halfway / "optimizer.pt", weights_only=True)["state"]
    assert len(state) == len(list(whole.model.parameters()))  # the tied weight has one entry

    resumed = train(tmp_path / "resumed", build, dtype=dtype, resume=halfway)
    assert_identical(weights_of(resumed.model), weights_of(whole.model))
    assert_identical(resumed.optimizer.state_dict()["state"], whole.optimizer.state_dict()["state"])
    assert logged(resumed, "loss") == logged(whole, "loss")


@pytest.mark.parametrize(("first", "second"), [(torch_adamw, adamw), (adamw, torch_adamw)])
def test_a_run_can_change_to_or_from_torchs_optimizer(tmp_path, first, second):
    whole = train(tmp_path / "whole", first)
    assert_same_run(train(tmp_path / "on", second, resume=tmp_path / "whole/checkpoint-3"), whole)


def test_a_second_schedule_is_refused(tmp_path):
    def build(model):
        return ss.AdamW(model.named_parameters(), lr=ss.schedules.cosine(0.01, STEPS))

    with pytest.raises(RuntimeError, match="that schedule or a torch scheduler, not both"):
        train(tmp_path, build)
