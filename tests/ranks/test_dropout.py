"""On several ranks, portable dropout gives one rank's masks or raises."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import samestep as ss
from tests.loops import wave
from tests.ranks.bodies import on_ranks
from tests.support import assert_agree


def drop(x):
    return F.dropout(x, 0.5)


def ones(x, *shape):
    return torch.ones(shape, device=x.device)


def weight(x, *shape):
    return nn.Parameter(wave(*shape).to(x.device))


def time_first(x, rows):
    return drop(torch.einsum("...i,ji->j...", x, weight(x, rows, 4))).transpose(0, 1)


# Each gets x of shape (examples, 2, 4), with 4 examples in all. So other axes have their length.
FOLLOWED = [
    lambda x: time_first(x, 2),
    lambda x: time_first(x, 4),
    lambda x: drop(torch.einsum("zti,ai", x, weight(x, 4, 4))).transpose(0, 2),
    lambda x: drop(torch.tensordot(weight(x, 2, 4), x, ([1], [2]))).transpose(0, 1),
    lambda x: drop(F.linear(weight(x, 4, 4), x[:, 0])).T,
    lambda x: drop(x[:, 0].adjoint()).T,
    lambda x: drop(torch.transpose(input=x, dim0=0, dim1=1)).transpose(0, 1),
    lambda x: drop(ones(x, *x.shape) + x),
    lambda x: drop(torch.ones_like(x)),
    lambda x: x * x.new_empty(len(x), 1, 1).bernoulli_(0.5),
    lambda x: x @ drop(weight(x, 4, 4).tanh().T),
]


@on_ranks
def test_examples_are_told_from_axes_of_their_length(backend):
    def step(x):
        return [layout(x) for layout in FOLLOWED]

    x, alone = wave(4, 2, 4), ss.Backend()
    alone.seed(3, portable=True)
    backend.seed(3, portable=True)
    results = backend.step(step)(backend.tensor(x.chunk(2)[backend.rank]))
    backend.seed(0)
    for ours, whole in zip(results, alone.step(step)(x), strict=True):
        assert_agree(backend.to_host(ours), whole.chunk(2)[backend.rank])


@on_ranks
def test_where_the_examples_are_lost_it_raises(backend):
    x, classes = backend.tensor(wave(4, 3, 5)), backend.ones((5,))
    lost = [
        (lambda x: drop(ones(x, *x.shape)), x),
        (lambda x: drop(ones(x, len(x) * 3, 5) @ weight(x, 5, 5)), x),
        (lambda x: drop(weight(x, 3, 5).repeat(len(x), 1)), x),
        (lambda x: drop(x.repeat_interleave(2, 0)), x),
        (lambda x: drop(torch.cat([x[:1], x[1:]])), x),
        (lambda x: drop(weight(x, 4, 2).type_as(x)), x),
        (lambda x, count: drop(ones(x, count, 5)), x, 4),
        (lambda labels: drop(x), backend.ones((4,))),
        (lambda: drop(x),),
        (lambda classes, x: drop(x), classes, x),
        (lambda classes, x: drop(x * classes), classes, x),
    ]
    backend.seed(3, portable=True)
    for step, *arguments in lost:
        with pytest.raises(ss.SetupError, match=r"cannot tell where the examples.*ones_like"):
            backend.step(step)(*arguments)
    backend.seed(0)
