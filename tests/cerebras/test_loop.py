"""The loop's services in the vendor's CPU mode, and through its tracer."""

import pickle
from functools import partial

import pytest
import torch

from samestep.data import Position, ReadPlan
from tests import loops
from tests.core.test_position import SOURCES, assert_resumes


def test_the_cpu_mode_follows_the_cpu(cpu_mode, tmp_path):
    loops.assert_follows_one_cpu(partial(loops.train_on, cpu_mode), tmp_path)


@pytest.mark.parametrize(
    "check",
    [
        loops.check_evaluation,
        loops.check_evaluation_is_refused_in_a_run,
        loops.check_ema,
        loops.check_autocast,
    ],
)
def test_in_the_cpu_mode(cpu_mode, check):
    cpu_mode.run(check)


def resume(backend, path):
    assert_resumes(backend, SOURCES["own generator"], 8, [2, 7, 8], path)
    assert_resumes(backend, SOURCES["shuffled"], None, [2, 3, 9], path)


def test_batches_resume(cpu_mode, tmp_path):
    cpu_mode.run(resume, tmp_path / "run")


def read_as_a_worker(backend):
    from samestep.backends.cerebras.feeding import Feed

    source, position = SOURCES["own generator"](), Position(SOURCES["own generator"]())
    torch.manual_seed(0)
    expected = list(backend.batches(source, 7))[4:]
    torch.manual_seed(0)
    assert len(list(position.counted(range(4)))) == 4
    feed = Feed(source, 7, position, ReadPlan(), sharded=False)
    loader = feed.loader()
    assert feed.left == 3
    assert torch.equal(
        torch.cat(list(pickle.loads(pickle.dumps(loader.input_fn))())), torch.cat(expected)
    )


def test_a_cluster_s_worker_would_skip_what_was_given(cpu_mode):
    cpu_mode.run(read_as_a_worker)


def test_the_script_lowers_with_the_averages_and_the_masks_counter_carried(tracer):
    (lowering,) = tracer.run(loops.train)
    names = {name.split(".", 2)[2] for name in lowering.carried if name.startswith("optimizers.")}
    assert {"step", *(f"ema.{name}" for name, _ in loops.Tagger().named_parameters())} <= names
    assert lowering.frozen == 0


def test_portable_dropout_in_place_on_a_view_lowers(tracer):
    assert tracer.run(loops.drop_in_place_on_a_view) == [1]
