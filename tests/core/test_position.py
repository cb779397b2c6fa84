"""A run of batches goes on, after a load, as it would have without the break."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import samestep as ss
from tests.core.test_loop import Outsider

ROWS = torch.arange(12)


class CountingSampler:
    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return len(ROWS)

    def __iter__(self):
        yield from np.random.default_rng(self.epoch).permutation(len(ROWS))
        self.epoch += 1


class Augmented:
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, row):
        return row * 1000 + random.randrange(1000)


def by_numpy():
    yield from ROWS[np.random.permutation(len(ROWS))].split(4)


def unseeded():
    generator = torch.Generator().manual_seed(torch.randint(99, ()).item())
    return DataLoader(ROWS, 4, shuffle=True, generator=generator)


SOURCES = {
    "shuffled": lambda: partial(DataLoader, ROWS, 4, shuffle=True),
    "a loader itself": lambda: DataLoader(ROWS, 4, shuffle=True),
    "own generator": lambda: unseeded,
    "shuffled as it is made": lambda: lambda: ROWS[torch.randperm(12)].split(4),
    "a generator function": lambda: by_numpy,
    "counts its epochs": lambda: lambda: DataLoader(ROWS, 4, sampler=CountingSampler()),
    "augments": lambda: partial(DataLoader, Augmented(), 4, shuffle=True),
}


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


def taken(batches, count=None):
    """The loop draws too, as dropout would."""
    rows = []
    while len(rows) != count and (batch := next(batches, None)) is not None:
        rows.append(batch.tolist())
        torch.rand(()), random.random(), np.random.rand()
    return rows


def assert_resumes(backend, make_source, steps, stops, path):
    seed_all(0)
    expected = taken(backend.batches(make_source(), steps))
    seed_all(0)
    rows = []
    for number, stop in enumerate([*stops, None]):
        batches = backend.batches(make_source(), steps)
        if number:
            ss.load(path, batches=batches)
        assert batches.done == len(rows)
        rows += taken(batches, stop and stop - len(rows))
        batches.close()
        ss.save(path, batches=batches)
        seed_all(1 + number + backend.rank)
    assert rows == expected


@pytest.mark.parametrize("source", SOURCES)
def test_a_run_resumes_within_and_between_passes(source, tmp_path):
    assert_resumes(ss.Backend(), SOURCES[source], 14, [1, 3, 7, 7, 8, 14], tmp_path / "run")


@pytest.mark.parametrize("name", ["cpu", "strict"])
def test_one_pass_resumes_and_stays_finished(name, tmp_path):
    assert_resumes(ss.get_backend(name), SOURCES["shuffled"], None, [2, 9], tmp_path / "run")


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("first", [0, 4, 6, None])
def test_a_finished_run_can_be_extended(source, first):
    backend = ss.Backend()
    seed_all(0)
    expected = taken(backend.batches(SOURCES[source](), 11))
    seed_all(0)
    rows = taken(batches := backend.batches(SOURCES[source](), first))
    state = batches.state_dict()
    seed_all(1)
    (more := backend.batches(SOURCES[source](), 11)).load_state_dict(state)
    assert rows + taken(more) == expected


def test_resuming_loads_nothing_again():
    reads = []

    class Counted(Augmented):
        def __getitem__(self, row):
            reads.append(row)
            return row

    source = partial(DataLoader, Counted(), 4, shuffle=True)
    taken(batches := ss.Backend().batches(source, 31))
    batches.close()
    (more := ss.Backend().batches(source, 32)).load_state_dict(batches.state_dict())
    reads.clear()
    assert len(taken(more)) == 1 and len(reads) == 4


def test_an_outside_backend_s_batches_are_replayed(tmp_path):
    assert_resumes(Outsider(), SOURCES["own generator"], 8, [2, 7], tmp_path / "run")
    with pytest.raises(ValueError, match="seeded generator of its own"):
        assert_resumes(Outsider(), SOURCES["shuffled"], 8, [5], tmp_path / "run")


def test_other_data_is_refused():
    taken(batches := ss.Backend().batches(partial(iter, ROWS.split(4))), 2)
    other = ss.Backend().batches(partial(iter, ROWS.flip(0).split(4)))
    other.load_state_dict(batches.state_dict())
    with pytest.raises(ValueError, match="begins with a different batch"):
        next(other)


def test_batches_that_have_begun_are_not_loaded(tmp_path):
    next(batches := ss.Backend().batches([1, 2, 3]))
    ss.save(tmp_path / "run", batches=batches)
    with pytest.raises(ss.CheckpointError, match="have begun"):
        ss.load(tmp_path / "run", batches=batches)
    assert list(batches) == [2, 3]
