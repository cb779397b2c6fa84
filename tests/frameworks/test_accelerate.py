"""Accelerate, in one process and in two."""

import math
from functools import partial

import pytest
from accelerate import Accelerator
from accelerate.state import AcceleratorState

import samestep as ss
from tests.frameworks import workload
from tests.support import assert_agree, assert_identical


def prepare(build, **arguments):
    AcceleratorState._reset_state(reset_partial_state=True)  # it is a process-wide singleton
    accelerator = Accelerator(cpu=True, step_scheduler_with_optimizer=False, **arguments)
    model = workload.make_model()
    optimizer = build(model.named_parameters())
    return accelerator, *accelerator.prepare(model, optimizer, workload.halving(optimizer))


def train(job, steps=slice(None)):
    accelerator, model, optimizer, scheduler = job
    for batch in workload.make_batches(accelerator.process_index, accelerator.num_processes)[steps]:
        with accelerator.accumulate(model):
            accelerator.backward(workload.loss_of(model, batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            if accelerator.sync_gradients:
                scheduler.step()
    return workload.weights_of(model)


def train_rank(backend, name):
    job = prepare(workload.PAIRS[name][0], gradient_accumulation_steps=2)
    assert job[0].num_processes == 2
    return train(job)


def expected(name):
    return workload.expected_weights(name, window=2, max_norm=0.5, scheduled=True)


@pytest.mark.parametrize("name", workload.PAIRS)
def test_it_accumulates_clips_and_schedules(name):
    assert_agree(
        train(prepare(workload.PAIRS[name][0], gradient_accumulation_steps=2)), expected(name)
    )


def test_the_wrapped_optimizer_tells_of_a_skipped_step():
    accelerator, model, optimizer, _ = prepare(partial(ss.SGD, lr=0.1, skip_nonfinite=True))
    for factor, skipped in [(math.inf, True), (1, False)]:
        accelerator.backward(factor * workload.loss_of(model, workload.make_batches()[0]))
        optimizer.step()
        optimizer.zero_grad()
        assert optimizer.optimizer.step_skipped is skipped


def test_two_processes_match_one(two_ranks):
    assert_agree(two_ranks.run(train_rank, "lars"), [expected("lars")] * 2)


@pytest.mark.parametrize("name", ["adamw", "lars"])
def test_a_resumed_run_is_bit_equal(tmp_path, name):
    job = prepare(workload.PAIRS[name][0])
    train(job, slice(3))
    job[0].save_state(tmp_path)
    whole = train(job, slice(3, None))

    job = prepare(workload.PAIRS[name][0])
    job[0].load_state(tmp_path)
    assert_identical(train(job, slice(3, None)), whole)


def compress(backend):
    with pytest.warns(UserWarning, match="DGCSGD saves nothing"):
        return train(prepare(partial(ss.DGCSGD, lr=0.1, momentum=0.9)))


def test_compression_warns_that_it_saves_nothing(two_ranks):
    assert_identical(*two_ranks.run(compress))
