"""What strict lets the host read inside a loop over `batches`."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.backends.strict import StrictBackend

BATCHES = [(torch.ones(3, 2), torch.full((3, 1), float(number))) for number in range(3)]


def train(body, in_step=lambda loop: None, **options):
    """Three steps, each followed by `body`. It gives all that was passed to `keep`."""
    backend, seen = StrictBackend(**options), []
    model = backend.prepare(nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(1)))
    optimizer = ss.SGD(model.parameters(), 0.1, momentum=0.9, backend=backend)
    loop = SimpleNamespace(backend=backend, model=model, weight=model[0].weight, keep=seen.append)
    loop.optimizer, loop.send = optimizer, lambda value: backend.on_host(seen.append, value)

    @backend.step
    def step(x, y):
        loop.aside = model(x)
        (loss := (loop.aside - y).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        in_step(loop)
        return loss, y, loop.weight.clone()

    with contextlib.closing(backend.batches(BATCHES)) as batches:
        for loop.number, (x, loop.y) in enumerate(batches, 1):
            loop.loss, loop.labels, loop.copy = step(x, loop.y)
            body(loop)
    backend.on_host(lambda _: None, loop.weight)  # free again
    return seen


REFUSED = {
    "labels": (lambda loop: loop.send(loop.y), 2, "later batch"),
    "a view of them": (lambda loop: loop.send({"y": [loop.y[0]]}), 2, "later batch"),
    "labels at once": (lambda loop: loop.backend.to_host(loop.y), 2, "later batch"),
    "a weight": (lambda loop: loop.send(loop.weight), 1, "checkpoint"),
    "a weight at once": (lambda loop: loop.backend.to_host(loop.weight.detach()), 1, "checkpoint"),
    "a buffer": (lambda loop: loop.send(loop.model[1].running_mean), 1, "checkpoint"),
    "state": (lambda loop: loop.send(loop.optimizer.state[loop.weight]), 1, "checkpoint"),
    "a late aside": (lambda loop: loop.number == 3 and loop.send(loop.aside), 3, "does not return"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_read_is_refused_by_the_wafer_s_rules_alone(case):
    read, number, reason = REFUSED[case]
    reached = []
    with pytest.raises(ss.PortabilityError, match=reason) as raised:
        train(lambda loop: (reached.append(loop.number), read(loop)))
    (found,) = raised.value.findings
    assert (found.kind, found.vendors, found.file) == ("host-read", ("cerebras",), __file__)
    assert reached[-1] == number and found.fix
    train(read, vendors=["xla"])


def test_a_weight_is_refused_from_inside_a_step_too():
    with pytest.raises(ss.PortabilityError, match="checkpoint"):
        train(lambda loop: None, in_step=lambda loop: loop.send(loop.weight))


@pytest.mark.parametrize(
    ("read", "count"),
    [
        (lambda loop: loop.number == 3 and loop.send(loop.loss), 1),
        (lambda loop: loop.number == 1 and loop.send(loop.y), 1),
        (lambda loop: loop.number != 2 and loop.send(loop.aside), 2),
        (lambda loop: loop.send(loop.copy), 3),
        (lambda loop: loop.send(torch.tensor(loop.number)), 3),
        (
            lambda loop: loop.backend.on_host(lambda: loop.keep(loop.backend.to_host(loop.weight))),
            3,
        ),
    ],
)
def test_what_a_wafer_can_send_arrives(read, count):
    assert len(train(read)) == count


def test_labels_come_back_through_the_step():
    assert [y[0].item() for y in train(lambda loop: loop.send(loop.labels))] == [0, 1, 2]


def test_a_checkpoint_may_read_the_weights(tmp_path):
    train(
        lambda loop: ss.save(
            tmp_path / f"{loop.number}", model=loop.model, optimizer=loop.optimizer
        )
    )
    assert {"1", "2", "3"} <= {path.name for path in tmp_path.iterdir()}


def test_a_result_can_be_taken_at_once():
    assert len(train(lambda loop: loop.keep(loop.backend.to_host(loop.loss)))) == 3


@pytest.mark.parametrize(("vendors", "count"), [(["xla", "cerebras"], 1), (["xla"], 0)])
def test_a_loop_without_batches_runs_and_warns_once_of_the_wafer(vendors, count, recwarn):
    backend = StrictBackend(vendors=vendors)
    model = backend.prepare(nn.Linear(2, 1))
    optimizer = ss.SGD(model.parameters(), 0.1, backend=backend)
    for x, _ in BATCHES:
        model(x).sum().backward()
        optimizer.step()
    warned = [w.filename for w in recwarn if "outside a loop over" in str(w.message)]
    assert warned == [__file__] * count
