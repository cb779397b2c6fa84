"""A sample of benchmarks/everyday.py, and the later steps of a loop on the offline tracer."""

import re
import sys
from functools import partial

import pytest
import torch

import samestep as ss
from benchmarks.patterns import PATTERNS, kit
from benchmarks.patterns.cluster import several_steps
from benchmarks.patterns.judging import outcome
from samestep.processes.child import forked
from tests import saved_models
from tests.support import ROOT, run

STEPS = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]  # each step sends its number for every value


def with_all_steps(backend, name):
    def take():
        several_steps(backend)
        return tuple(outcome(backend, name, weights=False))

    return forked(take)


@pytest.mark.parametrize(
    ("name", "logged"),
    [
        ("item_after_the_update", [kit.ROWS * sum(STEPS)]),
        ("logs_with_the_last_of_three", [3, 0, 6, 0]),
        ("total_on_the_device", [2 * sum(STEPS)]),
        ("evaluation_by_tensors", [sum(STEPS)]),
        ("gan", sorted(STEPS * 2)),
        ("accumulation_and_a_scheduler", [sum(STEPS)]),
        ("encoding_batches", []),
        ("step_and_a_total", [sum(STEPS)]),
        ("step_called_twice", sorted(STEPS * 2)),
    ],
)
def test_each_iteration_gets_its_own_step_s_values(tracer, name, logged):
    assert tracer.run(with_all_steps, name) == [("passes", logged)]


@pytest.mark.parametrize(
    "name", ["item_before_backward", "annealed_weight", "forgets_zero_grad", "boolean_index"]
)
def test_what_a_wafer_would_get_wrong_is_refused_by_its_line(tracer, name):
    ((verdict, lines),) = tracer.run(with_all_steps, name)
    assert verdict == "refused" and lines[0].endswith("# refused"), lines


def use_after_a_break(backend, taken):
    def use():
        several_steps(backend)
        model, optimizer = kit.setup(backend)
        for number, (x, y) in enumerate(backend.batches(kit.loader, steps=3), 1):  # cut
            kit.fit(model, optimizer, x, y).item()
            if number == taken:
                break
        try:
            next(backend.batches(kit.loader))
        except ss.PortabilityError as error:
            return [finding.code[-5:] for finding in error.findings]
        return []

    return forked(use)


@pytest.mark.parametrize(("taken", "lines"), [(2, ["# cut"]), (3, [])])
def test_a_run_that_was_cut_short_is_not_gone_on_from(tracer, taken, lines):
    assert tracer.run(use_after_a_break, taken) == [lines]


def lowered(backend, name):
    def lower():
        with pytest.raises(ss.ValueNeeded):
            PATTERNS[name](backend)
        return backend.lowering.carried, backend.lowering.frozen, backend.lowering.path.read_text()

    return forked(lower)


def test_both_networks_of_a_gan_are_carried_and_the_second_update_sees_the_first(tracer):
    ((carried, frozen, text),) = tracer.run(lowered, "gan")
    assert frozen == 0
    assert len([name for name in carried if name.endswith((".weight", ".bias"))]) == 4
    assert len([name for name in carried if name.endswith(".exp_avg")]) == 4
    # The discriminator's weight is cast as it was, and again as its update has left it.
    operands = re.findall(r"Cast (%\w+) .*: tensor<1x5xf32> -> tensor<1x5xbf16>", text)
    assert {operand.startswith("%arg") for operand in operands} == {True, False}


def numbers(backend, name):
    return forked(partial(outcome, backend, name))


@pytest.mark.parametrize("name", ["gan", "accumulation", "scheduler_by_batch", "class_weights"])
def test_the_cpu_mode_has_the_cpu_s_numbers(cpu_mode, name):
    (found,), expected = cpu_mode.run(numbers, name), outcome(ss.get_backend("cpu"), name)
    assert found.detail == pytest.approx(expected.detail, rel=1e-5, abs=2e-6)


def test_the_manual_s_port_runs_and_lowers(tmp_path):
    def port(backend):
        script = ROOT / "examples" / "porting" / "ported.py"
        return run(sys.executable, script, env={"SAMESTEP_BACKEND": backend}, cwd=tmp_path)

    assert port("cerebras:cpu").stdout == port("cpu").stdout
    assert "ported.py:30: this line needs a value" in port("cerebras:validate").stderr


def save_from_the_wafer_s_device(backend, folder):
    """No step computes offline, so these are the first weights."""

    def save():
        several_steps(backend)
        saved_models.save(backend, folder, train=False)
        weights = torch.tensor([1.0, 3.0]).to(backend.device)
        return (weights / weights.sum()).tolist()

    return forked(save)


def test_saved_models_open_without_samestep(tracer, tmp_path):
    assert tracer.run(save_from_the_wafer_s_device, tmp_path) == [[0.25, 0.75]]
    saved_models.assert_they_open(tmp_path)


def save_after_lowering(backend, folder):
    def save():
        with pytest.raises(ss.ValueNeeded) as caught:
            saved_models.save(backend, folder)
        return caught.value.code, caught.value.file

    return forked(save)


def test_saving_ends_a_run_that_only_lowers(tracer, tmp_path):
    assert tracer.run(save_after_lowering, tmp_path) == [(0, saved_models.__file__)]


def compiled(backend):
    model, optimizer = kit.setup(backend)
    step = backend.step(partial(kit.fit, torch.compile(model), optimizer))
    return sum(step(x, y) is not None for x, y in backend.batches(kit.loader(8)))


def test_a_compiled_model(cpu_mode):
    assert cpu_mode.run(compiled) == [2]
