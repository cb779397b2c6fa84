"""An epoch covers each row once, however the loader shuffles. tests/xla runs these too."""

import itertools
import random

import numpy as np
import pytest
import torch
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
    "batch sampler": lambda seed: data.DataLoader(
        IDS, batch_sampler=Ordered(lambda: np.random.permutation(ROWS).reshape(8, 8))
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
def test_a_sampler_whose_generator_is_out_of_reach_follows_rank_0(backend):
    def order(rank, rows):
        return np.random.default_rng(rank).permutation(rows)

    for rows, drop_last in ((60, True), (24, False)):
        sampler = Ordered(lambda rows=rows: order(backend.rank, rows))
        loader = data.DataLoader(IDS[:60], 8, sampler=sampler, drop_last=drop_last)
        expected = order(0, rows)[: rows // 8 * 8].tolist()
        assert joined(backend, ids_in(backend.batches(loader))) == expected


class OwnRows(data.Dataset):
    def __init__(self, rank):
        self.rank = rank

    def __len__(self):
        return ROWS // 2

    def __getitem__(self, index):
        return np.random.default_rng().random(), 2 * index + self.rank


@on_ranks
def test_data_that_differs_between_ranks_is_refused_on_every_rank(backend):
    def hidden():
        yield from IDS[np.random.default_rng(backend.rank).permutation(ROWS)].split(8)

    class Closed(OwnRows):
        def __getitem__(self, index):
            return 2 * index + rank

    rank = backend.rank
    for loader in (
        hidden,
        IDS[rank::2].split(8),
        data.DataLoader(torch.cat(list(hidden())), 8, shuffle=True),
        data.DataLoader(data.Subset(IDS, range(rank, ROWS, 2)), 8),
        data.DataLoader(IDS[: ROWS - rank], 8),
        data.DataLoader(OwnRows(rank), 8),
        data.DataLoader(OwnRows(rank), 8, num_workers=1, multiprocessing_context="fork"),
        data.DataLoader(Closed(0), 8),
        data.DataLoader(IDS, 8, sampler=range(rank, ROWS, 2)),
        data.DataLoader(IDS, 8, sampler=data.DistributedSampler(IDS, 2, rank)),
    ):
        with pytest.raises(ValueError, match="sharded=True"):
            next(backend.batches(loader))


@on_ranks
def test_orders_that_part_after_the_first_batch_are_refused(backend):
    order = [*range(8), *np.random.default_rng(backend.rank).permutation(range(8, ROWS))]
    for loader in (sampled(lambda: order), lambda: iter(IDS[order].split(8))):
        with pytest.raises(ValueError, match="batch 2 differs"):
            ids_in(backend.batches(loader), backend.barrier)


class Augmented(data.Dataset):
    def __init__(self, rank):
        self.generator = np.random.default_rng(rank)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return self.generator.random(), index


@on_ranks
def test_ranks_may_augment_differently_and_leave_early(backend):
    seed_all(backend.rank)
    batches = list(backend.batches(data.DataLoader(Augmented(backend.rank), 8, shuffle=True)))
    for make in LOADERS.values():
        list(itertools.islice(backend.batches(make(backend.rank)), 1 + 5 * backend.rank))
    noise = np.random.default_rng(backend.rank).random((8, 4))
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
