"""Each rank gets whole, matching examples, whatever holds them."""

import collections
import dataclasses
import re
import types

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_sequence
from torch.utils.data import DataLoader, default_collate

import samestep as ss
from samestep.backends.batches.splitting import Splitter
from samestep.state.trees import map_tensors

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    x: object
    names: object


class Slotted:
    __slots__ = ("names", "x")

    def __init__(self, x, names):
        self.x, self.names = x, names


class Encoded(collections.UserDict):
    """Like a tokenizer's result, it keeps more about each example beside its items."""

    def __init__(self, x, names):
        super().__init__(x=x)
        self.names = names


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


def rows(ids, *shape):
    return torch.stack([torch.full(shape, float(i)) for i in ids])


def names(ids):
    return [f"n{i}" for i in ids]


def ragged(ids):
    return [torch.full((2 * i + 2, 3), float(i)) for i in ids]


def targets(ids, boxes):
    return [{"boxes": torch.full((boxes(i), 4), float(i)), "id": torch.tensor(i)} for i in ids]


#: Each makes a batch of the examples `ids`. A rank's share must be the batch of its own ids.
MAKERS = {
    "pair": lambda ids: (rows(ids, 3), torch.tensor(ids)),
    "pair of one form": lambda ids: [rows(ids, 3), -rows(ids, 3)],
    "four fields": lambda ids: [rows(ids, 3) + n for n in range(4)],
    "two views": lambda ids: ((rows(ids, 3), -rows(ids, 3)), torch.tensor(ids)),
    "three views": lambda ids: {"views": [rows(ids, n) for n in (1, 2, 3)], "y": rows(ids)},
    "pairs of pairs": lambda ids: ((rows(ids, 3), rows(ids, 2)), (rows(ids, 1), rows(ids, 5))),
    "strings": lambda ids: {"x": rows(ids, 3), "text": names(ids)},
    "bytes": lambda ids: (rows(ids), tuple(name.encode() for name in names(ids))),
    "array": lambda ids: (rows(ids, 3), np.array(ids)),
    "only arrays": lambda ids: {"x": rows(ids, 3).numpy(), "text": np.array(names(ids))},
    "only strings": names,
    "only lists": lambda ids: (names(ids), list(ids)),
    "two texts": lambda ids: (names(ids), [name.upper() for name in names(ids)]),
    "tokens": lambda ids: {"x": rows(ids), "tokens": [[i] * (i + 1) for i in ids]},
    "gaps": lambda ids: (rows(ids), [None if i % 2 else {"i": i} for i in ids]),
    "records": lambda ids: [(f"n{i}", i, "label") for i in ids],
    "labelled": lambda ids: [(x, i) for x, i in zip(rows(ids, 6), ids, strict=True)],
    "dicts": lambda ids: targets(ids, lambda i: 6),
    "micro-batches": lambda ids: [{"x": rows(ids, 3) + n, "y": rows(ids)} for n in range(6)],
    "ragged": lambda ids: {"x": ragged(ids), "y": torch.tensor(ids)},
    "detection": lambda ids: (list(rows(ids, 3, 2, 2)), targets(ids, lambda i: i + 1)),
    "even detection": lambda ids: (tuple(rows(ids, 6, 2)), tuple(targets(ids, lambda i: 6))),
    "rows for each": lambda ids: (rows(ids, 3).flatten(), torch.tensor(ids)),
    "named tuple": lambda ids: Pair(rows(ids, 3), names(ids)),
    "dataclass": lambda ids: Record(rows(ids, 3), names(ids)),
    "slots": lambda ids: Slotted(rows(ids, 3), names(ids)),
    "object": lambda ids: [rows(ids), types.SimpleNamespace(mask=rows(ids, 2), names=names(ids))],
    "objects": lambda ids: (rows(ids), [Record(x, "name") for x in ragged(ids)]),
    "mapping": lambda ids: Encoded(rows(ids, 3), names(ids)),
    "attribute dict": lambda ids: AttrDict(x=rows(ids, 3), names=names(ids)),
    "deque": lambda ids: (rows(ids), collections.deque(ids)),
    "packed": lambda ids: (pack_sequence(ragged(ids), enforce_sorted=False), names(ids)),
    "sparse": lambda ids: (rows(ids, 3).to_sparse(), names(ids)),
    "metadata": lambda ids: {
        "x": rows(ids, 3),
        "task": "ab",
        "rate": torch.tensor(0.5),
        "classes": ["cat", "dog", "bird"],
        "size": torch.Size([8, 8]),
        "mean": np.arange(6),
        "positions": torch.arange(5).view(1, 5),
        "teacher": TEACHER,
    },
}
TEACHER = torch.nn.Linear(4, 4)


def plain(value):
    """`value` as something that `==` compares, types included."""
    if isinstance(value, torch.Tensor):
        return "tensor", value.to_dense().tolist()
    if isinstance(value, np.ndarray):
        return "array", value.tolist()
    if isinstance(value, list | tuple | collections.deque | PackedSequence):
        return type(value), [plain(item) for item in value]
    if isinstance(value, Record | Slotted):
        return type(value), plain(value.x), plain(value.names)
    if isinstance(value, Encoded | AttrDict | types.SimpleNamespace):
        items = dict(value) if isinstance(value, AttrDict) else {}
        return type(value), plain(dict(vars(value))), plain(items)
    return {key: plain(item) for key, item in value.items()} if isinstance(value, dict) else value


