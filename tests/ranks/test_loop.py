"""The loop's services give on several ranks what one rank gives with the whole batch."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import samestep as ss
from tests import loops
from tests.core.test_position import SOURCES, assert_resumes
from tests.loops import wave
from tests.ranks.bodies import on_ranks
from tests.support import assert_agree


def share(backend, whole):
    return whole.chunk(backend.world_size)[backend.rank]


def test_one_script_gives_one_curve(pool, tmp_path):
    loops.assert_follows_one_cpu(partial(loops.train_on, pool), tmp_path)


@on_ranks
def test_each_example_is_evaluated_once(backend):
    loops.check_evaluation(backend)


@on_ranks
def test_a_shuffled_loader_is_evaluated_in_rank_0_s_order(backend):
    torch.manual_seed(0)
    expected = torch.cat(list(loader := DataLoader(range(11), 5, shuffle=True)))
    torch.manual_seed(backend.rank)
    assert backend.evaluate(torch.clone, loader).tolist() == expected.tolist()
    sharded = DataLoader(range(11), sampler=DistributedSampler(range(11), 2, 0))
    with pytest.raises(ValueError, match="without a DistributedSampler"):
        backend.evaluate(torch.clone, sharded)


@on_ranks
def test_a_global_mean_is_that_of_the_whole_batch(backend):
    labels = torch.tensor([0, 2, 1, -100, -100, -100])  # the last rank has nothing to count
    logits = wave(6, 3).double().requires_grad_()
    expected = F.cross_entropy(logits, labels)
    expected.backward()

    own = backend.tensor(share(backend, logits), torch.float32).requires_grad_()
    count = int((share(backend, labels) != -100).sum())

    @backend.step
    def step(labels):
        loss = backend.global_mean(F.cross_entropy(own, labels, reduction="sum"), count)
        loss.backward()
        return loss

    assert_agree(backend.to_host(step(backend.tensor(share(backend, labels)))), expected)
    assert_agree(backend.to_host(own.grad) / backend.world_size, share(backend, logits.grad))


class NormThenTanh(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


@on_ranks
def test_batch_norm_uses_the_whole_batch(backend):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 1), NormThenTanh(3), nn.Flatten(), nn.BatchNorm1d(12, affine=False)
    plain = nn.Sequential(*layers, nn.Linear(12, 1))
    model = backend.prepare(copy.deepcopy(plain), sync_batch_norm=True)
    ours = ss.SGD(model.parameters(), lr=0.1, backend=backend)
    theirs = torch.optim.SGD(plain.double().parameters(), lr=0.1)

    def step(model, optimizer, x):
        model(x).sin().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    images = [wave(6, 2, 2, 2, phase=phase) + 1 for phase in range(3)]
    for x, whole in zip(backend.batches(images), images, strict=True):
        (step if whole is images[-1] else backend.step(step))(model, ours, x)  # no step is needed
        step(plain, theirs, whole.double())
    assert_agree({k: backend.to_host(v) for k, v in model.state_dict().items()}, plain.state_dict())
    results = backend.evaluate(copy.deepcopy(model).eval(), images[:1])
    assert_agree(results, plain.eval()(images[0].double()))


def drop(x):
    return F.dropout(x, 0.5)


def filled(x):
    buffer = torch.zeros(x.shape, device=x.device)
    buffer[:, 1:] = x[:, 1:]
    return buffer


LAYOUTS = [
    drop,
    lambda x: drop(x.permute(2, 1, 0).tanh()).permute(2, 1, 0),
    lambda x: drop(x.transpose(0, 1).flatten(0, 1)).unflatten(0, (6, -1)).transpose(0, 1),
    lambda x: drop(torch.stack(x.unbind(1))[2:]).sum(0),
    lambda x: torch.stack(drop(torch.cat([x, -x])).chunk(2), 1),
    lambda x: torch.cat([drop(part) for part in x.split(1)]),
    lambda x: x @ drop(torch.ones(3, 5, device=x.device).T.T),
    lambda x: drop(torch.ones(5, device=x.device).expand(len(x), -1)),
    lambda x: drop(filled(x)),
    lambda x: drop(torch.einsum("bic,bjc->ijb", x, x)).permute(2, 0, 1),
    lambda x: x * torch.empty(len(x), 1, 1, device=x.device).bernoulli_(0.5),
    lambda x: F.dropout1d(x.transpose(1, 2)),
    lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5, is_causal=True),
]


@on_ranks
def test_masks_follow_the_examples_through_any_layout(backend):
    def step(x, class_weights):
        return [layout(x) for layout in LAYOUTS]

    x, alone = wave(6, 6, 3), ss.Backend()
    alone.seed(3, portable=True)
    backend.seed(3 + backend.rank, portable=True)
    results = backend.step(step)(backend.tensor(share(backend, x)), backend.ones((2,)))
    for ours, whole in zip(results, alone.step(step)(x, torch.ones(2)), strict=True):
        assert_agree(backend.to_host(ours), share(backend, whole))
    backend.seed(0)


@on_ranks
def test_batches_resume_on_every_rank(backend, tmp_path):
    for source in ("shuffled", "a generator function", "counts its epochs"):
        assert_resumes(backend, SOURCES[source], 8, [2, 4], tmp_path / "run")


def save_a_shard(backend, path):
    ss.save(path, batches=backend.batches([1], sharded=True))


def test_shards_resume_only_on_as_many_ranks(pool, tmp_path):
    pool.run(save_a_shard, tmp_path / "run")
    with pytest.raises(ss.CheckpointError, match=r"2 shard\(s\)"):
        ss.load(tmp_path / "run", batches=ss.Backend().batches([1]))
