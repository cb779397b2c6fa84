"""An original that cannot be captured steps as itself, with all that the engine adds."""

import copy
import pickle
import random
from collections import defaultdict, deque

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.porting.tracing.refusal import Refusal
from tests.porting import specimens
from tests.porting.harness import Pair, assert_same, drawn, params_of, take, weights
from tests.ranks.bodies import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*steps as itself")


class Open(specimens.Grows):
    """Has state that grows, and a count in an attribute."""

    calls = 0

    def begin(self):
        self.calls += 1

    def direction(self, p, g, state, group):
        return super().direction(p, g, state, group) / self.calls


class Noisy(specimens.Base):
    def direction(self, p, g, state, group):
        return g + torch.randn_like(g)


def test_it_says_so_once():
    with pytest.warns(ss.SamestepWarning, match=r"Open steps as itself.*`past` grows") as caught:
        Pair(Open).take(range(3))
    assert [warning.filename.rpartition("/")[2] for warning in caught] == ["harness.py"]


@pytest.mark.parametrize(
    "use",
    [
        lambda: ss.port(Open)(weights(), fused=True),
        lambda: ss.port(Open)(weights()).prune(0.5),
        lambda: ss.port(Open)(weights()).use_backend("strict"),
        lambda: ss.port(Open)(weights(), skip_nonfinite=True).step(lambda: 0.0),
    ],
)
def test_what_only_a_captured_step_can_do_is_refused(use):
    with pytest.raises(ss.PortabilityError, match="`past` grows"):
        use()


def test_bad_arguments_get_the_originals_error():
    with pytest.raises(ValueError, match="Invalid learning rate"):
        ss.port(torch.optim.Adam)(weights(), lr=-1)


def test_clipping_skipping_a_schedule_and_a_group_that_joins():
    port = ss.port(Open)(
        weights(), lr=lambda t: 0.1 / (t + 1), max_grad_norm=1, skip_nonfinite=True
    )
    original, updates = Open(weights()), 0
    for step in range(5):
        for optimizer in (original, port) if step == 3 else ():
            optimizer.add_param_group({"params": weights([(5,)])})
        grads = drawn(step, [param.shape for param in params_of(port)])
        for ours, theirs, grad in zip(params_of(port), params_of(original), grads, strict=True):
            ours.grad, theirs.grad = grad * (torch.inf if step == 1 else 1), grad.clone()
        port.step()
        assert port.step_skipped == (step == 1)
        if step != 1:
            assert torch.equal(params_of(port)[0].grad, grads[0])
            nn.utils.clip_grad_norm_(params_of(original), 1)
            for group in original.param_groups:
                group["lr"] = 0.1 / (updates + 1)
            original.step()
            updates += 1
    assert_same(port, original)
    assert port.calls == 4


def via_a_checkpoint(port, fresh, folder):
    ss.save(folder / "run", model=nn.ParameterList(params_of(port)), optimizer=port)
    ss.load(folder / "run", model=nn.ParameterList(params_of(fresh)), optimizer=fresh)
    return fresh


def via_a_state_dict(port, fresh, folder):
    torch.save([params_of(port), port.state_dict()], folder / "run.pt")
    values, saved = torch.load(folder / "run.pt", weights_only=True)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(values), params_of(fresh))
    fresh.load_state_dict(saved)
    return fresh


def via_copies(port, fresh, folder):
    return pickle.loads(pickle.dumps(copy.deepcopy(port)))


@pytest.mark.parametrize("resumed", [via_a_checkpoint, via_a_state_dict, via_copies])
def test_it_resumes_with_its_attributes(resumed, tmp_path):
    pair = Pair(Open)
    pair.take(range(3))
    pair.port = resumed(pair.port, Pair(Open).port, tmp_path)
    pair.take(range(3, 5))
    assert pair.port.state_dict()["samestep"]["updates"] == 5


def test_another_optimizers_state_is_refused():
    with pytest.raises(ValueError, match="state of SGD"):
        ss.port(Open)(weights()).load_state_dict(ss.SGD(weights(), lr=0.1).state_dict())


def uncapture(port):
    """As a refusal in mid-run does."""
    with port._or_uncaptured():
        port._refuse(Refusal("python-state", "is asked to."))
    assert port._uncaptured


MOVABLE = [*specimens.FOLLOWED[1:], torch.optim.NAdam, torch.optim.ASGD]