def assert_split(make, size, ranks, loader=()):
    ids = list(range(size))
    batch = make(ids)
    for rank in range(ranks):
        mine = ids[rank * size // ranks : (rank + 1) * size // ranks]
        assert plain(Splitter(loader, ranks).share(batch, rank)) == plain(make(mine))
    assert plain(batch) == plain(make(ids)), "the loader's own batch has changed"


@pytest.mark.parametrize("size, ranks", [(4, 2), (2, 2), (9, 3)])
@pytest.mark.parametrize("name", MAKERS)
def test_a_share_is_the_batch_of_its_own_examples(name, size, ranks):
    assert_split(MAKERS[name], size, ranks)


@pytest.mark.parametrize("size", [2, 4])
def test_torchs_transposed_lists_are_fields_even_when_square(size):
    samples = [{"span": [i + n for n in range(size)], "words": names([i] * size)} for i in range(4)]
    loader = DataLoader(samples, batch_size=size)
    assert_split(lambda ids: default_collate([samples[i] for i in ids]), size, 2, loader)


def test_the_loaders_batch_size_tells_examples_from_fields():
    loader = DataLoader(range(4), batch_size=4, collate_fn=list)
    assert_split(lambda ids: list(rows(ids, 2, 3)), 4, 2, loader)
    assert_split(lambda ids: {"images": list(rows(ids, 2, 3))}, 4, 2, loader)


def test_a_ragged_list_is_examples():
    assert_split(ragged, 4, 2)


def test_a_second_batch_of_the_same_kind_is_split_too():
    share = Splitter((), 2).share((rows(range(4), 3), rows(range(4)), rows(range(6), 3)), 1)
    assert plain(share) == plain((rows([2, 3], 3), rows([2, 3]), rows([3, 4, 5], 3)))


def test_earlier_batches_settle_a_list_that_happens_to_fit_both_ways():
    splitter, square = Splitter((), 2), list(rows(range(4), 4))
    splitter.share({"y": rows(range(6)), "x": ragged(range(6)), "classes": names(range(4))}, 1)
    share = splitter.share({"y": rows(range(4)), "x": square, "classes": names(range(4))}, 1)
    assert plain(share) == plain({"y": rows([2, 3]), "x": square[2:], "classes": names(range(4))})


@pytest.mark.parametrize(
    "batch, message",
    [
        ({"y": torch.ones(4), "x": list(torch.ones(4, 4, 3))}, "batch['x'] may be 4 examples"),
        ((list(torch.ones(4, 2)), list(torch.ones(4, 2))), "batch[0] may be 4 examples"),
        (Pair(torch.ones(4, 3), torch.ones(6)), "batch.x has 4 rows but batch.y has 6"),
        ({"a": names(range(4)), "b": names(range(6))}, "batch['a'] has 4 rows but batch['b']"),
        ({"text": names(range(3))}, "3 cannot be split evenly among 2 ranks (at batch['text'])"),
        ([torch.ones(3, 2), torch.ones(3, 2)], "3 cannot be split evenly among 2 ranks"),
        (Record(torch.ones(4), torch.ones(2, 9)), "batch.x has 4 rows but batch.names has 2"),
        ([{"tokens": torch.ones(6)}] * 4, "batch may be 4 examples, or 4 fields of 6"),
        ((torch.ones(4), [[torch.ones(4)] * 2] * 4), "batch[1] may be 4 examples"),
        ({1, 2}, "batch is a set"),
        ((torch.ones(1, 3, 8), torch.ones(6, 4)), "A batch of 1 cannot be split evenly"),
    ],
)
def test_what_is_ambiguous_is_refused_by_its_place(batch, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Splitter((), 2).share(batch, 0)


def test_a_batch_with_time_first_is_refused():
    loader = DataLoader(list(torch.ones(8, 18)), batch_size=4, collate_fn=pad_sequence)
    with pytest.raises(
        ValueError, match=r"batch has the batch size, 4, in its second.*batch_first"
    ):
        Splitter(loader, 2).share(next(iter(loader)), 0)


def test_tensors_in_objects_reach_the_device_and_the_original_stays():
    record = Record(Slotted(torch.ones(2), None), pack_sequence(ragged([1, 0])))
    record.x.names = record  # a cycle
    (moved,) = ss.Backend("meta").batches([record])
    assert moved.x.x.is_meta and moved.names.data.is_meta and moved.names.batch_sizes.is_cpu
    assert record.x.x.is_cpu


def test_what_holds_no_examples_is_passed_on_but_containers_are_new():
    batch = {"x": torch.ones(4), "log": types.SimpleNamespace(seen=[]), "span": range(9)}
    for given in (Splitter((), 2).share(batch, 0), *ss.Backend("meta").batches([batch])):
        assert given is not batch and given["log"] is batch["log"] and given["span"] == range(9)


def test_a_walk_keeps_the_types_of_containers():
    nested = [Pair(torch.ones(1), collections.Counter(a=2)), AttrDict(x=torch.ones(1))]
    pair, mapping = map_tensors(torch.neg, nested)
    assert (pair.x, type(pair.y), pair.y["a"]) == (-1, collections.Counter, 2)
    assert (mapping.x, mapping["x"], nested[1].x) == (-1, -1, 1)
