"""Each trap ends in the original's step, or in a refusal that says where and why."""

import inspect
import random

import numpy as np
import pytest
import torch

import samestep as ss
from samestep.porting.ir import rewrites
from tests.porting import specimens
from tests.porting.harness import Pair, assert_same, take, weights


def name_of(cls):
    return cls.__name__


@pytest.mark.parametrize("cls", specimens.FOLLOWED, ids=name_of)
def test_a_port_takes_the_originals_steps(cls):
    Pair(cls, ss.get_backend("strict")).take(range(10))


@pytest.mark.parametrize(
    "cls",
    [specimens.SharedNorm, specimens.DecaysTheIdle, specimens.LateState, specimens.CountsByTwos],
    ids=name_of,
)
def test_with_gradients_that_come_late_and_go(cls):
    Pair(cls).take(range(10), absent=lambda step, index: index == 1 and step in (0, 1, 5))


def test_a_switch_far_beyond_the_first_steps():
    pair = Pair(specimens.LateSwitch)
    pair.take([0])
    for state in pair.original.state.values():
        state["step"] = 998
    pair.port.load_state_dict(pair.original.state_dict())
    pair.take(range(1, 5))


@pytest.mark.parametrize("cls", specimens.REFUSED, ids=name_of)
def test_a_refusal_leaves_all_as_it_was(cls):
    def surroundings():
        generators = random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()
        return dict(vars(specimens)), dict(vars(cls)), generators, [p.tolist() for p in params]

    params = weights()
    before = surroundings()
    with pytest.raises(ss.PortabilityError, match=specimens.REFUSED[cls]) as caught:
        ss.port(cls)(params, backend="strict")
    assert surroundings() == before
    (finding,) = caught.value.findings
    assert finding.file == specimens.__file__ and finding.fix
    assert finding.code.endswith("# here") or "# here" not in inspect.getsource(cls)


class DrawsInItsConstructor(torch.optim.SGD):
    def __init__(self, params):
        super().__init__(params, lr=random.random())


class DrawsInEval(torch.optim.SGD):
    def eval(self):
        self.noise = random.random()


@pytest.mark.parametrize(
    ("cls", "opening"),
    [
        (specimens.DrawsFromPython, "DrawsFromPython.step() draws random numbers"),
        (specimens.SelectsByAMask, "SelectsByAMask.step() calls `"),
        (DrawsInItsConstructor, "DrawsInItsConstructor.__init__() draws random numbers"),
        (DrawsInEval, "DrawsInEval.eval() draws random numbers"),
    ],
)
def test_a_refusal_names_the_class_and_the_method(cls, opening):
    with pytest.raises(ss.PortabilityError) as caught:
        ss.port(cls)(weights(), backend="strict")
    assert caught.value.findings[0].reason.startswith(opening)


def test_a_wrong_rewrite_is_caught_before_any_step(monkeypatch):
    from samestep.porting.ir import routines

    monkeypatch.setitem(rewrites.REWRITES, "lerp", lambda a, b, weight: a + b * weight)
    routines._function.cache_clear()
    try:
        with pytest.raises(ss.PortabilityError, match="misses the original's"):
            ss.port(specimens.SharedNorm)(weights(), fused=True)
    finally:
        routines._function.cache_clear()


def test_a_difference_that_only_far_counters_show():
    class Hidden(specimens.Base):
        def direction(self, p, g, state, group):
            real = type(None).__class__
            return -g if state["step"] > 5000 and real(state["step"]) is real(1) else g

    with pytest.raises(ss.PortabilityError, match="at step 100001"):
        ss.port(Hidden)(weights(), backend="strict")


def test_bias_correction_keeps_its_digits_in_float32():
    pair = Pair(torch.optim.Adam, ss.get_backend("strict"), lr=1.0, betas=(0.9, 0.99999))
    pair.take(range(3))


def test_a_decomposition_ports_only_to_backends_that_have_it():
    Pair(specimens.Decomposes).take(range(3))
    with pytest.raises(ss.PortabilityError, match="eigh") as caught:
        Pair(specimens.Decomposes, ss.get_backend("strict"))
    assert caught.value.findings[0].code.endswith("# here")


def test_attributes_and_globals_that_the_user_changes(monkeypatch):
    pair = Pair(specimens.ReadsSettings)
    pair.take([0])
    pair.original.gain = pair.port.gain = pair.port.gain * 3
    pair.take([1])
    monkeypatch.setattr(specimens, "TEMPERATURE", 0.5)
    pair.take([2])


@pytest.mark.parametrize("backend", ["cpu", "strict"])
def test_a_rate_that_both_the_optimizer_and_the_user_set(backend):
    pair = Pair(specimens.DecaysItsRate, backend)
    pair.take(range(2))
    assert pair.port.param_groups[0]["lr"] == pytest.approx(0.081)
    for optimizer in pair:
        optimizer.param_groups[0]["lr"] /= 2
    pair.take(range(2, 4))


def test_such_a_rate_cannot_be_set_while_a_trace_is_replayed():
    backend = ss.get_backend("strict")
    model = backend.prepare(torch.nn.Linear(2, 2))
    optimizer = ss.port(specimens.DecaysItsRate)(model.parameters(), backend=backend)

    @backend.step
    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    with pytest.raises(ss.PortabilityError, match="sets `group"):
        for (x,) in backend.batches([(torch.ones(2, 2),)], steps=2):
            step(x)
            optimizer.param_groups[0]["lr"] /= 2


def test_train_and_eval():
    pair = Pair(specimens.Averaging, ss.get_backend("strict"))
    for steps in (range(2), range(2, 4)):
        with pytest.raises(RuntimeError, match="Call train"):
            take(pair.port, steps)
        for optimizer in pair:
            optimizer.train()
        pair.take(steps)
        for optimizer in (*pair, *pair):
            optimizer.eval()
        assert_same(*pair)


def test_one_program_serves_any_missing_gradients_where_it_can():
    pair, programs = Pair(specimens.BranchesOnNorms, shapes=[(2,)] * 7), set()
    for step in range(8):
        pair.take([step], absent=lambda step, index: index > 0 and (step + 1) >> (index % 4) & 1)
        programs.add(pair.port._program)
    assert len(programs) <= 2


def test_a_step_that_reads_the_loss_is_refused_only_with_a_closure():
    class ScalesByTheLoss(specimens.Base):
        def step(self, closure=None):
            self.loss = float(closure()) if closure else 1.0
            super().step()

        def direction(self, p, g, state, group):
            return g * self.loss

    pair = Pair(ScalesByTheLoss, ss.get_backend("strict"))
    pair.take(range(2))
    with pytest.raises(ss.PortabilityError, match="closure's loss"):
        pair.port.step(lambda: torch.ones(()))


@pytest.mark.parametrize("clears", [False, True])
def test_what_a_step_leaves_in_the_gradients(clears):
    class DecaysGradients(specimens.Base):
        def step(self):
            super().step()
            for grad in self.grads():
                grad.mul_(0.5)
            if clears:
                self.zero_grad()

        def direction(self, p, g, state, group):
            return g

    pair = Pair(DecaysGradients)
    pair.take([0])
    for optimizer in pair:
        optimizer.step()
    pair.assert_same()


def test_a_counter_that_all_instances_share_through_a_closure():
    calls = 0

    class Counts(specimens.Base):
        def direction(self, p, g, state, group):
            nonlocal calls
            calls += 1
            return g if calls < 5000 else -g

    with pytest.raises(ss.PortabilityError, match="outside the optimizer"):
        ss.port(Counts)(weights(), backend="strict")
    assert calls == 0
