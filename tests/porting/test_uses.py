"""Ports of published optimizers, and ports in the commands, in checkpoints and across ranks."""

import json

import prodigyopt
import pytest
import pytorch_optimizer
import torch
import torch_optimizer
import transformers
from torch import nn

import samestep as ss
from benchmarks import porting
from samestep.cli import main
from samestep.compat_tests.checking.ports import try_port
from samestep.compat_tests.runner.conformance import run_suite
from tests.porting import specimens
from tests.porting.harness import assert_same, params_of, take, weights
from tests.porting.test_uncaptured import regression

SAMPLE = [
    torch.optim.Adafactor,
    transformers.Adafactor,
    pytorch_optimizer.Prodigy,
    pytorch_optimizer.ScheduleFreeAdamW,
    prodigyopt.Prodigy,
    torch_optimizer.RAdam,
]


@pytest.mark.parametrize("cls", SAMPLE, ids=lambda cls: f"{cls.__module__}.{cls.__name__}")
def test_a_sample_of_the_benchmark(cls):
    assert porting.verdict(cls, "strict") == porting.PASSED


def test_a_scheduler_of_transformers():
    pair = [cls(weights(), lr=0.1) for cls in (torch.optim.Adagrad, ss.port(torch.optim.Adagrad))]
    schedulers = [
        transformers.get_cosine_schedule_with_warmup(optimizer, 2, 6) for optimizer in pair
    ]
    schedulers[1] = ss.port_scheduler(schedulers[1], steps=6)
    for step in range(6):
        for optimizer, scheduler in zip(pair, schedulers, strict=True):
            take(optimizer, [step])
            scheduler.step()
    assert_same(*pair)


@pytest.mark.filterwarnings("ignore:.*steps as itself")
def test_a_hessian_and_a_wrapper():
    def sam(cls, params):
        return cls(params, torch.optim.SGD, lr=0.1, momentum=0.9)

    runs = []
    for ported in (lambda cls: cls, ss.port):
        model, loss_of = regression()
        optimizer = ported(specimens.NeedsAHessian)(model.parameters())
        (model.weight.grad,) = torch.autograd.grad(loss_of(), model.weight, create_graph=True)
        optimizer.step()
        optimizer = sam(ported(pytorch_optimizer.SAM), model.parameters())
        for half in [optimizer.first_step, optimizer.second_step] * 2:
            optimizer.zero_grad()
            loss_of().backward()
            half()
        optimizer = ported(pytorch_optimizer.Lookahead)(
            torch.optim.SGD(model.parameters(), 0.1), k=2
        )
        take(optimizer, range(3))
        runs.append(model.weight)
    torch.testing.assert_close(*runs)


def test_masks_hold():
    optimizer = ss.port(torch.optim.Rprop)(weights())
    optimizer.prune(0.5)
    take(optimizer, range(3))
    matrix = params_of(optimizer)[0]
    assert (matrix == 0).sum() == 6 and matrix.isfinite().all()


def test_a_run_moves_from_the_original_through_two_ranks_to_strict(tmp_path):
    whole = specimens.SharedNorm(weights())
    take(whole, range(6))
    model = nn.ParameterList(weights())
    original = specimens.SharedNorm(model.parameters())
    take(original, range(2))
    ss.save(tmp_path / "run", model=model, optimizer=original)
    ss.launch(go_on, "cpu", 2, (tmp_path / "run", range(2, 4)))
    assert_same(go_on(ss.get_backend("strict"), tmp_path / "run", range(4, 6)), whole)


def go_on(backend, path, steps):
    model = backend.prepare(nn.ParameterList(weights()))
    optimizer = ss.port(specimens.SharedNorm)(model.named_parameters(), backend=backend)
    ss.load(path, model=model, optimizer=optimizer)
    take(optimizer, steps)
    ss.save(path, model=model, optimizer=optimizer)
    return optimizer if backend.world_size == 1 else None


def test_the_port_command(capfd):
    assert main(["port", "torch.optim:RAdam", "--arg", "lr=0.1", "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert set(report["slots"]["bias"]) == {"step", "exp_avg", "exp_avg_sq"}
    assert report["rewrites"] == ["lerp"] and len(report["branches"]) == 1
    assert report["backends"] == ["eager", "xla", "cerebras"] and report["gap"] < 1e-3
    assert main(["port", f"{specimens.__file__}:DrawsFromTorch"]) == 1
    assert "cannot be ported" in capfd.readouterr().out
    assert try_port(specimens.Decomposes, {}).backends == ["eager", "xla"]


def test_check_says_whether_a_port_cures_it():
    assert "cures this" in repr(ss.check(torch.optim.Adamax))
    assert ss.check(specimens.Grows).cured_by_port is False


def test_train_and_conform_take_a_target(capfd):
    assert main(["train", "--optimizer", "torch.optim:Adamax", "--steps", "40", "--json"]) == 0
    losses = json.loads(capfd.readouterr().out)["losses"]
    assert losses[-1] < losses[0]
    results = run_suite("cpu", optimizers=["torch.optim:Adamax"])
    assert results.passed, [(test.name, test.message) for test in results.tests if test.message]
    assert {"reference", "guards"} <= {
        test.check for test in results.tests if test.status == "pass"
    }
