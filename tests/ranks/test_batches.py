"""An epoch covers each row once, however the loader shuffles. tests/xla runs these too."""

import contextlib
import gc
import itertools
import random
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

import samestep as ss
from tests.ranks.bodies import on_ranks

ROWS = 64
IDS = torch.arange(ROWS)


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def draw_all():
    return [torch.rand(()).item(), random.random(), np.random.rand()]


def of_all_ranks(backend, values):
    return backend.to_host(backend.all_gather(backend.tensor(values))).tolist()


_listeners, _listening = {}, contextlib.ExitStack()


@contextlib.contextmanager
def hearing():
    """This rank's warnings. XLA's ranks are threads, which `catch_warnings` cannot tell apart."""
    if not _listeners:
        _listening.enter_context(warnings.catch_warnings())
        warnings.simplefilter("always")
        warnings.showwarning = lambda text, *_: _listeners[threading.get_ident()].append(str(text))
    try:
        yield _listeners.setdefault(threading.get_ident(), [])
    finally:
        del _listeners[threading.get_ident()]
        if not _listeners:
            _listening.close()


def ids_in(batches, between=lambda: None):
    """This rank's ids, by batch."""
    return [(batch.cpu().tolist(), between())[0] for batch in batches]


def joined(backend, ids):
    """The rows in the order of the global batches."""
    by_batch = zip(*of_all_ranks(backend, ids), strict=True)
    return [row for shares in by_batch for share in shares for row in share]


class Ordered(data.Sampler):
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return iter(self.order())


def one_by_one(below):
    """Draws for each row, so never only at the start."""
    left = list(range(ROWS))
    while left:
        yield left.pop(int(below(len(left))))


class Stream(data.IterableDataset):
    def __iter__(self):
        return one_by_one(random.randrange)


def sampled(order, **options):
    return data.DataLoader(IDS, 8, sampler=Ordered(order), **options)


def privately(generator, method):
    return sampled(lambda: one_by_one(getattr(generator, method)))


def seeded(seed):
    return torch.Generator().manual_seed(seed)


LOADERS = {
    "torch": lambda seed: data.DataLoader(IDS, 8, shuffle=True),
    "generator": lambda seed: data.DataLoader(IDS, 8, shuffle=True, generator=seeded(seed)),
    "sampler's generator": lambda seed: data.DataLoader(
        IDS, 8, sampler=data.RandomSampler(IDS, generator=seeded(seed))
    ),
    "python": lambda seed: sampled(lambda: random.sample(range(ROWS), ROWS)),
    "numpy": lambda seed: sampled(lambda: np.random.permutation(ROWS)),
    "late torch": lambda seed: sampled(lambda: one_by_one(lambda n: torch.randint(n, ()))),
    "late numpy": lambda seed: sampled(lambda: one_by_one(np.random.randint)),
    "Random": lambda seed: privately(random.Random(seed), "randrange"),
    "RandomState": lambda seed: privately(np.random.RandomState(seed), "randint"),
    "default_rng": lambda seed: privately(np.random.default_rng(seed), "integers"),
    "iterable": lambda seed: data.DataLoader(Stream(), 8),
    "collate": lambda seed: data.DataLoader(
        IDS, 8, collate_fn=lambda rows: torch.stack(random.sample(rows, 8))
    ),
    "made for each pass": lambda seed: lambda: iter(IDS[np.random.permutation(ROWS)].split(8)),
}


@on_ranks
def test_each_epoch_covers_each_row_once(backend):
    def draw_on_rank_zero():
        return backend.rank or draw_all()

    for (name, make), seed in itertools.product(LOADERS.items(), (backend.rank, 0)):
        seed_all(seed)
        order = joined(backend, ids_in(backend.batches(make(seed), 16), draw_on_rank_zero))
        first, second = order[:ROWS], order[ROWS:]
        assert sorted(first) == sorted(second) == IDS.tolist(), (name, seed)
        assert first != second, (name, seed)


@on_ranks
def test_ranks_seeded_alike_draw_what_one_rank_would(backend):
    def run(on, make, between):
        seed_all(3)
        return ids_in(on.batches(make(3), 10), between), draw_all()

    def train():
        return draw_all(), backend.barrier()

    for (name, make), between in itertools.product(LOADERS.items(), (list, train)):
        expected, draws_after = run(ss.Backend(), make, between)
        ids, draws = run(backend, make, between)
        assert joined(backend, ids) == list(itertools.chain(*expected)), name
        assert draws == draws_after, name


@on_ranks
def test_a_rank_with_a_seed_of_its_own_keeps_its_generators(backend):
    seed_all(backend.rank)
    untouched, generator = draw_all(), seeded(backend.rank)
    seed_all(backend.rank)
    own = data.DataLoader(IDS, 8, shuffle=True, generator=generator)
    for loader in (own, *(make(backend.rank) for make in LOADERS.values())):
        list(backend.batches(loader))
    if backend.rank:
        assert draw_all() == untouched
        assert generator.get_state().equal(seeded(backend.rank).get_state())


