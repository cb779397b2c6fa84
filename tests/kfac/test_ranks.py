"""Four real ranks, over gloo and over Horovod."""

import math

import pytest
import torch
from torch import nn

import samestep as ss
from tests.kfac import on_ranks
from tests.kfac.reference import assert_close, backward, mixed_net, mlp, weights
from tests.support import assert_identical

STRATEGIES = {
    "comm-opt": ({}, 4),
    "hybrid-opt": ({"comm_method": "hybrid-opt", "grad_worker_fraction": 0.5}, 2),
    "mem-opt": ({"comm_method": ss.CommMethod.MEM_OPT}, 1),
}


@pytest.fixture(scope="module", params=["cpu", "horovod"])
def pool(request, pools):
    return pools(request.param, 4)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "more",
    [{}, {"use_eigen_decomp": False, "distribute_layer_factors": True}],
    ids=["eigen", "inverse, factors apart"],
)
def test_each_strategy_matches_one_worker_and_holds_only_its_share(pool, strategy, more):
    options, workers = STRATEGIES[strategy]
    results = on_ranks.assert_matches_one_worker(pool, options | more)
    for name, saved in results[0]["state"]["layers"].items():
        factors, whole = (
            saved["A"].nbytes + saved["G"].nbytes,
            sum(t.nbytes for t in saved.values()),
        )
        layers = [result["report"].layers[name] for result in results]
        holders = layers[0].workers
        assert len(holders) == workers
        assert [layer.bytes for layer in layers] == [
            whole if rank in holders else factors for rank in range(4)
        ]


@pytest.mark.parametrize("sgd_kind", ["torch's", "ours", "ours, without a backend"])
@pytest.mark.parametrize("window", [2, 3], ids=["full window", "short window"])
def test_gradients_are_averaged_once_before_they_are_preconditioned(pool, sgd_kind, window):
    options = {"accumulation_steps": window}
    results = on_ranks.assert_matches_one_worker(pool, options, passes=2, sgd_kind=sgd_kind)
    # A step without decompositions sends the gradients once, and the factors as triangles.
    gradients = sum(param.numel() + 1 for param in mixed_net().parameters())
    layers = results[0]["state"]["layers"].values()
    triangles = sum(math.comb(len(layer[name]) + 1, 2) for layer in layers for name in "AG")
    assert results[0]["sent"][1] == 4 * (gradients + triangles + len(layers)) * 2 * 3 // 4


def test_state_moves_between_strategies_and_numbers_of_ranks(pool):
    (saved, *_) = on_ranks.run(pool, range(1), {"comm_method": "mem-opt"})
    alone = ss.KFAC(mixed_net())
    alone.load_state_dict(saved["state"])
    (loaded, *_) = on_ranks.run(pool, [], STRATEGIES["hybrid-opt"][0], saved=alone.state_dict())
    assert_identical(loaded["state"], saved["state"])
    for layer in saved["state"]["layers"].values():
        assert_close(
            layer["A_vectors"] * layer["A_values"] @ layer["A_vectors"].T, layer["A"], 1e-5
        )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_singular_factor_then_an_overflow_on_one_rank_leave_all_in_agreement(pool, strategy):
    options = STRATEGIES[strategy][0] | {"use_eigen_decomp": False, "inv_update_freq": 1}
    (good, *_) = on_ranks.run(pool, range(1), options)
    results = pool.run(singular_then_overflowing, options, good["state"], limit=600)
    for state, said, report, trained in results:
        assert_identical(state, results[0][0])
        assert_identical(trained, results[0][3])
        assert_identical(
            state["layers"]["1"]["A_inverse"], good["state"]["layers"]["1"]["A_inverse"]
        )
        assert all(t.isfinite().all() for layer in state["layers"].values() for t in layer.values())
        assert "factors of layer '1', and keeps the last good decomposition" in said[0]
        assert "overflowed" in said[1]
        assert [layer.failed for layer in report.layers.values()] == [3] + [0] * 6


def singular_then_overflowing(backend, options, saved):
    saved["layers"]["1"]["A"].fill_(1e16)  # of rank one, and it swamps the damping
    result = on_ranks.job(backend, range(1, 4), options, saved=saved, scales={(2, 2): math.inf})
    assert result["report"].unchanged_steps == 1
    assert all(weight.isfinite().all() for weight in result["weights"].values())
    return result["state"], result["said"], result["report"], result["weights"]


def branching(backend):
    model = backend.prepare(nn.ModuleList([mlp(0), mlp(1), mlp(2)]))
    kfac = ss.KFAC(model, backend=backend, comm_method="mem-opt")
    backward(model[backend.rank == 3], backend.rank)
    kfac.step()
    assert model[2][0].weight.grad is None
    return [param.grad for param in model[:2].parameters()]


def test_ranks_may_use_different_layers(pool):
    first, *others = pool.run(branching, limit=600)
    assert_identical(others, [first] * 3)


def refusals(backend):
    with pytest.raises(ValueError, match="does not divide them"):
        ss.KFAC(mlp(), backend=backend, comm_method="hybrid-opt", grad_worker_fraction=0.75)
    with pytest.raises(ss.SetupError, match="ranks differ in their optimizer: damping"):
        ss.KFAC(mlp(), backend=backend, damping=1 + backend.rank)
    if backend.name == "cpu":
        with pytest.raises(ValueError, match=r"replicas would diverge.*backend="):
            ss.KFAC(mlp())


def test_what_cannot_work_is_refused_on_every_rank(pool):
    pool.run(refusals, limit=600)


def from_the_factory(backend):
    class Flags:
        horovod = backend.name == "horovod"

    Flags.backend = None if Flags.horovod else backend
    model = mlp(seed=backend.rank)
    sgd, kfac, _ = ss.get_optimizer(model, Flags)
    return weights(model), sgd.param_groups[0]["lr"], kfac.param_groups[0]["lr"]


def test_the_factory_starts_all_ranks_alike_and_warms_up(pool):
    for start, *lrs in pool.run(from_the_factory, limit=600):
        torch.testing.assert_close(start, weights(mlp(seed=0)), rtol=0, atol=0)
        assert lrs == [0.025, 0.025]