@pytest.mark.parametrize("cls", MOVABLE, ids=lambda cls: cls.__name__)
def test_a_captured_step_hands_all_its_state_over(cls):
    pair = Pair(cls)
    pair.take(range(3))
    groups, state = list(pair.port.param_groups), pair.port.state
    uncapture(pair.port)
    pair.take(range(3, 9))
    assert (
        all(map(lambda a, b: a is b, groups, pair.port.param_groups)) and state is pair.port.state
    )


@pytest.mark.parametrize("cls", [torch.optim.NAdam, specimens.FlipsAFlag, specimens.SharedNorm])
def test_a_checkpoint_moves_between_the_two_forms(cls, tmp_path):
    pair, itself = Pair(cls), Pair(cls).port
    uncapture(itself)
    pair.take(range(3))
    pair.port = via_a_checkpoint(pair.port, itself, tmp_path)
    pair.take(range(3, 5))
    pair.port = via_a_checkpoint(pair.port, Pair(cls, "strict").port, tmp_path)
    pair.take(range(5, 7))


def regression(rows=slice(None), device="cpu"):
    x, y, weight = drawn(0, [(8, 3), (8, 2), (2, 3)])
    model = nn.Linear(3, 2, bias=False)
    model.weight.data = weight
    return model, lambda: (model(x[rows].to(device)) - y[rows].to(device)).pow(2).mean()


def descend(optimizer, loss_of, steps=3):
    def closure():
        optimizer.zero_grad()
        (loss := loss_of()).backward()
        return loss

    return [optimizer.step(closure).item() for _ in range(steps)]


@on_ranks
def test_lbfgs_searches_one_line_on_all_ranks(backend):
    options = {"max_iter": 2, "line_search_fn": "strong_wolfe"}
    whole, loss_of = regression()
    right = descend(torch.optim.LBFGS(whole.parameters(), **options), loss_of, 2)
    model, loss_of = regression(slice(backend.rank, None, backend.world_size), backend.device)
    optimizer = ss.port(torch.optim.LBFGS)(
        backend.prepare(model).parameters(), backend=backend, **options
    )
    assert descend(optimizer, loss_of, 2) == pytest.approx(right, rel=1e-5)
    torch.testing.assert_close(
        backend.to_host(model.weight), whole.weight.data, rtol=1e-5, atol=1e-6
    )


@on_ranks
def test_gradients_are_averaged_and_noise_parts_no_replicas(backend):
    whole, loss_of = regression()
    original = Open(whole.parameters())
    model, own_loss = regression(slice(backend.rank, None, backend.world_size), backend.device)
    port = ss.port(Open)(backend.prepare(model).parameters(), backend=backend)
    for optimizer, loss in [(original, loss_of), (port, own_loss)] * 3:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    torch.testing.assert_close(backend.to_host(model.weight), whole.weight.data)

    backend.seed(backend.rank)
    del port, optimizer
    noisy = ss.port(Noisy)(model.parameters(), backend=backend)
    own_loss().backward()
    noisy.step()
    first, second = backend.to_host(backend.all_gather(model.weight.detach()))
    assert torch.equal(first, second) and not torch.allclose(first, whole.weight)


class PerturbsFirst(specimens.Base):
    def step(self, closure=None):
        loss = closure and closure()
        super().step()
        return closure and (loss + closure()) / 2

    def direction(self, p, g, state, group):
        return state.setdefault("m", torch.zeros_like(p)).add_(g)


def test_a_closure_that_is_called_twice_ends_the_capture():
    runs = []
    for cls in (PerturbsFirst, ss.port(PerturbsFirst)):
        model, loss_of = regression()
        optimizer = cls(model.parameters())
        loss_of().backward()
        optimizer.step()
        runs.append((descend(optimizer, loss_of), model.weight))
    torch.testing.assert_close(*runs)


def test_hooks_that_a_constructor_adds_are_added_once():
    class Hooked(specimens.Base):
        def __init__(self, params, model):
            super().__init__(params)
            self.inputs = []
            model.register_forward_pre_hook(lambda module, args: self.inputs.append(args))

    model, loss_of = regression()
    optimizer = ss.port(Hooked)(model.parameters(), model)
    loss_of()
    assert len(model._forward_pre_hooks) == len(optimizer.inputs) == 1


class KeepsCurvature(specimens.Base):
    """As Sophia does."""

    def update_curvature(self, scales=None):
        for index, p in enumerate(params_of(self)):
            if p.grad is not None:
                self.state[p]["h"] = p.grad.abs() * (scales[index] if scales else 1)

    def direction(self, p, g, state, group):
        return g / (1 + state.setdefault("h", torch.zeros_like(p)))


