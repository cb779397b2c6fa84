"""K-FAC against kfac-pytorch's weights, and its strategies against one worker."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import samestep as ss
from samestep.compat_tests.trials.fixed_gradients import as_tensors, trajectories
from samestep.compat_tests.workloads.allowances import model_tolerance
from samestep.compat_tests.workloads.job import Job


def train(backend, model, batches, kfac, sgd):
    """One step for each of this rank's batches, with these options for the two optimizers."""

    def build(model, backend):
        preconditioner = ss.KFAC(model, backend=backend, **kfac)
        return preconditioner, ss.SGD(model.named_parameters(), backend=backend, **sgd)

    (job := Job(backend, model, build)).run(batches, sharded=True)
    return job


def assert_trained(job, expected):
    tolerance = model_tolerance(job.backend.name)
    torch.testing.assert_close(job.weights(), expected, rtol=0, atol=tolerance)


@pytest.mark.needs("numbers")
@pytest.mark.parametrize("optimizer", ["kfac"])
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id="eigen", marks=pytest.mark.needs("decompositions"))
        if case["args"]["use_eigen_decomp"]
        else pytest.param(case, id="inverse")
        for case in trajectories("KFAC")
    ],
)
def test_kfac_trajectory(backend, optimizer, case, common):
    model = nn.Sequential(*(getattr(nn, cls)(**options) for cls, options in case["layers"]))
    model.load_state_dict(as_tensors(case["params"]))
    batches = [(torch.tensor(batch["x"]), torch.tensor(batch["y"])) for batch in case["batches"]]
    job = train(backend, model, batches, case["args"], case["sgd"] | common)
    assert_trained(job, as_tensors(case["expected"]))


# One phase and one method, so that a backend that compiles can reuse its graphs.
OPTIONS = {"damping": 0.01, "factor_decay": 0.5, "use_eigen_decomp": False}
SGD = {"lr": 0.1, "momentum": 0.9}


def twin_layers():
    """Two layers of one shape, which even ranks that run one graph can share out."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def batches_of(rank, steps=3):
    rng = torch.Generator().manual_seed(rank)
    return [
        (torch.randn(6, 4, generator=rng), torch.randint(3, (6,), generator=rng))
        for _ in range(steps)
    ]


def one_worker(model, ranks):
    """The same batches in plain eager torch: undivided losses, and averaged gradients."""
    kfac = ss.KFAC(model, backend=ss.Backend(), accumulation_steps=ranks, **OPTIONS)
    sgd = torch.optim.SGD(model.parameters(), **SGD)
    for window in zip(*map(batches_of, range(ranks)), strict=True):
        for x, y in window:
            F.cross_entropy(model(x), y).backward()
        for param in model.parameters():
            param.grad /= ranks
        kfac.step()
        sgd.step()
        sgd.zero_grad()
    return {name: param.detach() for name, param in model.named_parameters()}


@pytest.mark.needs("numbers")
@pytest.mark.parametrize("optimizer", ["kfac"])
@pytest.mark.parametrize("strategy", [method.value for method in ss.CommMethod])
def test_kfac_strategy_matches_one_worker(backend, optimizer, strategy, common):
    ranks, batches = backend.world_size, batches_of(backend.rank)
    expected = one_worker(twin_layers(), ranks)
    sharing = {"comm_method": strategy, "grad_worker_fraction": 0.5 if ranks % 2 == 0 else 1}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Every rank of the")
        job = train(backend, twin_layers(), batches, OPTIONS | sharing, SGD | common)
    assert_trained(job, expected)


@pytest.mark.parametrize("optimizer", ["kfac"])
def test_kfac_state_is_carried_between_steps(backend, optimizer, common):
    job = train(backend, twin_layers(), batches_of(backend.rank, steps=1), OPTIONS, SGD | common)
    if backend.capabilities.numbers:
        state = job.optimizers[0].state_dict()
        assert state["steps"] == 1, f"After one step, K-FAC counts {state['steps']}"
        for layer in state["layers"].values():
            for name in "AG":
                identity = torch.eye(len(layer[name]))
                assert not torch.allclose(layer[name], identity, atol=0.01), f"{name} was not kept"
                product = (layer[name] + OPTIONS["damping"] * identity) @ layer[f"{name}_inverse"]
                torch.testing.assert_close(product, identity, rtol=0, atol=1e-4)
    else:
        carried = [name.rpartition(".")[2] for name in backend.inspector.lowering.carried]
        assert [carried.count(name) for name in ("A", "G", "A_inverse", "G_inverse")] == [2] * 4
        assert "steps" in carried and not backend.inspector.lowering.frozen
