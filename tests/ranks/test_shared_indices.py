"""A rank loads only its own examples, and gets them whole. tests/xla runs these too."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

import samestep as ss
from tests.core.test_loop import Outsider
from tests.core.test_position import seed_all
from tests.ranks.bodies import on_ranks
from tests.ranks.test_batches import ids_in, joined

FORK = {"multiprocessing_context": "fork"}
SEQUENCES = [torch.full((1 + n * 5 % 7,), n + 1) for n in range(8)]


class Counted(data.Dataset):
    def __init__(self, rows):
        self.rows, self.reads = rows, []

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        self.reads.append(index)
        return index


def own(backend, examples):
    per_rank = len(examples) // backend.world_size
    return examples[backend.rank * per_rank :][:per_rank]


def check_reads(backend):
    torch.manual_seed(0)
    plain = data.DataLoader(range(44), 8, shuffle=True)  # whose last batch is short
    expected = [own(backend, batch.tolist()) for _ in range(2) for batch in plain]
    torch.manual_seed(backend.rank)
    loader = data.DataLoader(dataset := Counted(44), 8, shuffle=True)
    assert ids_in(backend.batches(loader)) + ids_in(backend.batches(loader)) == expected
    assert dataset.reads == [row for batch in expected for row in batch]

    rows = backend.evaluate(torch.clone, data.DataLoader(dataset := Counted(41), 8))
    assert rows.tolist() == list(range(41)) and len(dataset.reads) <= 48 / backend.world_size


@on_ranks
def test_a_rank_reads_only_its_share(backend):
    check_reads(backend)


class Noisy(data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()).item(), random.random(), np.random.rand()])


@on_ranks
def test_under_a_portable_seed_augmentation_is_one_rank_s_and_resumes(backend, tmp_path):
    (alone := ss.Backend()).seed(1, portable=True)
    expected = torch.stack(list(alone.batches(data.DataLoader(Noisy(), 4, shuffle=True), 9)))
    assert expected[..., 1:].unique().numel() == 9 * 4 * 3
    backend.seed(1)
    found = torch.stack([x.cpu() for x in backend.batches(data.DataLoader(Noisy(), 4, True), 9)])
    assert found.equal(own(backend, expected.transpose(0, 1)).transpose(0, 1))

    def run(steps, resume=False):
        options = FORK | {"num_workers": 1, "persistent_workers": True}
        batches = backend.batches(data.DataLoader(Noisy(), 4, shuffle=True, **options), steps)
        if resume:
            ss.load(tmp_path / "run", batches=batches)
        rows = ids_in(batches)
        ss.save(tmp_path / "run", batches=batches)
        return rows

    seed_all(2)
    unbroken = run(11)
    seed_all(2)
    assert run(7) + run(11, resume=True) == unbroken


@on_ranks
def test_a_batch_that_does_not_divide_is_refused_in_its_turn(backend):
    batches = backend.batches(data.DataLoader(range(11), 4, num_workers=1, **FORK))
    assert joined(backend, ids_in([next(batches), next(batches)])) == list(range(8))
    with pytest.raises(ValueError, match=r"batch of 3 cannot be split evenly.*drop_last"):
        next(batches)


@on_ranks
def test_what_a_collate_function_adds_is_not_cut(backend):
    def weighted(examples):
        return torch.tensor(examples), torch.arange(4.0)

    loader = data.DataLoader(range(6), 4, collate_fn=weighted)
    x, weights = next(backend.batches(loader))
    assert (x.tolist(), weights.tolist()) == (own(backend, [0, 1, 2, 3]), [0, 1, 2, 3])
    sums = backend.evaluate(lambda batch: batch[0] + batch[1].sum(), loader)
    assert sums.tolist() == [6, 7, 8, 9, 10, 11]


@on_ranks
def test_a_collate_function_may_pad(backend):
    loader = data.DataLoader(SEQUENCES, 4, collate_fn=partial(pad_sequence, batch_first=True))
    for batch, whole in zip(backend.batches(loader), loader, strict=True):
        assert [row[row > 0].tolist() for row in batch.cpu()] == [
            row[row > 0].tolist() for row in own(backend, whole)
        ]
        assert backend.capabilities.eager or batch.shape[1] == whole.shape[1]
    assert backend.evaluate(lambda x: x.sum(1), loader).tolist() == [s.sum() for s in SEQUENCES]


def end_to_end(examples):
    return torch.cat(examples), torch.tensor([len(example) for example in examples])


@on_ranks
def test_examples_need_not_lie_along_the_first_dimension(backend):
    for collate in (end_to_end, lambda examples: (pad_sequence(examples),)):
        batches = backend.batches(data.DataLoader(SEQUENCES[2:], 4, collate_fn=collate))
        if backend.capabilities.eager:
            assert next(batches)[0].equal(collate(own(backend, SEQUENCES[2:6]))[0])
        else:
            with pytest.raises(ValueError, match="split="):
                next(batches)


class Prebatched(Counted):
    def __getitems__(self, indices):
        return torch.tensor(indices), -torch.tensor(indices)


@on_ranks
def test_a_dataset_may_collate_for_itself(backend):
    ((x, y),) = backend.batches(data.DataLoader(Prebatched(4), 4, collate_fn=tuple))
    assert x.tolist() == (-y.cpu()).tolist() == own(backend, [0, 1, 2, 3])


@on_ranks
def test_shares_of_unequal_shapes_are_refused_where_replicas_run_one_graph(backend):
    ragged = backend.batches([SEQUENCES[:4]])
    uneven = backend.batches([torch.ones(1, 3)], split=by_columns)
    if backend.capabilities.eager:
        assert list(map(len, next(ragged))) == own(backend, [1, 6, 4, 2])
        assert next(uneven).numel() == 2 - backend.rank
    for batches in () if backend.capabilities.eager else (ragged, uneven):
        with pytest.raises(ValueError, match="unequal shapes"):
            next(batches)


def by_columns(batch, rank, world_size):
    return batch.tensor_split(world_size, dim=1)[rank]


@on_ranks
def test_split_settles_any_batch(backend):
    time_first = torch.arange(12).view(3, 4)
    collated = data.DataLoader(time_first.T, 4, collate_fn=partial(torch.stack, dim=1))
    for loader in ([time_first], collated):
        (share,) = backend.batches(loader, split=by_columns)
        assert share.cpu().equal(own(backend, time_first.T).T)
    uneven = [time_first, time_first[:, :3]]
    sums = backend.evaluate(lambda x: x.sum(0), uneven, split=by_columns)
    assert sums.tolist() == [12, 15, 18, 21, 12, 15, 18]
    with pytest.raises(ValueError, match="either split or sharded"):
        backend.batches(uneven, sharded=True, split=by_columns)


def test_on_four_ranks_each_reads_a_quarter(pools):
    pools("cpu", 4).run(check_reads)


@pytest.mark.parametrize("kind", [ss.Backend, Outsider])
def test_one_rank_calls_split_too(kind):
    batches = kind().batches([1, 2], 3, split=lambda batch, rank, ranks: (batch, rank, ranks))
    assert list(batches) == [(1, 0, 1), (2, 0, 1), (1, 0, 1)]


def draw_after_a_load(backend, position):
    torch.manual_seed(10 + backend.rank)
    batches = backend.batches(data.DataLoader(range(8), 2, shuffle=True))
    batches.load_state_dict(position)
    return ids_in(batches), torch.rand(()).item()


def test_one_rank_s_position_leaves_the_other_ranks_their_own_numbers(pool):
    next(batches := ss.Backend().batches(data.DataLoader(range(8), 2, shuffle=True)))
    position = batches.state_dict()
    rest, first_draw = torch.stack(list(batches)), torch.rand(()).item()
    second_draw = torch.rand((), generator=torch.Generator().manual_seed(11)).item()
    expected = [(rest[:, :1].tolist(), first_draw), (rest[:, 1:].tolist(), second_draw)]
    assert pool.run(draw_after_a_load, position) == expected