@pytest.mark.parametrize("args", [(), ([1.0, 2.0, 3.0],)])
def test_another_method_that_reads_gradients(args):
    pair, traced = Pair(KeepsCurvature), Pair(KeepsCurvature, "strict").port
    pair.take(range(2))
    for optimizer in pair:
        optimizer.update_curvature(*args)
    pair.take(range(2, 4))
    with pytest.raises(ss.PortabilityError, match=r"uses gradients|given an object"):
        traced.update_curvature(*args)


class Tally:
    count = 0


class KeepsObjects(Open):
    def __init__(self, params):
        super().__init__(params)
        self.inner = torch.optim.Adam(params_of(self), lr=0.01)
        self.tally, self.window, self.by_param = Tally(), deque(maxlen=2), {}
        self.noise, self.draws = torch.Generator().manual_seed(0), random.Random(0)

    def begin(self):
        super().begin()
        self.inner.step()
        self.tally.count += 1
        self.window.append(self.draws.random())

    def direction(self, p, g, state, group):
        self.by_param[p] = self.by_param.get(p, 0) + torch.randn(p.shape, generator=self.noise)
        state.setdefault("tally", Tally()).count += 2
        state.setdefault("queue", deque(maxlen=2)).append(g.clone())
        scale = sum(self.window) / (self.tally.count + state["tally"].count)
        return (
            super().direction(p, g, state, group) + self.by_param[p] + state["queue"][0]
        ) * scale


@pytest.mark.parametrize("resumed", [via_a_checkpoint, via_a_state_dict, via_copies])
def test_it_resumes_with_all_the_objects_that_it_keeps(resumed, tmp_path):
    pair = Pair(KeepsObjects)
    pair.take(range(3))
    pair.port = resumed(pair.port, Pair(KeepsObjects).port, tmp_path)
    pair.take(range(3, 6))


def test_state_that_cannot_be_saved_is_refused(tmp_path):
    with pytest.raises(ss.CheckpointError, match="`ticks` is a count"):
        ss.save(tmp_path / "run", optimizer=ss.port(specimens.CountsWithAnIterator)(weights()))
    assert not (tmp_path / "run").exists()


class Wraps(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state
        self.defaults = inner.defaults

    def step(self):
        self.inner.step()


def test_a_refused_wrapper_leaves_its_inner_optimizer_alone():
    inner, original = torch.optim.Adam(weights()), torch.optim.Adam(weights())
    with pytest.raises(ss.PortabilityError, match="shares its groups"):
        ss.port(Wraps)(inner, backend="strict")
    for optimizer in (ss.port(Wraps)(inner), original):
        take(optimizer, range(2))
    assert_same(inner, original)


class Halves(torch.optim.SGD):
    def __init__(self, params):
        super().__init__(params)
        for param in params_of(self):
            param.data.mul_(0.5)


class Clamps(torch.optim.SGD):
    def __init__(self, params):
        super().__init__(params)
        self.register_step_post_hook(lambda *_: params_of(self)[0].data.clamp_(-1, 1))


@pytest.mark.parametrize("cls", [Halves, Clamps])
def test_what_a_constructor_does_is_done(cls):
    Pair(cls).take(range(2))
    with pytest.raises(ss.PortabilityError, match=r"in its constructor|hooks on its own step"):
        Pair(cls, "strict")


def test_a_step_gives_what_the_originals_returns():
    class Measures(torch.optim.SGD):
        def step(self):
            return params_of(self)[0].grad.norm()

    optimizer = ss.port(Measures)(weights())
    take(optimizer, [0])
    assert optimizer.step() == drawn(1)[0].norm()


def test_state_and_groups_may_be_replaced():
    pair = Pair(Open)
    pair.take(range(2))
    for optimizer in pair:
        optimizer.state = defaultdict(dict)
        optimizer.param_groups = [group | {"lr": 0.5} for group in optimizer.param_groups]
    pair.take(range(2, 4))


def test_clipping_is_refused_where_another_method_may_update():
    optimizer = ss.port(KeepsCurvature)(weights(), max_grad_norm=1.0)
    params_of(optimizer)[0].grad = drawn(1)[0]
    with pytest.raises(ss.PortabilityError, match="`update_curvature` may be updating"):
        optimizer.update_curvature()
    take(optimizer, [0])
    optimizer.update_curvature()
    assert "h" in optimizer.state[params_of(optimizer)[0]]
