"""Arguments, state dicts, placement, schedules and the factory."""

import argparse
import copy
import io
import math
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.optimizers.kfac.placement import Grid, assign, workers_in_lockstep
from samestep.optimizers.kfac.schedules import warmup_and_decay
from tests.kfac.reference import assert_close, mlp, take_steps, weights
from tests.support import ROOT, assert_identical, run


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("damping", 0),
        ("damping", math.nan),
        ("factor_decay", 0),
        ("factor_decay", 1.5),
        ("factor_update_freq", 0),
        ("inv_update_freq", 2.5),
        ("kl_clip", 0),
        ("lr", -1),
        ("accumulation_steps", 0),
        ("comm_method", "fastest"),
        ("grad_worker_fraction", 1.5),
        ("assignment_strategy", "luck"),
        ("skip_layers", ["("]),
        ("grad_scaler", 1024),
        ("max_factor_size", 0),
        ("backend", 3),
    ],
)
def test_a_bad_argument_is_named_and_leaves_no_hook(name, value):
    model = mlp()
    with pytest.raises(ValueError, match=name):
        ss.KFAC(model, **{name: value})
    assert not model[0]._forward_hooks


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.ReLU(), "no layer of this model"),
        (nn.Sequential(nn.Conv2d(2, 2, 1, groups=2)), "no layer.*0: it is a grouped convolution"),
        (nn.LazyLinear(2), "Call the model once"),
        (mlp().parameters(), "the model itself"),
    ],
)
def test_a_model_without_a_usable_layer_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        ss.KFAC(model)


def test_frequencies_that_do_not_divide_are_warned_of():
    with pytest.warns(UserWarning, match="does not divide"):
        ss.KFAC(mlp(), factor_update_freq=2, inv_update_freq=3)


@pytest.mark.parametrize("order", [1, -1])
def test_a_compressed_exchange_is_refused_whichever_comes_first(order):
    model = mlp()
    first, second = [lambda: ss.KFAC(model), lambda: ss.DGCSGD(model.parameters(), lr=0.1)][::order]
    _built = first()
    with pytest.raises(ValueError, match="KFAC needs dense gradients"):
        second()


def test_a_replaced_weight_is_refused():
    model = mlp()
    kfac = ss.KFAC(model)
    model[0].weight = nn.Parameter(torch.zeros(5, 4))
    with pytest.raises(RuntimeError, match="moved or replaced"):
        kfac.step()


def new_run(**options):
    model, lr = mlp(), ss.schedules.cosine(0.5, 10)
    kfac = ss.KFAC(model, lr=lr, factor_decay=0.5, inv_update_freq=4, **options)
    return model, kfac, ss.SGD(model.named_parameters(), lr=lr, momentum=0.9)


