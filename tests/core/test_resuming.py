"""A resumed run gives what plain torch gives without a break, or is refused before it trains."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

import samestep as ss
from tests.core.test_position import seed_all

ROWS = 20
FORK = {"multiprocessing_context": "fork"}
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Noisy(data.Dataset):
    """It draws from every global generator, and from one of its own."""

    def __init__(self):
        self.generator, self.reads = np.random.default_rng(0), 0

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        self.reads += 1
        noise = torch.rand(()).item(), random.random(), np.random.rand(), self.generator.random()
        return torch.tensor([index, *noise])


class LateGenerator(Noisy):
    def __init__(self):
        self.generator, self.reads = None, 0

    def __getitem__(self, index):
        self.generator = self.generator or np.random.default_rng(0)
        return super().__getitem__(index)


class Episodes(data.Sampler):
    """Draws each batch as it is asked for, from the generator that the loop uses."""

    def __iter__(self):
        return (torch.randint(ROWS, (4,)).tolist() for _ in range(5))


class Stream(data.IterableDataset):
    reads = 0

    def __iter__(self):
        for row in range(ROWS):
            self.reads += 1
            yield row + torch.rand(())


def trained(batches):
    return [(batch.tolist(), torch.rand(()).item()) for batch in batches]


def in_plain_torch(loader, steps):
    return trained(itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps))


def with_workers(count, persistent=False, kind=Noisy):
    options = FORK | {"num_workers": count, "persistent_workers": persistent}
    return data.DataLoader(kind(), 4, shuffle=True, **options)


LOADERS = {
    "no workers": lambda: data.DataLoader(Noisy(), 4, shuffle=True),
    "workers": partial(with_workers, 2),
    "persistent workers": partial(with_workers, 2, True),
    "a generator made on first use": partial(with_workers, 1, kind=LateGenerator),
    "a sampler that draws as it goes": lambda: data.DataLoader(Noisy(), batch_sampler=Episodes()),
    "a stream that draws as it goes": lambda: data.DataLoader(Stream(), 4),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_run_with_breaks_is_plain_torch_s(name, tmp_path):
    seed_all(0)
    expected = in_plain_torch(LOADERS[name](), 22)
    seed_all(0)
    seen = []
    for stop in (1, 3, 10, 13, 22):
        batches = ss.Backend().batches(LOADERS[name](), stop)
        if seen:
            ss.load(tmp_path / "run", batches=batches)
        assert len(batches) == stop - len(seen)
        seen += trained(batches)
        ss.save(tmp_path / "run", batches=batches)
        seed_all(stop)
    assert seen == expected


def test_persistent_workers_resume_in_a_loop_that_asks_for_each_epoch():
    seed_all(0)
    expected = in_plain_torch(with_workers(2, True), 20)
    seed_all(0)
    backend, loader = ss.Backend(), with_workers(2, True)
    seen = trained(backend.batches(loader)) + trained(backend.batches(loader))
    seen += trained(itertools.islice(batches := backend.batches(loader), 3))
    position, loader = batches.state_dict(), with_workers(2, True)
    seed_all(1)
    (batches := backend.batches(loader)).load_state_dict(position)
    assert seen + trained(batches) + trained(backend.batches(loader)) == expected


@pytest.mark.parametrize("kind", [Noisy, Stream])
@pytest.mark.parametrize("name", ["cpu", "strict"])
def test_evaluating_between_runs_reads_each_example_once(name, kind):
    seed_all(0)
    expected = in_plain_torch(data.DataLoader(kind(), 4), 12)
    seed_all(0)
    backend, dataset, seen = ss.get_backend(name), kind(), []
    loader = partial(data.DataLoader, dataset, 4)
    batches = backend.batches(loader, 0)
    for stop in range(1, 13):
        position, batches = batches.state_dict(), backend.batches(loader, stop)
        batches.load_state_dict(position)
        seen += trained(batches)
        backend.evaluate(torch.neg, data.DataLoader(range(5), 2, shuffle=True))
    assert seen == expected and dataset.reads == 12 * 4


def test_one_position_can_be_handed_on_twice():
    backend, loader = ss.Backend(), data.DataLoader(Stream(), 4)
    trained(batches := backend.batches(loader, 2))
    position, runs = batches.state_dict(), []
    for _ in range(2):
        (batches := backend.batches(loader, 7)).load_state_dict(position)
        runs.append(trained(batches))
    assert runs[0] == runs[1] and len(runs[0]) == 5


IDS = torch.arange(ROWS)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: data.DataLoader(IDS, 5, shuffle=True), "batch size was 4 and is now 5"),
        (lambda: data.DataLoader(IDS[:16], 4, shuffle=True), "examples was 20 and is now 16"),
        (lambda: data.DataLoader(IDS.flip(0), 4, shuffle=True), "data has changed"),
        (lambda: data.DataLoader(IDS[torch.randperm(ROWS)], 2), "batch size was 4"),
    ],
)
def test_another_loader_is_refused_before_anything_is_loaded(other, message, tmp_path):
    next(batches := ss.Backend().batches(data.DataLoader(IDS, 4, shuffle=True), 9))
    ss.save(tmp_path / "run", nn.Linear(1, 1), batches=batches)
    weight = (model := nn.Linear(1, 1)).weight.item()
    with pytest.raises(ss.CheckpointError, match=message):
        ss.load(tmp_path / "run", model, batches=ss.Backend().batches(other, 9))
    assert model.weight.item() == weight


def test_another_order_is_refused_before_the_first_batch():
    next(batches := ss.Backend().batches(data.DataLoader(IDS, 4, shuffle=True)))
    (other := ss.Backend().batches(data.DataLoader(IDS, 4))).load_state_dict(batches.state_dict())
    with pytest.raises(ValueError, match="begins with a different batch"):
        next(other)


def test_a_shuffle_buffer_that_shares_the_loop_s_generator_is_refused():
    def shuffled():
        left = IDS.tolist()
        while left:
            yield torch.tensor([left.pop(torch.randint(len(left), ())) for _ in range(2)])

    seed_all(0)
    trained(itertools.islice(batches := ss.Backend().batches(shuffled), 6))
    (again := ss.Backend().batches(shuffled)).load_state_dict(batches.state_dict())
    with pytest.raises(ValueError, match="generator of its own"):
        next(again)


def test_at_the_end_of_a_pass_the_loader_may_change():
    trained(batches := ss.Backend().batches(data.DataLoader(IDS, 4), 5))
    (more := ss.Backend().batches(data.DataLoader(IDS, 10), 7)).load_state_dict(
        batches.state_dict()
    )
    assert torch.cat(list(more)).equal(IDS)


def shard(epoch=0):
    sampler = data.DistributedSampler(IDS, 2, 1)
    sampler.set_epoch(epoch)
    return data.DataLoader(IDS, 5, sampler=sampler)


def epochs(*numbers):
    return [batch.tolist() for epoch in numbers for batch in shard(epoch)]


def rows(*runs):
    return [batch.tolist() for batches in runs for batch in batches]


def test_each_pass_is_a_new_epoch_of_the_sampler():
    batches = partial(ss.Backend().batches, sharded=True)
    assert rows(batches(shard(), 6)) == epochs(0, 1, 2)
    assert rows(batches(partial(shard, 7), 4)) == epochs(7, 8)
    loader = shard()
    assert rows(batches(loader), batches(loader, 2), batches(loader)) == epochs(0, 1, 2)
    for epoch in (5, 5, 3):  # what the loop sets holds
        loader.sampler.set_epoch(epoch)
        assert rows(batches(loader)) == epochs(epoch)

    first = rows(saved := batches(shard(4), 3))
    (rest := batches(shard(), 6)).load_state_dict(saved.state_dict())
    assert first + rows(rest) == epochs(4, 5, 6)


def test_a_batch_sampler_and_a_stream_hear_of_epochs_too():
    class Counting(data.IterableDataset):
        number = 0

        def set_epoch(self, number):
            self.number = number

        def __iter__(self):
            yield [self.number]

    for make in (
        lambda: data.DataLoader(IDS, batch_sampler=Counting()),
        lambda: data.DataLoader(Counting(), None, collate_fn=torch.tensor),
    ):
        first = rows(saved := ss.Backend().batches(make(), 2))
        (rest := ss.Backend().batches(make(), 4)).load_state_dict(saved.state_dict())
        assert first + rows(rest) == [[0], [1], [2], [3]]


def test_the_length_is_known_where_the_loader_or_the_steps_tell_it():
    made, backend = [], ss.Backend()
    batches = backend.batches(lambda: made.append(1) or data.DataLoader(IDS, 8, shuffle=True))
    state = torch.get_rng_state()
    assert len(batches) == 3 and state.equal(torch.get_rng_state())
    assert len(list(batches)) == len(batches) == 3 and made == [1]
    assert len(backend.batches(iter(IDS), 7)) == 7
    with pytest.raises(TypeError, match="Pass steps="):
        len(backend.batches(iter(IDS)))
    assert len(list(backend.batches(iter(IDS)))) == ROWS
