"""Kernels without an optimizer around them, and optimizers on awkward tensors."""

import math
import random

import torch
from torch import nn

import samestep as ss
from samestep.engine.fusion import tensor_table
from samestep.engine.fusion.kernel import Kernel
from samestep.engine.fusion.source import CHUNK, LANES
from samestep.engine.fusion.tracing import Signature, tape_of, trace

OPTIMIZERS = {
    "adamw": lambda params, **more: ss.AdamW(params, amsgrad=True, **more),
    "lamb": lambda params, **more: ss.LAMB(params, lr=0.1, weight_decay=0.1, **more),
    "lars": lambda params, **more: ss.LARS(params, lr=0.5, weight_decay=0.1, eta=0.1, **more),
    "sgd": lambda params, **more: ss.SGD(params, lr=0.1, momentum=0.9, nesterov=True, **more),
}
_SIZES = [0, 1, 2, 15, 17, LANES - 1, LANES + 1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK + 3]
_CANARY = 777.0


def compiled(function, operands):
    """With no trial, so that the test's own comparison decides."""
    tensor_table.is_available(required=True)
    vectors, dtypes = zip(*((operand.ndim > 0, operand.dtype) for operand in operands), strict=True)
    signature = Signature(function, operands[0].device, vectors, dtypes)
    return Kernel(signature, trace(signature, tape_of(signature)))


class Scatter:
    """Lays tensors out at random, amid entries that nothing may write."""

    def __init__(self, seed):
        self.choices, self._values = random.Random(seed), torch.Generator().manual_seed(seed)
        self._rooms = []

    def shape(self):
        size = self.choices.choice(_SIZES)
        return self.choices.choice([(), (size,), (size, 1), (3, size), (2, 3, 1, size % 19)])

    def tensor(self, shape, dtype, shared_rows=False):
        order = self.choices.sample(range(len(shape)), len(shape))
        strides, stride = [0] * len(shape), self.choices.choice([1, 1, 1, 2])
        for dim in order:
            strides[dim], stride = stride, stride * max(shape[dim], 1)
        if shared_rows and shape and self.choices.random() < 0.2:
            strides[0] = 0
        room, offset = torch.full([stride + 16], _CANARY, dtype=dtype), self.choices.randrange(9)
        free = torch.ones_like(room, dtype=torch.bool)
        places = torch.arange(len(room)).as_strided(shape, strides, offset)
        free[places] = False
        room[~free] = torch.randn(int((~free).sum()), generator=self._values).to(dtype)
        self._rooms.append((room, free))
        return room.as_strided(shape, strides, offset)

    def stayed_inside(self):
        return all((room[free] == _CANARY).all() for room, free in self._rooms)


def awkward_run(make, seed, dtype, count=6, **options):
    """The weights and the state after a few steps, with gradients absent or not finite at times."""
    scatter = Scatter(seed)
    params = [nn.Parameter(scatter.tensor(scatter.shape(), dtype)) for _ in range(count)]
    optimizer, choices = make(params, **options), scatter.choices
    if seed % 3 == 0:
        optimizer.set_masks({param: param.detach() > -1 for param in params})
    for _ in range(4):
        for param in params:
            grad = scatter.tensor(param.shape, dtype, shared_rows=True)
            if grad.numel() and choices.random() < 0.25 / count:
                index = tuple(map(choices.randrange, grad.shape))
                grad[index] = choices.choice([math.nan, math.inf, -math.inf])
            param.grad = None if choices.random() < 0.15 else grad
        optimizer.step()
    assert scatter.stayed_inside()
    states = [dict(optimizer.state[param]) for param in params]
    exact = [p.detach() + s.pop("remainder", 0) for p, s in zip(params, states, strict=True)]
    return exact, states
