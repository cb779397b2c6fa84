"""The rule for a whole batch gives each rank whole, matching examples, or refuses."""

import collections
import dataclasses
import re
import types

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils.data import DataLoader, default_collate

import samestep as ss
from samestep.data.splitting import BatchSplitter
from samestep.utils.trees import map_tensors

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
    "collated pair": lambda ids: [rows(ids, 3), -rows(ids, 3)],
    "collated fields": lambda ids: [rows(ids, 3), rows(ids), torch.tensor(ids), tuple(names(ids))],
    "two views": lambda ids: ((rows(ids, 3), -rows(ids, 3)), torch.tensor(ids)),
    "strings": lambda ids: {"x": rows(ids, 3), "text": names(ids)},
    "bytes": lambda ids: (rows(ids), tuple(name.encode() for name in names(ids))),
    "only arrays": lambda ids: {"x": rows(ids, 3).numpy(), "text": np.array(names(ids))},
    "only strings": names,
    "only lists": lambda ids: (names(ids), list(ids)),
    "tokens": lambda ids: {"x": rows(ids), "tokens": [[i] * (i + 1) for i in ids]},
    "gaps": lambda ids: (rows(ids), [None if i % 2 else {"i": i} for i in ids]),
    "records": lambda ids: [(f"n{i}", i, "label") for i in ids],
    "dicts": lambda ids: targets(ids, lambda i: 6),
    "ragged": ragged,
    "square": lambda ids: {"x": list(rows(ids, 4)), "y": torch.tensor(ids)},
    "detection": lambda ids: (list(rows(ids, 3, 2, 2)), targets(ids, lambda i: i + 1)),
    "named tuple": lambda ids: Pair(rows(ids, 3), names(ids)),
    "dataclass": lambda ids: Record(rows(ids, 3), names(ids)),
    "objects": lambda ids: (rows(ids), [Slotted(x, "name") for x in ragged(ids)]),
    "mapping": lambda ids: Encoded(rows(ids, 3), names(ids)),
    "attribute dict": lambda ids: AttrDict(x=rows(ids, 3), names=names(ids)),
    "deque": lambda ids: (rows(ids), collections.deque(ids)),
    "packed": lambda ids: (pack_sequence(ragged(ids), enforce_sorted=False), names(ids)),
    "sparse": lambda ids: (rows(ids, 3).to_sparse(), names(ids)),
    "scalars": lambda ids: {
        "x": rows(ids, 3),
        "task": "ab",
        "rate": torch.tensor(0.5),
        "size": torch.Size([8, 8]),
    },
}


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
        mine, splitter = (
            range(rank * size // ranks, (rank + 1) * size // ranks),
            BatchSplitter(loader),
        )
        assert splitter.count(batch) == size
        assert plain(splitter.cut(batch, mine)) == plain(make(list(mine)))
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


@pytest.mark.parametrize(
    "batch, message",
    [
        (Pair(torch.ones(4, 3), torch.ones(8)), "batch.x has 4 rows but batch.y has 8"),
        ((torch.ones(6, 4), torch.ones(24)), "batch[0] has 6 rows but batch[1] has 24"),
        ({"tokens": torch.ones(12), "lengths": [5, 1, 2, 4]}, "batch['lengths'] has 4"),
        ({"x": torch.ones(4), "positions": torch.ones(1, 4)}, "batch['positions'] has 1"),
        ({"x": torch.ones(4), "classes": names(range(3))}, "batch['classes'] has 3"),
        ((torch.ones(4), Slotted(torch.ones(4), None)), "batch[1] is a Slotted"),
        ({1, 2}, "batch is a set"),
        ({"step": 3}, "No examples"),
    ],
)
def test_what_breaks_the_rule_is_refused_by_its_place(batch, message):
    with pytest.raises(ValueError, match=re.escape(message) + ".*split=fn"):
        BatchSplitter().count(batch)


def second_halves(loader):
    splitter = BatchSplitter(loader)
    for batch in loader:
        yield splitter.cut(batch, range(2, splitter.count(batch)))


def test_one_object_that_comes_with_every_batch_is_refused():
    weights = torch.arange(4.0)
    batches = [(rows(range(n, n + 4)), weights) for n in range(3)]
    with pytest.raises(ValueError, match=r"batch\[1\] is one object"):
        next(second_halves(batches))
    with pytest.raises(ValueError, match=r"batch\[1\] is one object"):
        list(second_halves(iter(batches)))


def test_a_repeated_batch_and_a_reused_buffer_are_cut():
    def refilled():
        buffer = torch.empty(4)
        for n in range(3):
            yield buffer.fill_(n), torch.full((4,), n)

    assert [x.tolist() for x, _ in second_halves(refilled())] == [[0, 0], [1, 1], [2, 2]]
    assert [x.tolist() for (x,) in second_halves([(torch.arange(4),)] * 2)] == [[2, 3]] * 2


def test_tensors_in_objects_reach_the_device_and_the_original_stays():
    record = Record(Slotted(torch.ones(2), None), pack_sequence(ragged([1, 0])))
    record.x.names = record  # a cycle
    (moved,) = ss.Backend("meta").batches([record])
    assert moved.x.x.is_meta and moved.names.data.is_meta and moved.names.batch_sizes.is_cpu
    assert record.x.x.is_cpu


def test_what_holds_no_examples_is_passed_on_but_containers_are_new():
    batch = {"x": torch.ones(4), "log": types.SimpleNamespace(seen=[]), "span": range(9)}
    (given,) = ss.Backend("meta").batches([batch])
    assert given is not batch and given["log"] is batch["log"] and given["span"] == range(9)


def test_a_walk_keeps_the_types_of_containers():
    nested = [Pair(torch.ones(1), collections.Counter(a=2)), AttrDict(x=torch.ones(1))]
    pair, mapping = map_tensors(torch.neg, nested)
    assert (pair.x, type(pair.y), pair.y["a"]) == (-1, collections.Counter, 2)
    assert (mapping.x, mapping["x"], nested[1].x) == (-1, -1, 1)
