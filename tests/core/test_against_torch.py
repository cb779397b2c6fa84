"""SGD, Adam and AdamW against torch.optim in float64."""

import copy
import io
import itertools

import pytest
import torch
from torch.optim import lr_scheduler

import samestep as ss
from tests.support import assert_agree, parameters, take_steps


def grid(**choices):
    return [
        dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())
    ]


SGD_OPTIONS = [
    options
    for options in grid(
        momentum=[0, 0.9],
        dampening=[0, 0.3],
        weight_decay=[0, 0.1],
        nesterov=[False, True],
        maximize=[False, True],
    )
    if not options["nesterov"] or (options["momentum"] and not options["dampening"])
]
ADAM_OPTIONS = [
    *grid(weight_decay=[0, 0.1], amsgrad=[False, True], maximize=[False, True]),
    {},
    {"betas": (0.0, 0.5), "eps": 1e-3},
]
CASES = [("SGD", options) for options in SGD_OPTIONS] + list(
    itertools.product(["Adam", "AdamW"], ADAM_OPTIONS)
)
COMMON_CASES = [
    ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    ("SGD", {}),
    ("Adam", {"amsgrad": True}),
    ("AdamW", {}),
]


def twins(name, dtype=torch.float32, **options):
    ours, theirs = parameters(dtype=dtype), parameters(dtype=torch.float64)
    return getattr(ss, name)(ours, **options), getattr(torch.optim, name)(theirs, **options)


def weights(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_weights_and_state_match(name, options):
    ours, theirs = twins(name, lr=0.05, **options)
    for optimizer in (ours, theirs):
        take_steps(optimizer, range(12))
    assert_agree(weights(ours), weights(theirs))
    for mine, reference in zip(weights(ours), weights(theirs), strict=True):
        for key, value in theirs.state[reference].items():
            if value is not None:
                assert_agree(ours.state[mine][key], value)


@pytest.mark.parametrize(("name", "options"), COMMON_CASES, ids=str)
def test_float64_keeps_its_precision(name, options):
    ours, theirs = twins(name, torch.float64, lr=0.05, **options)
    for optimizer in (ours, theirs):
        take_steps(optimizer, range(5))
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
@pytest.mark.parametrize(
    "make_scheduler",
    [
        lambda optimizer: lr_scheduler.StepLR(optimizer, 2, gamma=0.5),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),  # momentum too
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step % 3),
    ],
)
def test_torch_schedulers(name, make_scheduler):
    ours, theirs = twins(name, lr=0.05)
    for optimizer in (ours, theirs):
        scheduler = make_scheduler(optimizer)
        for step in range(8):
            take_steps(optimizer, [step])
            scheduler.step()
    assert_agree(weights(ours), weights(theirs))


@pytest.mark.parametrize(("name", "options"), COMMON_CASES, ids=str)
def test_groups_added_later_and_missing_gradients(name, options):
    ours, theirs = twins(name, lr=0.05, **options)
    for optimizer, dtype in ((ours, torch.float32), (theirs, torch.float64)):
        take_steps(optimizer, range(2))
        optimizer.add_param_group({"params": parameters(1, dtype=dtype), "weight_decay": 0.2})
        take_steps(optimizer, range(2, 4))
        for absent in (0, 5, 1):
            weights(optimizer)[absent].grad = None
            optimizer.step()
        take_steps(optimizer, range(4, 6))
    assert_agree(weights(ours), weights(theirs))


def test_momentum_enabled_later_starts_undampened():
    ours, theirs = twins("SGD", lr=0.05, dampening=0.5)
    for optimizer in (ours, theirs):
        take_steps(optimizer, range(2))
        optimizer.param_groups[0]["momentum"] = 0.9
        take_steps(optimizer, range(2, 5))
    assert_agree(weights(ours), weights(theirs))


def test_a_tensor_rate_is_followed_in_place():
    ours, theirs = twins("Adam", lr=0.05)
    ours.param_groups[0]["lr"] = lr = torch.tensor(0.05)
    for step in range(3):
        theirs.param_groups[0]["lr"] = lr.mul_(0.5).item()
        for optimizer in (ours, theirs):
            take_steps(optimizer, [step])
    assert_agree(weights(ours), weights(theirs))


@pytest.mark.parametrize(("name", "options"), COMMON_CASES, ids=str)
@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize(("first", "second"), [(ss, torch.optim), (torch.optim, ss)])
def test_state_moves_to_and_from_torch(name, options, steps_before, first, second):
    _, uninterrupted = twins(name, lr=0.05, **options)
    take_steps(uninterrupted, range(6))

    source = getattr(first, name)(parameters(), lr=0.05, **options)
    take_steps(source, range(steps_before))
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    target = getattr(second, name)(copy.deepcopy(weights(source)), lr=123.0)
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    take_steps(target, range(steps_before, 6))
    assert_agree(weights(target), weights(uninterrupted))


@pytest.mark.parametrize("max_norm", [0.5, 100.0])
def test_clipping_matches_torch_and_leaves_gradients_alone(max_norm):
    ours, theirs = parameters(), parameters(dtype=torch.float64)
    take_steps(ss.SGD(ours, lr=0.1, max_grad_norm=max_norm), [0])
    reference = torch.optim.SGD(theirs, lr=0.1)

    def clip(*_):
        assert_agree([param.grad for param in ours], [param.grad for param in theirs])
        torch.nn.utils.clip_grad_norm_(theirs, max_norm)

    reference.register_step_pre_hook(clip)
    take_steps(reference, [0])
    assert_agree(ours, theirs)
