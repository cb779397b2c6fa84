"""K-FAC without decompositions, in a step that is traced once."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch.nn.functional as F

import samestep as ss
from samestep.compat_tests.workloads.training import Settings, train
from tests.curves import cpu_report
from tests.kfac.reference import assert_close, batch, mixed_net, mlp, weights


def run_epoch(backend, model, optimizers, after_each=lambda: None):
    @backend.step
    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        optimizers[-1].zero_grad()
        return loss

    for x, y in backend.batches(partial(list, [batch(seed) for seed in range(5)])):
        step(x, y)
        after_each()


def test_the_cpu_mode_follows_the_cpu(cpu_mode):
    settings = Settings("kfac", steps=3)
    expected = cpu_report(settings).losses
    assert cpu_mode.run(train, settings)[0].losses == pytest.approx(expected, abs=1e-4, rel=0)


def test_the_factors_are_carried_in_the_ir_in_float32(tracer):
    ((carried, frozen, ir),) = tracer.run(lowered)
    names = [name.rpartition(".")[2] for name in carried]
    assert [names.count(name) for name in ("A", "G", "A_inverse", "G_inverse")] == [3] * 4
    assert "steps" in names and not frozen
    assert "513x513xf32" in ir and "513x513xbf16" not in ir


def lowered(backend):
    train(backend, Settings("kfac"))
    return backend.lowering.carried, backend.lowering.frozen, backend.lowering.path.read_text()


def from_the_factory(backend):
    flags = {
        "kfac_cov_update_freq": 2,
        "kfac_update_freq": 4,
        "lr_decay": [1],
        "damping_decay": [1],
    }
    model = backend.prepare(mixed_net())
    args = SimpleNamespace(backend=backend, use_inv_kfac=True, stat_decay=0.5, **flags)
    sgd, kfac, schedulers = ss.get_optimizer(model, args)
    for _ in range(2):
        run_epoch(backend, model, [kfac, sgd])
        for scheduler in schedulers:
            scheduler.step()
    return weights(model), kfac.state_dict()["layers"]


def test_frequencies_and_schedules_follow_the_cpu(cpu_mode):
    expected = from_the_factory(ss.get_backend("cpu"))
    assert_close(cpu_mode.run(from_the_factory)[0], expected, atol=1e-4)


def resumed(backend, saved):
    model = backend.prepare(mlp())
    kfac = ss.KFAC(model, backend=backend, use_eigen_decomp=False, inv_update_freq=4)
    if saved is not None:
        kfac.load_state_dict(saved)
    run_epoch(backend, model, [kfac, ss.SGD(model.parameters(), lr=0.1, backend=backend)])
    return kfac.state_dict() if backend.capabilities.numbers else backend.lowering


def test_a_cpu_run_resumes_between_two_decompositions(cpu_mode, tracer):
    cpu = ss.get_backend("cpu")
    saved = resumed(cpu, None)
    assert_close(cpu_mode.run(resumed, saved)[0], resumed(cpu, saved), atol=1e-5)
    (lowering,) = tracer.run(resumed, saved)
    assert not lowering.frozen and not lowering.constant


def refusals(backend):
    model = backend.prepare(mlp())
    with pytest.raises(ValueError, match="use_eigen_decomp=False"):
        ss.KFAC(model, backend=backend)
    kfac = ss.KFAC(model, backend=backend, use_eigen_decomp=False)
    with pytest.raises(ss.SetupError, match="changed on the host"):
        run_epoch(backend, model, [kfac], lambda: kfac.param_groups[0].update(damping=0.5))


def test_the_eigen_method_and_a_change_within_a_run_are_refused(cpu_mode):
    cpu_mode.run(refusals)
