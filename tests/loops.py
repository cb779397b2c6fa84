"""One training script with every kind of dropout, and checks that any backend must pass."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep as ss
from tests.support import assert_agree

STEPS, BATCHES_IN_A_PASS = 8, 3


def wave(*shape, phase=0):
    """Values that no version of torch will draw differently."""
    return (torch.arange(torch.Size(shape).numel()).square() * 0.37 + phase).sin().view(shape)


class Tagger(nn.Module):
    """Its encoder has time first, and as many steps of it as a batch has examples."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.2)
        self.head = nn.Linear(8, 11)
        for phase, param in enumerate(self.parameters()):
            param.data.copy_(wave(*param.shape, phase=phase) / 2)

    def forward(self, tokens):
        x = F.dropout(self.embedding(tokens), 0.1, self.training)
        return self.head(self.encoder(x.transpose(0, 1)).transpose(0, 1))


def sentences(count=6 * BATCHES_IN_A_PASS, **options):
    tokens = (wave(count, 6) * 100).long() % 11
    labels = ((tokens + 1) % 11).masked_fill(torch.arange(6) > tokens[:, :1] % 6, -100)
    return DataLoader(TensorDataset(tokens, labels), **options)


def train(backend, steps=STEPS, resume=None, save=None, seed=5):
    """The losses, and then those of each held-out sentence under the averaged weights."""
    backend.seed(seed, portable=True)
    model = backend.prepare(Tagger())
    optimizer = ss.SGD(model.named_parameters(), lr=0.3, momentum=0.5, backend=backend)
    ema = ss.EMA(model, decay=0.5, backend=backend)
    batches = backend.batches(partial(sentences, batch_size=6, shuffle=True), steps)
    run = {"model": model, "optimizer": optimizer, "ema": ema, "batches": batches}
    if resume:
        ss.load(resume, **run, backend=backend)

    def summed_losses(batch):
        logits, labels = model(batch[0]), batch[1]
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return losses.view(labels.shape).sum(1)

    @backend.step
    def step(batch):
        loss = backend.global_mean(summed_losses(batch).sum(), (batch[1] != -100).sum())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ema.update()
        return loss

    losses = []
    for batch in batches:
        backend.on_host(lambda loss: losses.append(loss.item()), step(batch))
    lowering = getattr(backend, "lowering", None)
    with ema.applied():
        held_out = backend.evaluate(summed_losses, partial(sentences, 7, batch_size=4))
    if save:
        ss.save(save, **run, backend=backend)
    backend.seed(0)  # other tests use this backend
    return lowering or (losses, held_out.tolist())


def assert_follows_one_cpu(run, tmp_path):
    """`run(**arguments)` trains elsewhere. It hands over in mid-epoch, and takes over again."""
    losses, held_out = train(ss.Backend())
    first, _ = run(steps=4, save=tmp_path / "first")
    second, _ = train(ss.Backend(), 5, resume=tmp_path / "first", save=tmp_path / "second", seed=6)
    third, at_the_end = run(resume=tmp_path / "second", seed=7)
    assert first + second + third == pytest.approx(losses, abs=1e-5)
    assert at_the_end == pytest.approx(held_out, rel=1e-5)


def train_on(pool, **arguments):
    first, *others = pool.run(partial(train, **arguments))
    assert all(theirs == first for theirs in others)
    return first


def numbered(count, batch_size):
    rows = [{"id": torch.tensor(n), "x": wave(3, phase=n)} for n in range(count)]
    return DataLoader(rows, batch_size)


def check_evaluation(backend, count=37):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(3, 2), nn.Dropout(), nn.Dropout().eval())
    model = backend.prepare(copy.deepcopy(plain))

    def predict(batch):
        assert not torch.is_grad_enabled()
        return {"id": batch["id"], "more": (model(batch["x"]), batch["id"] > 4)}

    state = torch.get_rng_state()
    results = backend.evaluate(predict, partial(numbered, count, 8))
    assert torch.equal(state, torch.get_rng_state())
    assert results["id"].tolist() == list(range(count))
    assert results["more"][1].tolist() == [n > 4 for n in range(count)]
    assert_agree(results["more"][0], plain[0](next(iter(numbered(count, count)))["x"]))
    assert [module.training for module in model.modules()] == [True, True, True, False]


def check_ema(backend):
    model = backend.prepare(nn.Linear(2, 1, bias=False))
    start = backend.to_host(model.weight).double()
    optimizer = ss.SGD(model.parameters(), lr=0.5, backend=backend)
    ema = ss.EMA(model, decay=0.9)

    @backend.step
    def step(x):
        model(x).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        ema.update()

    for x in backend.batches([torch.ones(6, 2)], 4):
        step(x)
    expected = start
    for number in range(1, 5):
        expected = 0.9 * expected + 0.1 * (start - 0.5 * number)
    trained = backend.to_host(model.weight).clone()
    with pytest.raises(ZeroDivisionError), ema.applied():
        assert_agree(backend.to_host(model.weight), expected)
        raise ZeroDivisionError
    assert torch.equal(backend.to_host(model.weight), trained)


def check_autocast(backend):
    model, dtypes = backend.prepare(nn.Linear(2, 2)), []

    @backend.step
    def step(x):
        with backend.autocast():
            inside = model(x)
        dtypes.extend([inside.dtype, model(x).dtype])
        return inside.float()

    for x in backend.batches([torch.ones(6, 2)]):
        step(x)
    assert dtypes == [torch.bfloat16, torch.float32]


def check_evaluation_is_refused_in_a_run(backend):
    batches = backend.batches([torch.ones(2)], 3)
    next(batches)
    with pytest.raises(ss.SetupError, match=r"between two runs.*batches.close"):
        backend.evaluate(torch.neg, [torch.ones(2)])
    batches.close()
    assert backend.evaluate(torch.neg, [torch.ones(2)]).tolist() == [-1, -1]


def drop_in_place_on_a_view(backend):
    backend.seed(0, portable=True)
    model = backend.prepare(nn.Linear(6, 6))
    optimizer = ss.SGD(model.parameters(), 0.1, backend=backend)

    @backend.step
    def step(x):
        nn.functional.dropout(model(x).view(4, 2, 3), 0.5, inplace=True).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for x in backend.batches([torch.ones(4, 6)], steps=2):
        step(x)
    backend.seed(0)
    return optimizer.state_store.updates
