"""`torch.utils.checkpoint` on real XLA."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import samestep as ss
from tests import recomputation
from tests.loops import wave
from tests.ranks.bodies import on_ranks
from tests.support import assert_agree

either_kind = pytest.mark.parametrize("reentrant", [False, True])


@pytest.fixture
def xla():
    return ss.get_backend("xla")


@either_kind
@pytest.mark.parametrize("marked", [False, True])
def test_it_recomputes_as_torch_does(xla, reentrant, marked):
    recomputation.check_against_torch(xla, reentrant, marked)


@either_kind
def test_portable_masks_are_the_same_again(xla, reentrant):
    recomputation.check_portable_masks(xla, reentrant)


@either_kind
@on_ranks
def test_each_replica_s_own_masks_are_the_same_again(backend, reentrant):
    backend.seed(backend.rank)
    recomputation.check_the_device_s_masks(backend, reentrant)


@either_kind
def test_rewinding_the_generator_compiles_nothing(xla, reentrant):
    model, counts = xla.prepare(recomputation.Checkpointed(reentrant, dropout=0.5)), []
    step = xla.step(lambda x: (model(x).backward(), model.zero_grad()))
    for x in xla.batches([wave(6, 3)], 5):
        step(x)
        counts.append(xla.inspector.graph_counts()["compilations"])
    assert counts[1] == counts[-1]


@either_kind
def test_it_has_its_autocast_again_and_a_barrier(xla, reentrant):
    dtypes = []

    def block(x):
        dtypes.append((product := x @ x).dtype)
        return product.sin()

    @xla.step
    def step(x):
        with xla.autocast():
            loss = checkpoint(block, x, use_reentrant=reentrant).sum()
        loss.backward()
        return torch_xla._XLAC._get_xla_tensors_hlo([x.grad])

    assert "opt-barrier" in step(xla.tensor(wave(3, 3)).requires_grad_())
    assert dtypes == [torch.bfloat16] * 2


def test_a_policy_may_keep_some_results(xla):
    def products(context, operation, *args, **kwargs):
        return operation is torch.ops.aten.mm.default

    def gradient(x):
        contexts = partial(create_selective_checkpoint_contexts, products)
        x = x.clone().requires_grad_()
        y = checkpoint(
            lambda x: F.elu(x @ x).roll(1, 1), x, use_reentrant=False, context_fn=contexts
        )
        return torch.autograd.grad(y.sin().sum(), x)[0]

    ours = xla.step(gradient)(xla.tensor(wave(3, 3)))
    assert_agree(xla.to_host(ours), gradient(wave(3, 3)))


@either_kind
@on_ranks
def test_replicas_recompute_their_shared_statistics(backend, reentrant):
    model = backend.prepare(recomputation.Checkpointed(reentrant), sync_batch_norm=True)
    plain = recomputation.Checkpointed(reentrant)
    for x in backend.batches([wave(6, 3)]):
        backend.step(lambda x: model(x).backward())(x)
    plain(wave(6, 3)).backward()
    assert_agree(recomputation.state_of(backend, model), plain.state_dict())
