"""The hooks for optimizer authors: the whole step, shared slots, exchanges and preconditioners."""

import copy

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.optimizers import Message, Preconditioner, Rule
from tests.support import assert_agree, assert_identical, parameters, state_of, take_steps


class AdagradNorm(ss.Optimizer):
    """One sum of squares for all parameters."""

    def __init__(self, params, **common):
        super().__init__(params, {"lr": 0.5}, **common)

    def shared_slots(self):
        return [ss.Slot("total", initial=torch.tensor(3.0))]

    def apply_step(self, sets):
        shared = self.state_store.shared
        total = shared["total"] + sum((g * g).sum() for step in sets for g in step.gradients())
        sets[0].commit(shared, {"total": total})
        for step in sets:
            step.run(Rule(divided, elementwise=True), root=total.sqrt())


def divided(weight, grad, state, options):
    return weight - options.lr * grad / options.root, {}


class Other(AdagradNorm):
    def apply_step(self, sets):
        super().apply_step(sets[:1])


@pytest.mark.parametrize("backend", [None, "strict"])
def test_a_whole_step_sees_all_parameters(backend):
    params = parameters()
    groups = [{"params": params[:2]}, {"params": params[2:]}]
    optimizer = AdagradNorm(groups, skip_nonfinite=True, backend=backend)
    expected, total = [param.detach().double() for param in params], 3
    for seed in range(3):
        take_steps(optimizer, [seed])
        total += sum(param.grad.double().square().sum() for param in params)
        expected = [w - 0.5 * p.grad / total.sqrt() for w, p in zip(expected, params, strict=True)]
    params[0].grad[0] = torch.inf
    optimizer.step()
    assert_agree((params, optimizer.state_store.shared["total"]), (expected, total))


@pytest.mark.parametrize("route", ["state_dict", "checkpoint", "copy"])
def test_shared_slots_resume(route, tmp_path):
    first = AdagradNorm(zip("abcd", parameters(), strict=True))
    take_steps(first, range(2))
    second = AdagradNorm(zip("abcd", copy.deepcopy(first.param_groups[0]["params"]), strict=True))
    if route == "state_dict":
        second.load_state_dict(first.state_dict())
    elif route == "checkpoint":
        ss.save(tmp_path, optimizer=first)
        ss.load(tmp_path, optimizer=second)
    else:
        second = copy.deepcopy(first)
    for optimizer in (first, second):
        take_steps(optimizer, [2])
    assert_identical(state_of(second), state_of(first))


def test_whole_step_optimizers_do_not_pass_for_each_other():
    with pytest.raises(ValueError, match="state of Other, which AdagradNorm cannot"):
        AdagradNorm(parameters()).load_state_dict(Other(parameters()).state_dict())


@pytest.mark.parametrize(
    "slot", [ss.Slot("updates"), ss.Slot("mine", per_rank=True), ss.Slot("w", initial="weight")]
)
def test_a_shared_slot_that_cannot_be_is_refused(slot):
    class Odd(AdagradNorm):
        def shared_slots(self):
            return [slot]

    with pytest.raises(ValueError, match=repr(slot.name)):
        Odd(parameters())


def test_a_slot_starts_from_a_copy_of_its_tensor():
    start = torch.arange(3.0, dtype=torch.float64)

    class Started(ss.SGD):
        def slots(self, param, group):
            return [ss.Slot("own", shape=(3,), initial=start), ss.Slot("like", initial=start)]

    weight = nn.Parameter(torch.zeros(2, 3))
    optimizer = Started([weight])
    optimizer.state[weight]["own"].add_(1)
    assert start.tolist() == [0, 1, 2]
    optimizer.load_state_dict(torch.optim.SGD([weight]).state_dict())
    assert_identical(optimizer.state[weight]["own"], start.float())
    assert_identical(optimizer.state[weight]["like"], start.float().expand(2, 3))


def test_sets_may_take_different_numbers_of_rounds():
    class Doubling(ss.SGD):
        def gradient_exchange(self, step):
            grads = step.gradients()
            for _ in range(step.params[0].ndim):
                grads = [2 * stack[0] for stack in (yield list(map(Message, grads)))]
            return grads

    params = [nn.Parameter(torch.zeros((2,) * dimensions)) for dimensions in (2, 0, 1)]
    take_steps(Doubling([{"params": param} for param in params], lr=1), [0])
    assert_identical([p.data for p in params], [-(2**p.ndim) * p.grad for p in params])


def forgets_to_return(self, step):
    yield []


def yields_tensors(self, step):
    yield step.gradients()


def returns_too_few(self, step):
    yield []
    return step.gradients()[1:]


@pytest.mark.parametrize(
    ("exchange", "message"),
    [
        (lambda self, step: step.gradients(), "must be a generator"),
        (forgets_to_return, "must return the updates"),
        (yields_tensors, "a list of Message"),
        (returns_too_few, "one tensor for each"),
    ],
)
def test_a_faulty_exchange_is_explained(exchange, message):
    optimizer = type("Faulty", (ss.SGD,), {"gradient_exchange": exchange})(parameters())
    before = state_of(optimizer)
    with pytest.raises((TypeError, RuntimeError), match=message):
        take_steps(optimizer, [0])
    assert_identical(state_of(optimizer), before)


class Smoothing(Preconditioner):
    def __init__(self, model, **common):
        super().__init__(model, model.parameters(), {"decay": 0.5}, **common)

    def slots(self, param, group):
        return [ss.Slot("average")]

    def apply_step(self, options):
        for param, state in self.state.items():
            param.grad.copy_(state["average"].mul_(options.decay).add_(param.grad))


def test_a_preconditioner_resumes_and_keeps_compression_away():
    model = nn.Linear(1, 1, bias=False)
    first, second = Smoothing(model), Smoothing(model)
    for preconditioner in (first, second):
        second.load_state_dict(first.state_dict())
        model.weight.grad = torch.ones(1, 1)
        preconditioner.step()
    assert (model.weight.grad.item(), second.state_store.updates) == (1.5, 2)
    with pytest.raises(ValueError, match="Smoothing needs dense gradients"):
        ss.DGCSGD(model.parameters(), lr=1)