@on_ranks
def test_workers_and_persistent_workers(backend):
    seed_all(backend.rank)
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    for loader in (
        data.DataLoader(Stream(), 8, **options),
        sampled(lambda: one_by_one(np.random.randint), **options),
    ):
        first, second = (joined(backend, ids_in(backend.batches(loader))) for _ in range(2))
        assert sorted(first) == sorted(second) == IDS.tolist() and first != second


@on_ranks
def test_a_shuffle_that_cannot_be_shared_is_refused_on_every_rank(backend):
    def hidden():
        yield from IDS[np.random.default_rng(backend.rank).permutation(ROWS)].split(8)

    def augmented():
        return ((ids + torch.rand(8, generator=seeded(backend.rank)) * 99, ids) for ids in hidden())

    beforehand = data.DataLoader(torch.cat(list(hidden())), 8, shuffle=True)
    for loader in (hidden, augmented, beforehand):
        with pytest.raises(ValueError, match="Seed that shuffle alike"):
            next(backend.batches(loader))
    sampler = data.DistributedSampler(IDS, 2, backend.rank)
    with pytest.raises(ValueError, match="sharded=True"):
        next(backend.batches(data.DataLoader(IDS, 8, sampler=sampler)))
    with hearing() as heard:
        assert len(list(backend.batches(IDS[backend.rank :: 2].split(8), steps=9))) == 9
    assert len(heard) == 1 and "sharded=True" in heard[0]


class Augmented(data.Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return np.random.rand(), index


@on_ranks
def test_ranks_may_augment_differently_and_leave_early(backend):
    noise = np.random.RandomState(backend.rank).rand(ROWS).reshape(8, 2, 4)[:, backend.rank]
    seed_all(backend.rank)
    with hearing() as heard:
        batches = list(backend.batches(data.DataLoader(Augmented(), 8, shuffle=True)))
        for make in LOADERS.values():
            list(itertools.islice(backend.batches(make(backend.rank)), 1 + 5 * backend.rank))
    assert not heard
    assert [x.cpu().tolist() for x, _ in batches] == noise.tolist()
    assert sorted(joined(backend, ids_in(ids for _, ids in batches))) == IDS.tolist()


@on_ranks
def test_rows_meet_their_strings_and_targets(backend):
    x, mine = torch.arange(4.0), slice(2 * backend.rank, 2 * backend.rank + 2)
    targets = [{"boxes": torch.full((2, 4), n)} for n in x.tolist()]
    for loader, read in [
        ([{"x": x, "text": list("0123")}], lambda b: (b["x"], b["text"])),
        ([(x, x.numpy())], lambda b: b),
        (
            [([n.expand(2, 3, 3) for n in x], targets)],
            lambda b: ([i.cpu().mean() for i in b[0]], [t["boxes"].cpu().mean() for t in b[1]]),
        ),
    ]:
        for column in read(next(backend.batches(loader))):
            assert [float(value) for value in column] == x[mine].tolist()


def warnings_of(backend, model, optimizer, steps=110, average=False, **options):
    """What training says of `backend=`."""

    @backend.step
    def step(x):
        model(x).square().mean().backward()
        for param in model.parameters() if average else ():
            param.grad = backend.all_reduce(param.grad, "mean")
        optimizer.step()
        model.zero_grad()

    with hearing() as heard:
        for x in backend.batches([torch.arange(12.0).view(4, 3) / 12], steps, **options):
            step(x)
    return [text for text in heard if "backend=" in text]


@on_ranks
def test_replicas_that_nothing_exchanges_for_get_one_warning(backend):
    for kind in (torch.optim.SGD, ss.SGD):
        model = backend.prepare(nn.Linear(3, 2))
        (warning,) = warnings_of(backend, model, kind(model.parameters(), lr=0.01))
        assert "bias differs" in warning


@on_ranks
def test_replicas_that_stay_equal_get_none(backend):
    model = backend.prepare(nn.Linear(3, 2))
    optimizer = ss.SGD(model.parameters(), lr=0.01, backend=backend)
    assert not warnings_of(backend, model, optimizer, 24)

    model = backend.prepare(nn.Linear(3, 2))
    for _ in backend.batches([torch.ones(3)], 5 * backend.rank, sharded=True):
        pass  # one rank evaluates
    assert not warnings_of(backend, model, torch.optim.SGD(model.parameters(), 0.01), 24, True)

    if backend.name == "cpu":
        model = nn.parallel.DistributedDataParallel(backend.prepare(nn.Linear(3, 2)))
        assert not warnings_of(backend, model, ss.SGD(model.parameters(), lr=0.01), 24)


@on_ranks
def test_the_watch_leaves_a_lone_rank_and_its_model_free(backend):
    model = backend.prepare(nn.Linear(3, 2))
    optimizer, alive = torch.optim.SGD(model.parameters(), 0.01), weakref.ref(model)
    assert not warnings_of(backend, model, optimizer, 3 + 30 * backend.rank, sharded=True)
    del model
    gc.collect()
    assert alive() is None
    backend.barrier()
