"""Seeds, autocast, means, evaluation and the EMA, on one rank."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn

import samestep as ss
from samestep.backends.strict import StrictBackend
from tests import loops
from tests.support import assert_agree, assert_identical


class Outsider(ss.Backend):
    """It has a runner of its own, with the first release's signatures."""

    def prepare(self, model):
        return model

    def step(self, function):
        return function

    def batches(self, make_loader, steps=None, *, sharded=False):
        loader, done = make_loader() if callable(make_loader) else make_loader, 0
        while steps is None or done < steps:
            for batch in loader:
                yield batch
                if (done := done + 1) == steps:
                    return
            if steps is None:
                return


@pytest.fixture(params=["cpu", "strict", "outside"])
def backend(request):
    backend = Outsider() if request.param == "outside" else ss.get_backend(request.param)
    yield backend
    backend.seed(0)


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def test_a_seed_is_each_library_s_own():
    random.seed(3), np.random.seed(3), torch.manual_seed(3)
    expected = draws()
    ss.Backend().seed(3)
    assert draws() == expected
    ss.Backend().seed(2**40)
    for bad in (-1, 0.5, "3"):
        with pytest.raises(ValueError, match="whole number"):
            ss.Backend().seed(bad)


def test_the_random_state_is_saved_only_after_a_seed(tmp_path):
    backend, model = ss.Backend(), nn.Linear(1, 1)
    ss.save(tmp_path / "unseeded", model, backend=backend)
    before = draws()
    ss.load(tmp_path / "unseeded", model, backend=backend)
    assert draws() != before

    backend.seed(1)
    ss.save(tmp_path / "seeded", backend=backend)
    expected = draws()
    ss.load(tmp_path / "seeded", backend=ss.Backend())
    assert draws() == expected


def test_a_checkpoint_without_a_position_is_refused_and_the_seed_may_go_on(tmp_path):
    backend, saved, model = ss.Backend(), nn.Linear(1, 1), nn.Linear(1, 1)
    ss.save(tmp_path / "run", saved)
    backend.seed(1)
    batches = backend.batches([1, 2])
    with pytest.raises(ss.CheckpointError, match="holds no batches"):
        ss.load(tmp_path / "run", model, batches=batches, backend=backend)
    assert model.weight != saved.weight
    with pytest.warns(UserWarning, match="no random state"):
        left = ss.load(tmp_path / "run", model, batches=batches, backend=backend, strict=False)
    assert list(left) == ["batches"]
    assert list(batches) == [1, 2] and model.weight == saved.weight


def test_a_seeded_backend_can_be_pickled():
    backend = ss.Backend()
    backend.seed(1, portable=True)
    backend.prepare(nn.Linear(1, 1))
    assert pickle.loads(pickle.dumps(backend)).evaluate(torch.neg, [torch.ones(1)]) == -1


def test_autocast_lasts_for_its_block(backend):
    loops.check_autocast(backend)


def test_a_mean_over_nothing_is_zero_and_has_no_gradient():
    logits = torch.ones(2, 3, requires_grad=True)
    mean = nn.functional.cross_entropy(logits, torch.tensor([-100, -100]))
    loss = ss.Backend().global_mean(mean * 0, 0)
    loss.backward()
    assert loss == 0 and not logits.grad.any()
    with pytest.raises(ValueError, match="Pass its sum"):
        ss.Backend().global_mean(loss, torch.ones(4))


@pytest.mark.parametrize("count", [37, 33, 1])
def test_each_example_is_evaluated_once(backend, count):
    loops.check_evaluation(backend, count)


def test_evaluation_knows_a_model_that_a_second_caller_prepared():
    model = ss.get_backend("cpu").prepare(nn.Dropout())
    assert ss.get_backend("cpu").evaluate(model, [torch.ones(64)]).all()


def test_evaluation_in_a_replayed_run_is_refused():
    loops.check_evaluation_is_refused_in_a_run(ss.get_backend("strict"))


