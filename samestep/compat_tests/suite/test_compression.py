"""What compression asks of a backend: the same ties, the same draws, and nothing lost."""

from functools import partial

import pytest
import torch

from samestep.compat_tests.suite.judging import assert_follows_trajectory
from samestep.compat_tests.trials.fixed_gradients import FixedGradientRun, trajectories
from samestep.compat_tests.workloads.recipes import recipe
from samestep.optimizers.compression.sampling import draw

pytestmark = pytest.mark.needs("numbers")


@pytest.mark.parametrize("optimizer", ["dgcsgd"])
def test_authors_trajectories(backend, optimizer, common):
    # A case for fewer ranks holds here too, if the extra ranks repeat its gradients evenly.
    for case in (c for c in trajectories("DGCSGD") if backend.world_size % c["ranks"] == 0):
        assert_follows_trajectory(backend, optimizer, case, common)


@pytest.mark.parametrize("optimizer", ["dgcsgd"])
def test_ties_go_to_the_lower_index(backend, optimizer, common):
    grad = torch.tensor([[1.0, -2, 0, 2], [2, 3, -2, 1]])
    run = FixedGradientRun(
        backend,
        {"w": torch.zeros(2, 4)},
        partial(recipe(optimizer).optimizer, lr=1, compress_ratio=3 / 8, backend=backend, **common),
    )
    run.take([{"w": grad}])
    sent = -run.weights()["w"]
    expected = torch.tensor([[0.0, -2, 0, 2], [0, 3, 0, 0]])
    torch.testing.assert_close(sent, expected, msg=f"Of {grad.tolist()} it sent {sent.tolist()}")


@pytest.mark.parametrize("optimizer", ["sparsifiedsgd"])
def test_random_choices_are_the_hosts_and_lose_nothing(backend, optimizer, common):
    sizes, k, steps, ranks = {"block": 11, "random": 13}, 4, 3, backend.world_size

    def grads(rank):
        return {name: torch.arange(1.0, size + 1) + 16 * rank for name, size in sizes.items()}

    def make(params):
        groups = [{"params": [(name, param)], "selection": name} for name, param in params]
        options = {"sparse_grad_size": k, "average_world": False, "seed": 7}
        return recipe(optimizer).optimizer(groups, lr=1, backend=backend, **options, **common)

    run = FixedGradientRun(backend, {name: torch.zeros(size) for name, size in sizes.items()}, make)
    run.take([grads(backend.rank)] * steps)

    for number, (name, param) in enumerate(run.model.named()):
        memories, weight = torch.zeros(ranks, sizes[name]), torch.zeros(sizes[name])
        for step in range(steps):
            for rank, memory in enumerate(memories):
                memory += grads(rank)[name]
                draws = draw(7, torch.tensor(rank), [torch.tensor(step)], [number], k + 1)
                chosen = CHOOSERS[name](draws[0].tolist(), sizes[name], k)
                weight[chosen] -= memory[chosen]
                memory[chosen] = 0
        kept = backend.to_host(run.optimizer.state[param]["memory"])
        assert run.weights()[name].tolist() == weight.tolist(), f"{name} sent other elements"
        assert kept.tolist() == memories[backend.rank].tolist(), f"{name} kept other elements"


def block_of(draws, size, k):
    starts = range(0, size, k)
    start = starts[draws[0] % len(starts)]
    return list(range(start, min(start + k, size)))


def scattered_over(draws, size, k):
    stretches = [part.tolist() for part in torch.arange(size).tensor_split(k)]
    return [(part[draws[i] % len(part)] + draws[k]) % size for i, part in enumerate(stretches)]


CHOOSERS = {"block": block_of, "random": scattered_over}
