"""Other libraries' wrappers, and wrappers on two ranks. tests/core has the forms that they take."""

from functools import partial

import pytest
import torch

import samestep as ss
from tests import lookaheads
from tests.core.test_saving_wrappers import assert_resumes, both, build
from tests.support import assert_identical, take_steps


def lookahead(optimizer):
    from pytorch_optimizer import Lookahead

    return Lookahead(optimizer, k=3)


def trac(optimizer):
    """It keeps one dict, with the parameters among its keys, in the optimizer's state."""
    from pytorch_optimizer import TRAC

    return TRAC(optimizer)


def accelerated(optimizer):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(optimizer)


def lightning(optimizer):
    from lightning.pytorch.core.optimizer import LightningOptimizer

    return LightningOptimizer(optimizer)


def fabric(optimizer):
    from lightning import Fabric

    return Fabric(accelerator="cpu", devices=1).setup_optimizers(optimizer)


@both
@pytest.mark.parametrize("wrap", [lookahead, trac, lambda inner: accelerated(lookahead(inner))])
def test_pytorch_optimizers_wrappers(tmp_path, wrap, kind):
    assert_resumes(tmp_path, wrap, kind)


@both
@pytest.mark.filterwarnings("error::UserWarning:tests")
@pytest.mark.parametrize("wrap", [accelerated, lightning, fabric])
def test_a_frameworks_wrapper_leaves_no_mark(tmp_path, wrap, kind):
    model, optimizer = build(lambda inner: inner, kind)
    take_steps(optimizer, [0])
    ss.save(tmp_path, model, wrap(optimizer))
    assert "wrappers" not in (tmp_path / "manifest.json").read_text()
    other, resumed = build(lambda inner: inner, kind, seed=1)
    ss.load(tmp_path, other, wrap(resumed))
    for each in (optimizer, resumed):
        take_steps(each, [1])
    assert_identical(other.state_dict(), model.state_dict())


def with_residuals(backend, path, wrap):
    kind = partial(ss.DGCSGD, momentum=0.9, compress_ratio=0.2, backend=backend)
    source, target = build(wrap, kind), build(wrap, kind, seed=1)
    take_steps(source[1], [10 * step + backend.rank for step in range(4)])
    ss.save(path, *source)
    ss.load(path, *target)
    for _, optimizer in (source, target):
        take_steps(optimizer, [10 * step + backend.rank for step in range(4, 8)])
    torch.testing.assert_close(target[0].state_dict(), source[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("wrap", lookaheads.FORMS)
def test_each_rank_gets_its_own_residuals_back(pool, tmp_path, wrap):
    pool.run(with_residuals, tmp_path, wrap)


def with_state_for_each_rank(backend, path):
    kind = partial(ss.SGD, backend=backend)
    source, target = build(lookaheads.Listed, kind), build(lookaheads.Listed, kind)
    source[1].slow[0].fill_(backend.rank)
    ss.save(path, *source)
    ss.load(path, *target)
    assert_identical(target[1].slow, source[1].slow)


def test_a_wrappers_state_may_differ_between_ranks(pool, tmp_path):
    pool.run(with_state_for_each_rank, tmp_path)
