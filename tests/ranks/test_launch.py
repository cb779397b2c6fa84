"""`samestep.launch`, and the runner on several ranks."""

import pytest
import torch
from torch.utils.data import DataLoader

import samestep as ss


def identify(backend, offset):
    assert ss.get_backend() is backend
    return backend.name, backend.rank + offset, backend.all_reduce(torch.tensor([backend.rank + 1]))


def fail_on_rank_one(backend):
    if backend.rank == 1:
        raise KeyError("only here")
    backend.barrier()


def shuffled_shares(backend):
    torch.manual_seed(backend.rank)
    loader = DataLoader(torch.arange(12), batch_size=4, shuffle=True)
    shares = [batch.tolist() for batch in backend.batches(loader, steps=6)]
    with pytest.raises(ValueError, match="batch of 3 cannot be split evenly among 2"):
        next(backend.batches([torch.ones(3)]))
    assert len(next(backend.batches([torch.ones(3)], sharded=True))) == 3
    return shares


@pytest.mark.parametrize("name", ["cpu", "horovod"])
def test_results_come_in_rank_order(name):
    assert ss.launch(identify, name, ranks=2, args=(10,)) == [(name, 10, 3), (name, 11, 3)]


@pytest.mark.parametrize("name", ["cpu", "horovod"])
def test_a_ranks_own_exception_reaches_the_caller(name):
    with pytest.raises(KeyError, match="only here") as raised:
        ss.launch(fail_on_rank_one, name, ranks=2)
    assert "on rank 1" in str(raised.value.__cause__)
    assert "fail_on_rank_one" in str(raised.value.__cause__)


def test_ranks_shuffle_alike_and_split_each_batch():
    first, second = ss.launch(shuffled_shares, ranks=2)
    seen = [row for mine, theirs in zip(first, second, strict=True) for row in mine + theirs]
    assert sorted(seen[:12]) == sorted(seen[12:]) == list(range(12))
    assert seen[:12] != seen[12:]


@pytest.mark.parametrize(
    ("function", "ranks", "message"),
    [(lambda backend: 0, 2, "picklable"), (identify, 0, "1 or more")],
)
def test_what_cannot_be_launched_is_refused(function, ranks, message):
    with pytest.raises(ValueError, match=message):
        ss.launch(function, ranks=ranks)