@pytest.mark.parametrize("eigen", [True, False])
def test_a_run_resumed_between_decompositions_is_the_same_run(eigen):
    whole, resumed = new_run(use_eigen_decomp=eigen), new_run(use_eigen_decomp=eigen, damping=9)
    take_steps(whole[0], whole[1:], range(3))
    file = io.BytesIO()
    torch.save([part.state_dict() for part in whole], file)
    tensors = [tensor for state in resumed[1].state.values() for tensor in state.values()]
    addresses = [tensor.data_ptr() for tensor in tensors]
    for part, saved in zip(resumed, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(saved)
    for model, *optimizers in (whole, resumed):
        take_steps(model, optimizers, range(3, 6))
    assert_identical(weights(resumed[0]), weights(whole[0]))
    assert addresses == [
        t.data_ptr() for state in resumed[1].state.values() for t in state.values()
    ]


def test_a_portable_checkpoint_holds_kfac_and_its_schedulers(tmp_path):
    def build():
        model, args = mlp(), SimpleNamespace(lr_decay=[1, 2], damping_decay=[1, 2])
        sgd, kfac, schedulers = ss.get_optimizer(model, args)
        named = {f"scheduler{number}": each for number, each in enumerate(schedulers)}
        return {"model": model, "optimizer": sgd, "kfac": kfac, **named}, schedulers

    def epoch(parts, schedulers):
        take_steps(parts["model"], [parts["kfac"], parts["optimizer"]], range(3))
        for scheduler in schedulers:
            scheduler.step()

    whole, resumed = build(), build()
    epoch(*whole)
    ss.save(tmp_path / "run", **whole[0])
    ss.load(tmp_path / "run", **resumed[0])
    for each in (whole, resumed, whole, resumed):
        epoch(*each)
    assert_identical(weights(resumed[0]["model"]), weights(whole[0]["model"]))
    assert_identical(resumed[0]["kfac"].state_dict(), whole[0]["kfac"].state_dict())


def test_the_other_methods_state_is_decomposed_anew():
    runs = [new_run(), new_run(use_eigen_decomp=False)]
    for model, kfac, _ in runs:
        take_steps(model, [kfac], [0])
    _, inverse, _ = new_run(use_eigen_decomp=False)
    with pytest.warns(UserWarning, match="decomposes their factors anew"):
        inverse.load_state_dict(runs[0][1].state_dict())
    assert_close(inverse.state_dict(), runs[1][1].state_dict())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s.pop("steps"), "state dict is not K-FAC's"),
        (lambda s: s.update(steps=-1), "steps"),
        (lambda s: s.update(damping=0), "damping"),
        (lambda s: s["layers"].pop("2"), r"missing \['2'\]"),
        (lambda s: s["layers"]["2"].update(G=torch.eye(4)), r"G of layer '2' has shape \(4, 4\)"),
        (lambda s: s["layers"]["2"].pop("G_values"), "G_values of layer '2' is missing"),
        (lambda s: s["layers"]["2"]["A"].fill_(math.inf), "not finite"),
    ],
)
def test_a_bad_state_dict_changes_nothing(spoil, message):
    model, kfac, _ = new_run()
    fresh = kfac.state_dict()
    take_steps(model, [kfac], [0])
    before = kfac.state_dict()
    spoil(fresh)
    with pytest.raises(ValueError, match=message):
        kfac.load_state_dict(fresh)
    assert_identical(kfac.state_dict(), before)


def test_the_grid():
    grid = Grid.of(ss.CommMethod("hybrid-opt"), 1 / 3, 6)
    assert list(map(list, grid.columns)) == [[0, 3], [1, 4], [2, 5]]
    assert list(map(list, grid.rows)) == [[0, 1, 2], [3, 4, 5]]
    assert [Grid.of(method, 0, 4).workers for method in ss.CommMethod] == [4, 1, 1]
    for fraction in (0.4, 0.75):
        with pytest.raises(ValueError, match=r"Use one of 0.25, 0.5, 1\."):
            Grid.of(ss.CommMethod.HYBRID_OPT, fraction, 4)


@pytest.mark.parametrize(
    ("strategy", "split", "expected"),
    [
        # Cubes: 128, 133, 16, 16. Squares: 32, 29, 8, 8.
        ("compute", False, [(1, (1, 1)), (0, (0, 0)), (1, (3, 3)), (0, (2, 2))]),
        ("memory", False, [(0, (0, 0)), (1, (1, 1)), (1, (3, 3)), (0, (2, 2))]),
        ("compute", True, [(1, (3, 1)), (0, (0, 2)), (1, (3, 1)), (0, (2, 2))]),
    ],
)
def test_placement_worked_by_hand(strategy, split, expected):
    assert assign([(4, 4), (5, 2), (2, 2), (2, 2)], Grid(4, 2), strategy, split) == expected


def test_ranks_that_run_one_graph_share_out_only_equal_shapes():
    sides = [(3, 3), (9, 1), (3, 3), (3, 3)]
    assert workers_in_lockstep(sides, Grid(4, 2)) == [(0, 2), (0, 1, 2, 3), (1, 3), (0, 1, 2, 3)]


