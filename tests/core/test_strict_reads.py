"""What strict lets the host read inside a loop over `batches`."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.backends.strict import StrictBackend

BATCHES = [(torch.ones(3, 2), torch.full((3, 1), float(number))) for number in range(3)]


def train(body, in_step=lambda it: None, **options):
    """Three steps, each followed by `body`. It gives all that was passed to `keep`."""
    backend, seen = StrictBackend(**options), []
    model = backend.prepare(nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(1)))
    optimizer = ss.SGD(model.parameters(), 0.1, momentum=0.9, backend=backend)
    it = SimpleNamespace(backend=backend, model=model, weight=model[0].weight, keep=seen.append)
    it.optimizer, it.send = optimizer, lambda value: backend.on_host(seen.append, value)

    @backend.step
    def step(x, y):
        it.aside = model(x)
        (loss := (it.aside - y).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        in_step(it)
        return loss, y, it.weight.clone()

    with contextlib.closing(backend.batches(BATCHES)) as batches:
        for it.number, (x, it.y) in enumerate(batches, 1):
            it.loss, it.labels, it.copy = step(x, it.y)
            body(it)
    backend.on_host(lambda _: None, it.weight)  # free again
    return seen


REFUSED = {
    "labels": (lambda it: it.send(it.y), 2, "later batch"),
    "a view of them": (lambda it: it.send({"y": [it.y[0]]}), 2, "later batch"),
    "labels at once": (lambda it: it.backend.to_host(it.y), 2, "later batch"),
    "a weight": (lambda it: it.send(it.weight), 1, "checkpoint"),
    "a weight at once": (lambda it: it.backend.to_host(it.weight.detach()), 1, "checkpoint"),
    "a buffer": (lambda it: it.send(it.model[1].running_mean), 1, "checkpoint"),
    "state": (lambda it: it.send(it.optimizer.state[it.weight]), 1, "checkpoint"),
    "a late aside": (lambda it: it.number == 3 and it.send(it.aside), 3, "does not return"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_read_is_refused_by_the_wafer_s_rules_alone(case):
    read, number, reason = REFUSED[case]
    reached = []
    with pytest.raises(ss.PortabilityError, match=reason) as raised:
        train(lambda it: (reached.append(it.number), read(it)))
    (found,) = raised.value.findings
    assert (found.kind, found.vendors, found.file) == ("host-read", ("cerebras",), __file__)
    assert reached[-1] == number and found.fix
    train(read, vendors=["xla"])


def test_a_weight_is_refused_from_inside_a_step_too():
    with pytest.raises(ss.PortabilityError, match="checkpoint"):
        train(lambda it: None, in_step=lambda it: it.send(it.weight))


@pytest.mark.parametrize(
    ("read", "count"),
    [
        (lambda it: it.number == 3 and it.send(it.loss), 1),
        (lambda it: it.number == 1 and it.send(it.y), 1),
        (lambda it: it.number != 2 and it.send(it.aside), 2),
        (lambda it: it.send(it.copy), 3),
        (lambda it: it.send(torch.tensor(it.number)), 3),
        (lambda it: it.backend.on_host(lambda: it.keep(it.backend.to_host(it.weight))), 3),
    ],
)
def test_what_a_wafer_can_send_arrives(read, count):
    assert len(train(read)) == count


def test_labels_come_back_through_the_step():
    assert [y[0].item() for y in train(lambda it: it.send(it.labels))] == [0, 1, 2]


def test_a_checkpoint_may_read_the_weights(tmp_path):
    train(lambda it: ss.save(tmp_path / f"{it.number}", model=it.model, optimizer=it.optimizer))
    assert {"1", "2", "3"} <= {path.name for path in tmp_path.iterdir()}


def test_a_result_taken_at_once_warns_once():
    with pytest.warns(UserWarning, match="on_host") as warned:
        assert len(train(lambda it: it.keep(it.backend.to_host(it.loss)))) == 3
    assert [warning.filename for warning in warned] == [__file__]


@pytest.mark.parametrize(("vendors", "count"), [(["xla", "cerebras"], 1), (["xla"], 0)])
def test_an_ordinary_loop_runs_and_warns_once_of_the_wafer(vendors, count, recwarn):
    backend = StrictBackend(vendors=vendors)
    model = backend.prepare(nn.Linear(2, 1))
    optimizer = ss.SGD(model.parameters(), 0.1, backend=backend)
    for x, y in backend.batches(BATCHES):
        model(x).sum().backward()
        optimizer.step()
        backend.on_host(print, y, model.weight)
    warned = [it.filename for it in recwarn if "outside a step function" in str(it.message)]
    assert warned == [__file__] * count
