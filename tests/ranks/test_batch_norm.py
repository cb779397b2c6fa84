"""Synchronized batch norm at its edges."""

import copy
import io

import pytest
import torch
from torch import nn

from tests.loops import wave
from tests.ranks.bodies import on_ranks
from tests.support import assert_agree


@pytest.mark.parametrize("rows", [(0, 0), (3, 0)])
@on_ranks
def test_ranks_without_rows(backend, rows):
    plain, x = nn.BatchNorm1d(3), wave(3, 3)[: rows[0]]
    model = backend.prepare(copy.deepcopy(plain), sync_batch_norm=True)
    (model(x[: rows[backend.rank]]).sin().sum() * 2).backward()
    plain(x).sin().sum().backward()
    assert_agree(model.state_dict(), plain.state_dict())
    assert_agree(backend.all_reduce(model.weight.grad, "mean"), plain.weight.grad)


def pickled_whole(backend):
    torch.save(backend.prepare(nn.BatchNorm1d(3), sync_batch_norm=True), file := io.BytesIO())
    return file.getvalue()


def statistics(backend, stored):
    model = torch.load(io.BytesIO(stored), weights_only=False)
    model(wave(6, 3).chunk(backend.world_size)[backend.rank]).sum().backward()
    return model.state_dict()


def test_a_model_saved_whole_trains_alone_or_on_ranks(pool, pools):
    stored, plain = pool.run(pickled_whole)[0], nn.BatchNorm1d(3)
    plain(wave(6, 3))
    alone = pools("cpu", 1).run(statistics, stored)  # here, other tests have left groups of ranks
    found = [*alone, *pool.run(statistics, stored)]
    assert_agree(found, [plain.state_dict()] * 3)
