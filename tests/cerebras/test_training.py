"""The vendor's CPU mode against ours, and what its tracer lowers."""

import re

import pytest
import torch
from cerebras.appliance.cluster.config import CSCONFIG_PATH
from torch import nn

import samestep as ss
from samestep.compat_tests.trials.fixed_gradients import FixedGradientRun
from samestep.compat_tests.workloads import digits
from samestep.compat_tests.workloads.recipes import RECIPES
from samestep.compat_tests.workloads.training import train
from tests.curves import assert_example_follows_the_cpu, assert_follows_the_cpu, example_losses
from tests.support import random_tensors, samestep, samestep_json, use_awkward_tmpdir


def test_the_cpu_mode_follows_the_cpu(cpu_mode):
    assert_follows_the_cpu(lambda settings: cpu_mode.run(train, settings)[0])


def test_the_example_runs_unchanged(tmp_path):
    assert_example_follows_the_cpu("cerebras:cpu", cwd=tmp_path)
    assert example_losses("cerebras:validate", cwd=tmp_path) == []
    assert not list(tmp_path.iterdir()), "the vendor's artifacts were left behind"


def lower(backend, name, dtype, common):
    recipe = RECIPES[name]

    def make(params):
        return recipe.optimizer(
            params, recipe.schedule(), backend=backend, **recipe.options | common
        )

    run = FixedGradientRun(backend, random_tensors(0, dtype=dtype), make)
    run.take([random_tensors(1, dtype=dtype)])
    states = enumerate(run.optimizer.state.values())
    names = [f"state.{index}.{key}" for index, state in states for key in state]
    return names, backend.lowering.path.read_text()


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "kfac"])
@pytest.mark.parametrize(
    ("dtype", "common"),
    [(torch.float32, {}), (torch.bfloat16, {"max_grad_norm": 1.0, "skip_nonfinite": True})],
    ids=["plain", "bf16, clipped and guarded"],
)
def test_every_optimizer_lowers_with_all_its_state_carried(tracer, name, dtype, common):
    assert_carried(*tracer.run(lower, name, dtype, common)[0])


def assert_carried(names, ir):
    carried = re.findall(r'tf\.aliasing_output[^}]*resource_name = "state\.optimizer\.([^"]+)"', ir)
    assert {"updates", *(name for name in names if "estimated_w" not in name)} <= set(carried)
    assert "placeholder" not in ir


def test_train_reports_that_it_only_lowered_whatever_the_tmpdir(tmp_path, monkeypatch):
    use_awkward_tmpdir(tmp_path, monkeypatch)
    run = samestep_json("train", "--backend", "cerebras:validate", "--optimizer", "lars")
    assert (run["evidence"], run["losses"], run["accuracy"]) == ("lowered", [], None)
    weights = len(list(digits.make_net(0).parameters()))
    assert len(run["carried"]) == 3 * weights + 1  # each with its step and buffer, and the count


def host_side_rates(backend):
    def new_run():
        return FixedGradientRun(
            backend, random_tensors(0), lambda p: ss.SGD(p, 0.1, backend=backend)
        )

    steps = [random_tensors(1)] * 3
    run = new_run()
    run.take(steps)
    run.optimizer.param_groups[0]["lr"] = 0.2  # fine: the next run is traced anew
    with pytest.raises(ss.SetupError, match="hyperparameter changed on the host"):
        run.take(steps, after_each=lambda *_: run.optimizer.param_groups[0].update(lr=0.3))
    run = new_run()
    scheduler = torch.optim.lr_scheduler.StepLR(run.optimizer, 1)
    with pytest.raises(ss.SetupError, match="port_scheduler"):
        run.take(steps, after_each=lambda *_: scheduler.step())


def test_a_rate_set_on_the_host_is_refused_not_frozen(cpu_mode):
    cpu_mode.run(host_side_rates)


def ordinary_loop(backend):
    model = backend.prepare(nn.Linear(2, 2))
    with pytest.raises(ss.SetupError, match=r"loop over backend\.batches"):
        ss.SGD(model.parameters(), lr=0.1, backend=backend).step()


def test_a_step_outside_the_runner_is_refused(tracer):
    tracer.run(ordinary_loop)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backend cerebras:cpu --ranks 2", "cluster is one rank"),
        pytest.param(
            "--backend cerebras",
            "No Cerebras cluster is configured",
            marks=pytest.mark.skipif(CSCONFIG_PATH.exists(), reason="it would contact a cluster"),
        ),
    ],
)
def test_what_cannot_run_is_refused_in_one_message(flags, message):
    no_cluster = {"CEREBRAS_WAFER_SCALE_CLUSTER_DEFAULTS": "", "CSCONFIG_PATH": ""}
    (line,) = samestep("train", *flags.split(), status=2, env=no_cluster).stderr.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sparsifiedsgd", {"selection": "block", "sparse_grad_size": 3}),
        ("sparsifiedsgd", {"selection": "random", "sparse_grad_size": 3}),
        ("sparsifiedsgd", {"selection": "topk", "sparse_grad_size": 3}),
        ("dgcsgd", {"fp16_values": True, "int32_indices": True, "nesterov": True}),
    ],
    ids=str,
)
def test_every_way_to_compress_lowers(tracer, name, options):
    assert_carried(*tracer.run(lower, name, torch.float32, options)[0])
