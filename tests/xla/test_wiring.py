"""Steps that differ only in which tensor goes where each get a graph of their own."""

import pytest
import torch

import samestep as ss

PAIRS = {
    "outputs": lambda a, b, c, swap: (a * b, (b if swap else a) + c, (a if swap else b) + c),
    "a list": lambda a, b, c, swap: (a * b * c, torch.cat([b, a] if swap else [a, b])),
    "a keyword": lambda a, b, c, swap: (a * b, torch.sub(c, other=[a, b][swap]), a - b),
    "a reflected operator": lambda a, b, c, swap: (
        (a := a.view(1, 7, 1) * c) * (b := b.view(1, 7, 1) * c),
        (a.__rmatmul__ if swap else a.matmul)(b),
        a - b,
    ),
    "a read": lambda a, b, c, swap: (
        torch.tensor(((a - c) * [a, b][swap] * (a - b)).sum().item()),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_alternating_steps_give_the_results_of_plain_torch_and_compile_once_each(name):
    backend = ss.get_backend("xla")
    step, compilations = backend.step(PAIRS[name]), []
    for swap in (0, 1, 0, 1):
        host = [torch.randn(7) for _ in range(3)]
        actual = step(*map(backend.tensor, host), swap)
        expected = PAIRS[name](*host, swap)
        torch.testing.assert_close([backend.to_host(x) for x in actual], list(expected))
        compilations.append(backend.inspector.graph_counts()["compilations"])
    assert compilations[1] == compilations[3]
