"""Runs an original and its port side by side."""

import torch
from torch import nn

import samestep as ss

SHAPES = [(4, 3), (3,), (2, 3)]


def drawn(seed, shapes=SHAPES):
    draws = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=draws) for shape in shapes]


def weights(shapes=SHAPES):
    return [nn.Parameter(tensor) for tensor in drawn(0, shapes)]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def take(optimizer, steps, absent=lambda step, index: False):
    """One step for each number in `steps`, which seeds its gradients."""
    params = params_of(optimizer)
    for step in steps:
        grads = drawn(step + 1, [param.shape for param in params])
        for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
            param.grad = None if absent(step, index) else grad.to(param.dtype)
        optimizer.step()


class Pair:
    """An original and its port, each on two groups of the same weights."""

    def __init__(self, cls, backend=None, shapes=SHAPES, **options):
        def groups():
            params = weights(shapes)
            return [{"params": params[:2]}, {"params": params[2:]}]

        self.port = ss.port(cls)(groups(), backend=backend, **options)
        self.original = cls(groups(), **options)

    def __iter__(self):
        return iter((self.original, self.port))

    def take(self, steps, **keywords):
        for optimizer in self:
            take(optimizer, steps, **keywords)
        self.assert_same()

    def set(self, **options):
        for optimizer in self:
            optimizer.param_groups[0].update(options)

    def assert_same(self):
        assert_same(self.port, self.original)


def assert_same(one, other):
    torch.testing.assert_close(params_of(one), params_of(other), rtol=1e-5, atol=1e-6)
