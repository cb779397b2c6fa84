"""Whatever an original reads, writes or raises, its port takes the same step or is refused."""

import threading

import numpy as np
import pytest
import torch
import torch_optimizer
from torch import nn

import samestep as ss
from tests.porting import grammar, specimens
from tests.porting.harness import Pair, assert_same, params_of, take, weights
from tests.ranks.bodies import on_ranks

captured = pytest.mark.filterwarnings("error:.*steps as itself")
#: These are captured where Python's floats stay float64, or where a matrix can be factorized.
NOT_ON_A_WAFER = ("math.floor(t * 0.7)", "self.warmth", "cholesky")
PIECES = [
    *(("factors", piece) for piece in grammar.FACTORS),
    *(("each", piece) for piece in grammar.EACH),
    *(("before", piece) for piece in grammar.BEFORE),
]


@pytest.mark.parametrize(
    ("section", "piece"), PIECES, ids=[" ".join(piece.split())[:40] for _, piece in PIECES]
)
def test_each_thing_that_people_do(section, piece):
    events = [(3, f"v = 0.5; {grammar.FACTORS.get(piece, 'pass')}")]
    program = grammar.program(**{section: [piece]}, events=events)
    is_open = piece in grammar.OPEN
    assert grammar.outcome(*program, "cpu") == ("itself" if is_open else "captured")
    is_refused = is_open or any(part in piece for part in NOT_ON_A_WAFER)
    assert grammar.outcome(*program, "strict") == ("refused" if is_refused else "captured")


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("backend", ["cpu", "strict"])
def test_random_programs(seed, backend):
    assert grammar.outcome(*grammar.written(seed), backend) in ("captured", "itself", "refused")


def test_the_comparison_can_fail(monkeypatch):
    monkeypatch.setattr("samestep.porting.tracing.guards.Outside.change", lambda self: None)
    program = grammar.program(["self.args.gain"], events=[(3, "args.gain = 0.5")])
    with pytest.raises(AssertionError, match="not close"):
        grammar.outcome(*program, "cpu")


def test_a_value_that_changes_in_every_step_is_not_captured_in_every_step():
    events = [(step, f"args.gain = 1 / {step + 2}") for step in range(grammar.STEPS)]
    assert grammar.outcome(*grammar.program(["self.args.gain"], events=events), "cpu") == "itself"


def test_what_the_constructor_read_keeps_the_value_that_it_had():
    events = [(2, "args.first = 0.5"), (4, "GAIN = 2.0")]
    program = grammar.program(["self.first", "GAIN"], events=events)
    assert grammar.outcome(*program, "cpu") == "itself"
    assert grammar.outcome(*program, "strict") == "refused"


class DividesByTheNorm(specimens.Base):
    def direction(self, p, g, state, group):
        return g * (1 / g.norm().item())


@captured
@pytest.mark.parametrize("backend", ["cpu", "strict"])
@pytest.mark.parametrize(
    ("cls", "value", "error"),
    [(specimens.OtherSideFails, torch.nan, RuntimeError), (DividesByTheNorm, 0, ZeroDivisionError)],
)
def test_a_check_raises_and_the_run_goes_on_as_if_that_step_had_not_come(
    cls, value, error, backend
):
    pair = Pair(cls, backend)
    pair.take(range(2))
    params_of(pair.port)[2].grad.fill_(value)
    with pytest.raises(error, match=r"overflow|by zero"):
        pair.port.step()
    pair.assert_same()
    pair.take(range(2, 6))


@captured
def test_a_step_that_is_skipped_raises_nothing():
    optimizer = ss.port(specimens.OtherSideFails)(weights(), skip_nonfinite=True)
    take(optimizer, [0])
    params_of(optimizer)[0].grad.fill_(torch.nan)
    optimizer.step()
    assert optimizer.step_skipped


@pytest.mark.parametrize(
    "cls", [torch.optim.Adam, torch.optim.RAdam, torch.optim.NAdam, specimens.SharedNorm]
)
def test_errors_that_cannot_come_cost_no_check(cls):
    assert ss.port(cls)(weights(), backend="strict")._program.check is None


@captured
def test_another_thread_may_draw_random_numbers_meanwhile():
    done, drawn = threading.Event(), []

    def draw():
        while not done.wait(0.001):
            drawn.append(np.random.rand())

    np.random.seed(0)
    (thread := threading.Thread(target=draw)).start()
    try:
        Pair(torch.optim.Adamax).take(range(2))
    finally:
        done.set()
        thread.join()
    assert drawn == np.random.RandomState(0).rand(len(drawn)).tolist()


@captured
def test_a_frozen_copy_that_is_an_argument_may_be_large_and_may_change():
    class Anchored(specimens.Base):
        def __init__(self, params, anchor):
            super().__init__(params)
            self.anchors = dict(zip(params_of(self), anchor.parameters(), strict=True))

        def direction(self, p, g, state, group):
            return g + p - self.anchors[p]

    shapes = [(30, 20), (3,), (2, 3)]
    anchor = nn.ParameterList(weights(shapes)).requires_grad_(False)
    pair = Pair(Anchored, "strict", shapes, anchor=anchor)
    pair.take(range(2))
    anchor[0].mul_(0.5)
    pair.take(range(2, 4))


def test_a_cache_goes_on_when_the_counts_part():
    pair = Pair(torch_optimizer.RAdam, lr=0.05)
    pair.take(range(12))
    with pytest.warns(ss.SamestepWarning, match="those counts differ"):
        pair.take([12], absent=lambda step, index: index == 1)
    pair.set(lr=0.01)
    pair.take(range(13, 16))


class HoldsAnother(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.inner = torch.optim.SGD(self.param_groups, momentum=0.9)

    def step(self):
        self.inner.step()
        for param in params_of(self):
            param.data.mul_(0.99)


@on_ranks
def test_an_inner_optimizer_is_not_averaged_for_while_it_is_captured(backend):
    model, original = backend.prepare(nn.ParameterList(weights())), HoldsAnother(weights())
    port = ss.port(HoldsAnother)(model.parameters(), backend=backend, fused=True)
    for _ in range(3):
        for optimizer, factor in [(original, 1.5), (port, 1 + backend.rank)]:
            optimizer.zero_grad()
            sum(factor * param.sin().sum() for param in params_of(optimizer)).backward()
            optimizer.step()
    assert_same(port, original)
