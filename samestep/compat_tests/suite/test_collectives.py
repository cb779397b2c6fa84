"""Every collective, on inputs that depend on the rank."""

import pytest
import torch

pytestmark = pytest.mark.needs("numbers")

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool]


def held_by(rank, dtype=torch.float32, rows=2):
    return ((torch.arange(rows * 3).view(rows, 3) + 2 * rank) % 5).to(dtype)


def same(backend, result, expected):
    torch.testing.assert_close(backend.to_host(result), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_collectives(backend, dtype):
    ranks = backend.world_size
    everyone = torch.stack([held_by(rank, dtype, 2 * ranks) for rank in range(ranks)])
    mine, total = backend.tensor(everyone[backend.rank]), everyone.double().sum(0).to(dtype)
    same(backend, backend.all_reduce(mine), total)
    same(backend, backend.all_reduce(mine, "max"), everyone.amax(0))
    same(backend, backend.all_gather(mine), everyone)
    same(backend, backend.broadcast(mine, ranks - 1), everyone[-1])
    same(backend, backend.reduce_scatter(mine), total.chunk(ranks)[backend.rank])
    backend.barrier()
    same(backend, mine, everyone[backend.rank])


def test_nan_travels_only_where_it_should(backend):
    last = backend.world_size - 1
    mine = backend.tensor([float("nan") if backend.rank == last else 1.0])
    same(backend, backend.all_reduce(mine, "max"), torch.tensor([float("nan")]))
    same(backend, backend.broadcast(mine), torch.tensor([1.0 if last else float("nan")]))


def test_async_results_can_be_awaited_in_any_order(backend):
    mine = backend.tensor(held_by(backend.rank))
    first, second = backend.all_reduce_async(mine), backend.all_reduce_async(mine * 2)
    total = sum(held_by(rank) for rank in range(backend.world_size))
    same(backend, second.wait(), total * 2)
    same(backend, first.wait(), total)


def test_subgroups(backend):
    ranks = backend.world_size
    for parts in (count for count in range(1, ranks + 1) if ranks % count == 0):
        group = backend.subgroup([range(first, ranks, parts) for first in range(parts)])
        members = torch.stack([held_by(r) for r in range(backend.rank % parts, ranks, parts)])
        mine = backend.tensor(held_by(backend.rank))
        same(backend, group.all_gather(mine), members)
        same(backend, group.all_reduce(mine), members.sum(0))
        same(backend, group.broadcast(mine, group.world_size - 1), members[-1])
