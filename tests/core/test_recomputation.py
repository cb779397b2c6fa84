"""`torch.utils.checkpoint` on `strict`."""

import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from samestep.backends.registry import create_backend
from tests import recomputation

pytestmark = pytest.mark.parametrize("reentrant", [False, True])


@pytest.mark.parametrize(
    "check",
    [
        recomputation.check_against_torch,
        recomputation.check_portable_masks,
        recomputation.check_the_device_s_masks,
    ],
)
def test_it_recomputes_as_torch_does(check, reentrant):
    check(create_backend("strict"), reentrant)


def test_activations_are_freed_before_backward(reentrant):
    memories = []

    def block(x):
        inner = x * 2
        memories.append(weakref.ref(inner.untyped_storage()))
        return inner.sin()

    @create_backend("strict").step
    def step(x):
        results = block(x), checkpoint(block, x, use_reentrant=reentrant)
        assert [memory() is None for memory in memories] == [False, True]
        sum(results).sum().backward()

    step(torch.ones(3, requires_grad=True))