def test_evaluation_takes_batches_that_grow_and_an_iterator(backend):
    batches = [(torch.arange(size), ["text"] * size) for size in (2, 5, 1)]
    results = backend.evaluate(lambda batch: batch[0], iter(batches))
    assert results.tolist() == [0, 1, 0, 1, 2, 3, 4, 0]


@pytest.mark.parametrize(
    ("function", "loader", "message"),
    [
        (torch.sum, [torch.ones(2, 3)], r"For 2 examples, fn gave shape \(\)"),
        (lambda x: {"a": x.T}, [torch.ones(2, 3)], r"shape \(3, 2\) at \['a'\]"),
        (lambda x: (x, 1.0), [torch.ones(2)], "a float"),
        (lambda x: None, [torch.ones(2)], "no tensor"),
        (torch.neg, [], "no batch"),
    ],
)
def test_a_bad_evaluation_is_explained(backend, function, loader, message):
    model = backend.prepare(nn.Linear(1, 1))
    with pytest.raises(ValueError, match=message):
        backend.evaluate(function, loader)
    assert model.training and backend.trace_id() is None


def test_rows_of_two_shapes_are_not_joined():
    with pytest.raises(ValueError, match=r"\(4,\) for batch 2"):
        ss.Backend().evaluate(torch.neg, [torch.ones(2, 3), torch.ones(2, 4)])


def test_the_ema_follows_its_equation(backend):
    loops.check_ema(backend)


def test_the_ema_of_narrow_weights_is_wide_and_is_saved(tmp_path):
    model = nn.Linear(2, 2).bfloat16()
    ema, start = ss.EMA(model), model.weight.detach().double()
    model.weight.data += 1
    ema.update()
    expected = 0.999 * start + 0.001 * model.weight.double()
    assert_agree(ema.state_dict()["averages"]["weight"], expected)

    ss.save(tmp_path / "run", ema=ema)
    ss.load(tmp_path / "run", ema=(loaded := ss.EMA(copy.deepcopy(model), decay=0.5)))
    assert_identical(loaded.state_dict(), ema.state_dict())
    with pytest.raises(ss.CheckpointError, match=r"weight does not have shape \(2, 3\)"):
        ss.load(tmp_path / "run", ema=ss.EMA(nn.Linear(3, 2)))


def test_misuse_of_the_ema_is_explained():
    strict = ss.get_backend("strict")
    model = strict.prepare(nn.Linear(1, 1))
    with pytest.raises(ValueError, match="from 0 to 1"):
        ss.EMA(model, decay=99)
    with pytest.raises(ValueError, match="the model itself"):
        ss.EMA(model.parameters())
    ema = ss.EMA(model)
    with pytest.raises(ValueError, match="outside applied"), ema.applied():
        ema.update()
    for _ in strict.batches([torch.ones(1)]):
        strict.step(torch.ones)(1)
        with pytest.raises(ss.SetupError, match="only replays the step"):
            ema.update()
        with pytest.raises(ss.SetupError, match="between two runs"), ema.applied():
            pass
    model.to("meta")
    with pytest.raises(ss.SetupError, match=r"after backend\.prepare"):
        ema.update()


@pytest.mark.parametrize("backend", ["strict"], indirect=True)
def test_the_whole_script_passes_strict(backend, tmp_path):
    loops.assert_follows_one_cpu(lambda **how: loops.train(backend, **how), tmp_path)


def test_an_outside_runner_gets_the_loop_s_services(tmp_path):
    losses, held_out = loops.train(ss.Backend())
    first, _ = loops.train(Outsider(), 2, save=tmp_path / "run")
    second, at_the_end = loops.train(Outsider(), resume=tmp_path / "run", seed=6)
    assert (first + second, at_the_end) == (losses, held_out)
    assert Outsider().prepare(model := nn.BatchNorm1d(1), sync_batch_norm=True) is model


def test_strict_passes_portable_dropout_in_place_on_a_view():
    assert loops.drop_in_place_on_a_view(StrictBackend()) == 2
