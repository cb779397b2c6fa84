"""Every collective, over dtypes and layouts, on inputs that depend on the rank."""

import math
import time

import pytest
import torch

from samestep.compat_tests.suite.judging import assert_identical

pytestmark = pytest.mark.needs("numbers")

FLOATS = ["float32", "float16", "bfloat16", "float64"]
DTYPES = [*FLOATS, "int64", "int32", "int16", "int8", "uint8", "bool"]
# A detour through a narrower dtype would lose these.
OFFSETS = {"float32": 2**-12, "float64": 2**-40, "int32": 2**25, "int64": 2**55}
LAYOUTS = {
    "matrix": lambda tensor: tensor,
    "0-dim": lambda tensor: tensor[0, 1],
    "empty": lambda tensor: tensor[:, :0],
    "transposed": lambda tensor: tensor.t(),
    "strided": lambda tensor: tensor[:, ::2],
}


def over(dtypes):
    needs_float64 = pytest.param("float64", marks=pytest.mark.needs("float64"))
    cases = [needs_float64 if dtype == "float64" else dtype for dtype in dtypes]
    return pytest.mark.parametrize("dtype", cases)


def held_by(rank, dtype="float32", side=2):
    """Values whose sums are exact, in whatever order they are added."""
    values = (torch.arange(side * side).view(side, side) + 2 * rank) % 5
    return (values.to(getattr(torch, dtype)) + OFFSETS.get(dtype, 0)).to(getattr(torch, dtype))


def total(stack):
    wide = torch.float64 if stack.is_floating_point() else torch.int64
    return stack.to(wide).sum(0).to(stack.dtype)


def compare(backend, found, expected):
    found = {name: backend.to_host(tensor) for name, tensor in found.items()}
    assert_identical(found, expected, f"Rank {backend.rank} got a wrong result")


def in_every_layout(backend, dtype, collective, answer, layouts=LAYOUTS):
    """Check `collective(mine)` against `answer(all ranks', stacked)`, all in one graph."""
    side = 2 * backend.world_size
    by_rank = [held_by(rank, dtype, side) for rank in range(backend.world_size)]
    mine = backend.tensor(by_rank[backend.rank])
    with backend.graph():
        found = {name: collective(LAYOUTS[name](mine)) for name in layouts}
    expected = {name: answer(torch.stack([LAYOUTS[name](t) for t in by_rank])) for name in layouts}
    compare(backend, found | {"input": mine}, expected | {"input": by_rank[backend.rank]})


@over(DTYPES)
def test_sum(backend, dtype):
    in_every_layout(backend, dtype, backend.all_reduce, total)


@over(FLOATS)
def test_mean(backend, dtype):
    # Near float16's greatest value, so that adding in half precision would overflow.
    by_rank = torch.stack([held_by(rank) * 1024 + 2**15 for rank in range(backend.world_size)])
    by_rank = by_rank.to(getattr(torch, dtype))
    mean = backend.all_reduce(backend.tensor(by_rank[backend.rank]).t(), "mean")
    expected = by_rank.double().mean(0).t().to(by_rank.dtype)
    torch.testing.assert_close(backend.to_host(mean), expected)


@over(DTYPES)
def test_max_and_min(backend, dtype):
    in_every_layout(
        backend,
        dtype,
        lambda mine: torch.stack([backend.all_reduce(mine, op) for op in ("max", "min")]),
        lambda stack: torch.stack([stack.amax(0), stack.amin(0)]),
    )


@over(DTYPES)
def test_all_gather(backend, dtype):
    in_every_layout(backend, dtype, backend.all_gather, lambda stack: stack)


@over(DTYPES)
def test_broadcast(backend, dtype):
    last = backend.world_size - 1
    in_every_layout(backend, dtype, lambda mine: backend.broadcast(mine, last), lambda s: s[last])


@over(DTYPES)
def test_reduce_scatter(backend, dtype):
    in_every_layout(
        backend,
        dtype,
        backend.reduce_scatter,
        lambda stack: total(stack).chunk(backend.world_size)[backend.rank],
        [name for name in LAYOUTS if name != "0-dim"],
    )


def test_nan_travels_only_where_it_should(backend):
    last = backend.world_size - 1
    mine = backend.tensor([math.nan if backend.rank == last else 1.0, 0.0])
    found = {op: backend.all_reduce(mine, op) for op in ("sum", "mean", "max", "min")}
    expected = dict.fromkeys(found, torch.tensor([math.nan, 0]))
    found["broadcast"] = backend.broadcast(mine)
    compare(backend, found, expected | {"broadcast": torch.tensor([1.0 if last else math.nan, 0])})


def test_async_results_can_be_awaited_in_any_order(backend):
    mine = backend.tensor(held_by(backend.rank))
    first, second = backend.all_reduce_async(mine), backend.all_reduce_async(mine * 2)
    right = sum(held_by(rank) for rank in range(backend.world_size))
    found = {"second": second.wait(), "first": first.wait()}
    compare(backend, found, {"second": right * 2, "first": right})


def test_subgroups(backend):
    size, found, expected = backend.world_size, {}, {}
    mine = backend.tensor(held_by(backend.rank))
    for parts in (count for count in range(1, size + 1) if size % count == 0):
        group = backend.subgroup([range(first, size, parts) for first in range(parts)])
        members = torch.stack([held_by(r) for r in range(backend.rank % parts, size, parts)])
        for name, result, right in [
            ("all_gather", group.all_gather(mine), members),
            ("all_reduce", group.all_reduce(mine), members.sum(0)),
            ("broadcast", group.broadcast(mine, group.world_size - 1), members[-1]),
        ]:
            found[f"{name} in {parts} parts"], expected[f"{name} in {parts} parts"] = result, right
    compare(backend, found, expected)


@pytest.mark.several_ranks
def test_barrier(backend, tmp_path):
    late = tmp_path / "the last rank came"
    if backend.rank == backend.world_size - 1:
        time.sleep(0.5)
        late.touch()
    backend.barrier()
    assert late.exists(), f"Rank {backend.rank} left the barrier before the last rank came"


def test_bytes_are_counted(backend):
    before = backend.bytes_sent
    backend.all_gather(backend.tensor([1.0] * 8))
    sent = backend.bytes_sent - before
    assert sent == 32 * (backend.world_size - 1), f"Gathering 32 bytes counted as {sent}"


def test_bad_arguments(backend):
    mine = backend.tensor([1, 2])
    with pytest.raises(ValueError, match="truncated"):
        backend.all_reduce(mine, "mean")
    with pytest.raises(ValueError, match="op must be"):
        backend.all_reduce(mine, "product")
    with pytest.raises(ValueError, match="source"):
        backend.broadcast(mine, backend.world_size)
    with pytest.raises(ValueError, match="cannot split"):
        backend.reduce_scatter(backend.tensor(1.0))
    with pytest.raises(ValueError, match="must split"):
        backend.subgroup([[0], [0]])
