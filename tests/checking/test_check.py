"""`samestep.check`, and the command."""

import functools
import json

import pytest
import torch

import samestep as ss
from samestep.cli import main
from samestep.compat_tests.workloads.recipes import RECIPES
from tests.checking import specimens

SPECIMENS = specimens.__file__


@pytest.mark.parametrize("specimen", specimens.ALL + specimens.RULED)
def test_it_finds_the_marked_faults_and_no_others(specimen):
    report = ss.check(specimen)
    assert {(found.line, found.kind) for found in report.findings} == specimens.marks(specimen)
    assert {found.file for found in report.findings} <= {SPECIMENS}
    assert bool(report) == (not specimens.marks(specimen))


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "kfac"])
def test_ours_pass_and_a_replay_of_their_first_step_trains_them(name):
    recipe = RECIPES[name]
    report = ss.check(recipe.optimizer, lr=recipe.schedule(), **recipe.options)
    assert report, report
    assert (report.notes, report.replay_gap) == ([], 0)


def test_kfac_passes_under_the_rules_of_xla_alone():
    assert (report := ss.check(ss.KFAC, vendors=["xla"])), report


def test_a_replay_of_lazy_momentum_is_plain_sgd():
    """So its gap can be had from torch's SGD, with momentum and without."""
    runs = []

    def sgd(params, **options):
        runs.append((params, torch.nn.utils.parameters_to_vector(params).detach()))
        return torch.optim.SGD(params, lr=0.05, **options)

    ss.check(sgd, momentum=0.9, vendors=["xla"])
    ss.check(sgd, vendors=["xla"])
    right, frozen = (torch.nn.utils.parameters_to_vector(params) for params, _ in runs)
    expected = (frozen - right).norm() / (right - runs[0][1]).norm()
    assert ss.check(specimens.Lazy).replay_gap == pytest.approx(expected.item(), rel=1e-4)


def test_a_replay_finds_a_change_that_no_trace_shows():
    class ThroughNumpy(specimens.Sound):
        def prepare(self):
            scale = self.param_groups[0]["params"][0].new_ones(())
            self.scale, self.memory = scale, scale.numpy()

        def direction(self, param, state):
            self.memory *= 0.9
            return param.grad * self.scale

    (finding,) = ss.check(ThroughNumpy).findings
    assert finding.kind == "python-state" and "Replaying" in finding.reason


def test_a_finding_without_a_line_points_at_the_users_rule_and_not_at_our_step():
    scale = torch.ones(())
    memory = scale.numpy()

    class ThroughNumpy(specimens.Ruled):
        @staticmethod
        def rule(weight, grad, state, options):
            memory[...] *= 0.9
            return weight - options.lr * grad * scale, {}

    findings = [found for found in ss.check(ThroughNumpy).findings if "Replaying" in found.reason]
    assert [found.file for found in findings] == [__file__]


def test_a_form_outside_the_table_is_named_and_not_passed_in_silence():
    class Empty(specimens.Sound):
        def direction(self, param, state):
            return param.grad + param[:0].sin().sum()

    assert any("cannot vouch for `sin` (self empty)" in note for note in ss.check(Empty).notes)


def test_it_adapts_to_closures_matrices_and_functions():
    assert "host-read" in {f.kind for f in ss.check(torch.optim.LBFGS, max_iter=2).findings}
    assert "only a matrix" in ss.check(torch.optim.Muon).notes[0]
    assert ss.check(functools.partial(ss.Adam, lr=0.01))


def test_it_leaves_the_random_generator_alone():
    before = torch.get_rng_state()
    ss.check(specimens.DeviceNoise)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("target", "how", "message"),
    [
        ("Adam", {}, "must have the form"),
        ("nowhere.py:Adam", {}, "no file nowhere.py"),
        ("no_such_module:Adam", {}, "cannot be imported: ModuleNotFoundError"),
        (f"{SPECIMENS}:Adam", {}, "has no Adam, but defines: Sound, "),
        ("torch.nn:Linear", {}, "neither a subclass of torch.optim.Optimizer"),
        ("math:pi", {}, "neither a subclass"),
        (lambda params: None, {}, "gives a NoneType"),
        (ss.SignSGD, {}, "missing a required argument: 'lr'"),
        (torch.optim.SGD, {"rate": 1}, "unexpected keyword argument 'rate'"),
        (torch.optim.SGD, {"lr": -1}, "Invalid learning rate"),
        (torch.optim.SparseAdam, {}, "cannot train a small net.*dense gradients"),
        (torch.optim.SGD, {"backend": "cpu"}, "can judge nothing"),
        (torch.optim.SGD, {"backend": "tpu"}, "Unknown backend"),
    ],
)
def test_bad_input_is_an_error_and_no_finding(target, how, message):
    with pytest.raises(ValueError, match=message):
        ss.check(target, **how)


def test_the_command_lists_every_finding_and_exits_1(capfd):
    assert main(["check", f"{SPECIMENS}:Several"]) == 1
    printed = capfd.readouterr().out
    for line, kind in specimens.marks(specimens.Several):
        assert f"specimens.py:{line}: {kind}" in printed
    assert "Several has 3 findings on strict (evidence: emulated)." in printed


def test_the_command_takes_arguments_and_a_vendor(capfd):
    flags = "--arg lr=0.1 --arg betas=(0.8,0.9) --vendor xla --json"
    assert main(["check", "torch.optim:Adam", *flags.split()]) == 0
    assert json.loads(capfd.readouterr().out)["passed"]


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("print('loading')\n1 / 0", "", "ZeroDivisionError: division by zero (FILE:2)"),
        ("import os; os.kill(os.getpid(), 9)", "", "crashed (SIGKILL)"),
        ("import time; time.sleep(600)", "--timeout 0.5", "not finished after 0.5 s"),
        ("", "--arg lr", "NAME=VALUE"),
        ("", "--python nowhere/python", "is not a program"),
    ],
)
def test_the_command_exits_2_without_a_verdict(tmp_path, capfd, source, flags, message):
    (file := tmp_path / "mine.py").write_text(source)
    assert main(["check", f"{file}:Mine", *flags.split(), "--json"]) == 2
    assert message.replace("FILE", str(file)) in json.loads(capfd.readouterr().out)["error"]