def test_the_parameter_scheduler_counts_milestones_and_resumes():
    def scheduled(**start):
        kfac = ss.KFAC(mlp(), damping=0.8, factor_update_freq=2, inv_update_freq=100)
        return kfac.param_groups[0], ss.KFACParamScheduler(kfac, 0.5, [3, 1], 0.29, [2, 4], **start)

    def values(group):
        return group["damping"], group["factor_update_freq"], group["inv_update_freq"]

    (group, scheduler), seen = scheduled(), []
    for _ in range(5):
        seen.append(values(group))
        scheduler.step()
    assert seen == [(0.8, 2, 100), (0.4, 2, 100), (0.4, 1, 29), (0.2, 1, 29), (0.2, 1, 8)]
    assert values(scheduled(start_step=3)[0]) == seen[3]
    other_group, other = scheduled()
    other.load_state_dict(scheduler.state_dict())
    assert values(other_group) == seen[4]


def test_warm_up_and_decay():
    multipliers = list(map(warmup_and_decay(4, 3, [1, 5]), range(6)))
    assert multipliers == pytest.approx([0.25, 0.5, 0.75, 0.1, 0.1, 0.01])
    assert warmup_and_decay(4, 0, None)(0) == 1


def parsed(flags=""):
    parser = argparse.ArgumentParser()
    ss.add_arguments(parser)
    ss.add_kfac_arguments(parser)
    assert "--kfac-update-freq" in parser.format_help()
    return parser.parse_args(flags.split())


@pytest.mark.parametrize("args", [parsed(), SimpleNamespace()], ids=["flags", "nothing"])
def test_the_factorys_defaults(args):
    sgd, kfac, schedulers = ss.get_optimizer(mlp(), args)
    assert sgd.param_groups[0].items() >= {"lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4}.items()
    expected = {"damping": 0.003, "factor_decay": 0.95, "inv_update_freq": 10, "kl_clip": 0.001}
    assert kfac.param_groups[0].items() >= expected.items()
    sgd.step(), kfac.step()
    for _ in range(75):
        for scheduler in schedulers:
            scheduler.step()
    assert [part.param_groups[0]["lr"] for part in (sgd, kfac)] == pytest.approx([0.001] * 2)


def test_the_factorys_flags_reach_a_run():
    flags = (
        "--base-lr 0.4 --momentum 0.5 --weight-decay 0 --warmup-epochs 0 --lr-decay 1 "
        "--kfac-update-freq 2 --stat-decay 0.5 --damping 0.1 --damping-decay 1 --kl-clip 0.01 "
        "--kfac-update-freq-alpha 2 --kfac-update-freq-decay 1 --use-inv-kfac --skip-layers 2"
    )
    model = mlp()
    twin = copy.deepcopy(model)
    sgd, kfac, schedulers = ss.get_optimizer(model, parsed(flags))
    options = {"factor_decay": 0.5, "kl_clip": 0.01, "use_eigen_decomp": False, "skip_layers": "2"}
    by_hand = [
        ss.KFAC(twin, lr=0.4, damping=0.1, inv_update_freq=2, **options),
        torch.optim.SGD(twin.parameters(), lr=0.4, momentum=0.5),
    ]
    for _ in range(2):
        take_steps(model, [kfac, sgd], range(3))
        take_steps(twin, by_hand, range(3))
        for scheduler in schedulers:
            scheduler.step()
        by_hand[0].param_groups[0].update(
            lr=0.04, damping=0.05, factor_update_freq=2, inv_update_freq=4
        )
        by_hand[1].param_groups[0].update(lr=0.04)
    assert_close(weights(model), weights(twin))


def test_the_factory_without_kfac_and_with_two_backends():
    _, kfac, schedulers = ss.get_optimizer(mlp(), SimpleNamespace(kfac_update_freq=0))
    assert kfac is None and len(schedulers) == 1
    with pytest.raises(ValueError, match="Choose one"):
        ss.get_optimizer(mlp(), SimpleNamespace(horovod=True, backend="cpu"))


def test_the_example_trains():
    flags = "--backend cpu --epochs 2 --batches-per-allreduce 2 --kfac-comm-method mem-opt"
    output = run(sys.executable, ROOT / "examples" / "kfac.py", *flags.split()).stdout
    losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("epoch")]
    assert len(losses) == 2 and losses[1] < losses[0] / 2
    assert "3 of 3 layers preconditioned" in output
