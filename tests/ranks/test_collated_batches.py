"""Whatever a collate function or `split=` makes, the ranks do what one would, or all raise."""

import contextlib
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import samestep as ss
from tests.ranks.bodies import on_ranks
from tests.support import assert_agree

SEQUENCES = [torch.ones(length, 3) for length in (2, 3, 6, 4)]
IMAGES = [(torch.ones(6, 5), torch.ones(6))] * 4


class Stream(IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


def padded(examples):
    return pad_sequence(examples, batch_first=True)


def zipped(examples):
    return tuple(zip(*examples, strict=True))


def dropped(backend, loader, split=None, prepare=lambda batch: batch):
    backend.seed(3, portable=True)
    try:
        step = backend.step(lambda batch: F.dropout(prepare(batch), 0.5))
        with contextlib.closing(backend.batches(loader, split=split)) as batches:
            (result,) = [step(batch) for batch in batches]
        return backend.to_host(result)
    finally:
        backend.seed(0)


@on_ranks
def test_portable_masks_are_one_rank_s_however_a_share_would_be_padded(backend):
    loader = DataLoader(SEQUENCES, 4, collate_fn=padded)
    expected = dropped(ss.Backend(), loader).chunk(2)[backend.rank]
    assert_agree(dropped(backend, loader), expected)
    assert_agree(dropped(backend, loader, lambda x, rank, ranks: x.chunk(ranks)[rank]), expected)


def check_misplaced_examples(backend):
    rows = [torch.arange(24.0).view(4, 6)]
    for arguments in [
        (DataLoader([torch.ones(6)] * 4, 4, collate_fn=pad_sequence),),
        (DataLoader(IMAGES, 4, collate_fn=zipped), None, lambda batch: torch.stack(batch[0])),
        (rows, lambda x, rank, ranks: x.chunk(ranks, dim=1)[rank]),
        (rows, lambda x, rank, ranks: x[rank::ranks]),
    ]:
        with pytest.raises(ss.SetupError, match="cannot tell where the examples are"):
            dropped(backend, *arguments)


@on_ranks
def test_portable_dropout_refuses_rows_that_are_not_the_rank_s_examples(backend):
    check_misplaced_examples(backend)


@on_ranks
def test_a_portable_seed_leaves_shares_that_cannot_be_padded_alike(backend):
    if backend.capabilities.eager:
        backend.seed(3, portable=True)
        (share,) = backend.batches(DataLoader(SEQUENCES, 4, collate_fn=pad_sequence))
        backend.seed(0)
        assert_agree(share, pad_sequence(SEQUENCES[2 * backend.rank :][:2]))


@on_ranks
def test_a_stream_is_not_cut_through_its_examples(backend):
    for examples, collate in [(SEQUENCES, pad_sequence), (IMAGES, zipped)]:
        with pytest.raises(ValueError, match=r"batch_size is 4, but .* gave 6 rows"):
            next(backend.batches(DataLoader(Stream(examples), 4, collate_fn=collate)))
    (share,) = backend.batches(DataLoader(Stream(SEQUENCES), 4, collate_fn=padded))
    assert_agree(backend.to_host(share), padded(SEQUENCES).chunk(2)[backend.rank])


@on_ranks
def test_all_raise_if_one_rank_evaluates_to_the_wrong_rows(backend):
    with pytest.raises(ValueError, match=r"For 2 examples, fn gave shape \(1,\)"):
        backend.evaluate(lambda x: x[: 2 - backend.rank], [torch.ones(4)])
    assert backend.evaluate(lambda x: x, [torch.arange(3)]).tolist() == [0, 1, 2]


@on_ranks
def test_collated_batches_in_a_list_hold_fields(backend):
    fields = torch.arange(24).view(3, 4, 2)
    for count in (1, 3):
        loader = list(DataLoader(TensorDataset(*fields[:count]), 4))
        (share,) = backend.batches(loader)
        assert [x.tolist() for x in share] == fields[:count].chunk(2, 1)[backend.rank].tolist()
        assert torch.equal(backend.evaluate(lambda batch: batch[0], loader), fields[0])


@on_ranks
def test_a_short_last_list_of_examples_is_not_taken_for_fields(backend):
    rows = torch.arange(24).view(6, 4)
    assert torch.equal(backend.evaluate(torch.stack, [list(rows[:4]), list(rows[4:])]), rows)
    loader = DataLoader(Stream(rows), 3, collate_fn=list)
    assert torch.equal(backend.evaluate(torch.stack, loader), rows)


@on_ranks
def test_a_wrapped_loader_s_lists_hold_fields(backend):
    fields = torch.arange(16).view(4, 4)
    (share,) = backend.batches(Stream(DataLoader(TensorDataset(*fields), 4)))
    assert [x.tolist() for x in share] == fields.chunk(2, 1)[backend.rank].tolist()
    ((views, _),) = backend.batches(Stream(DataLoader([([n, -n], 0) for n in range(4)], 4)))
    assert views[1].tolist() == [-2 * backend.rank, -2 * backend.rank - 1]


class Noise:
    """Each example is drawn from generators that all ranks have seeded alike."""

    def __init__(self):
        self.numpy, self.python = np.random.default_rng(0), random.Random(0)
        self.torch = torch.Generator().manual_seed(0)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        draws = self.numpy.random(), self.python.random(), torch.rand((), generator=self.torch)
        return torch.tensor(draws, dtype=torch.float32)


@on_ranks
def test_a_dataset_s_own_generators_give_no_two_examples_the_same(backend):
    def drawn(backend, workers):
        backend.seed(3, portable=True)
        loader = DataLoader(
            Noise(), 4, num_workers=workers, multiprocessing_context="fork" if workers else None
        )
        batches = [backend.to_host(batch) for batch in backend.batches(loader, 4)]
        backend.seed(0)
        return torch.stack(batches)

    whole = drawn(ss.Backend(), 0)
    assert whole.unique().numel() == 4 * 4 * 3
    for workers in (0, 1) if backend.capabilities.eager else (0,):
        assert torch.equal(drawn(backend, workers), whole.chunk(2, 1)[backend.rank])


@on_ranks
def test_a_dataset_that_ranks_reorder_apart_between_passes_is_refused(backend):
    loader = DataLoader(rows := list(range(8)), 4)
    assert len(list(backend.batches(loader))) == 2
    rows[:] = rows[backend.rank :] + rows[: backend.rank]
    with pytest.raises(ValueError, match="differs between the ranks"):
        next(backend.batches(loader))


def test_strict_s_copy_of_a_batch_hides_no_misplaced_examples(pools):
    pools("strict", 2).run(check_misplaced_examples)


class Periodic:
    """Its examples are 0, 1, 0, 1, by their indices or else by the count of its reads."""

    def __init__(self, heeds_index):
        self.heeds_index, self.reads = heeds_index, 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.reads += 1
        return (index if self.heeds_index else self.reads) % 2


@on_ranks
def test_a_dataset_that_ignores_its_index_is_refused(backend):
    assert [x.tolist() for x in backend.batches(DataLoader(Periodic(True), 4))] == [[0, 1]] * 2
    with pytest.raises(ValueError, match="whatever the index"):
        next(backend.batches(DataLoader(Periodic(False), 4)))
