"""What a user changes from outside reaches a port as it reaches the original, or is refused."""

import copy

import pytest
import torch

import samestep as ss
from tests.porting.harness import Pair, params_of, take, weights


class Tunable(torch.optim.Optimizer):
    boost = 1.0

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "decay": 0.0})
        self.count, self._share = 0, 1.0

    share = property(lambda self: self._share, lambda self, value: setattr(self, "_share", value))

    def add_param_group(self, group):
        super().add_param_group(group)
        group["lr"] /= 2

    @torch.no_grad()
    def step(self):
        self.count += 1
        for group in self.param_groups:
            for p in group["params"]:
                scale = self.boost * self._share * getattr(self, "extra", 1) * getattr(p, "own", 1)
                grad = p.grad / self.state[p].get("curvature", 1) + self.defaults["decay"] * p
                p.sub_(group["lr"] * scale * grad / self.count)


EDITS = {
    "a class's default": lambda optimizer: setattr(optimizer, "boost", 0.1),
    "a new attribute": lambda optimizer: setattr(optimizer, "extra", 0.1),
    "a property": lambda optimizer: setattr(optimizer, "share", 0.1),
    "a parameter's number": lambda optimizer: setattr(params_of(optimizer)[1], "own", 0.1),
    "defaults": lambda optimizer: optimizer.defaults.update(decay=0.5),
    "its own add_param_group": lambda optimizer: optimizer.add_param_group(
        {"params": weights([(2,)])}
    ),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_in_mid_run_is_followed(edit):
    pair = Pair(Tunable)
    pair.take(range(2))
    for optimizer in pair:
        edit(optimizer)
    pair.take(range(2, 4))


@pytest.mark.parametrize("backend", ["cpu", "strict"])
def test_a_counter_can_be_set_again_and_again(backend):
    pair = Pair(Tunable, backend)
    for start in (0, 2, 4):
        pair.original.count = pair.port.count = 50
        pair.take(range(start, start + 2))
        assert pair.port.count == 52


@pytest.mark.filterwarnings("error:.*steps as itself")
@pytest.mark.parametrize("name", ["own", "boost"])
def test_a_small_tensor_from_outside_is_followed(name):
    pair, gain = Pair(Tunable), torch.tensor(0.5)
    for optimizer in pair:
        setattr(params_of(optimizer)[0] if name == "own" else optimizer, name, gain)
    pair.take(range(2))
    gain.data.mul_(3)
    pair.take(range(2, 4))


def test_a_key_that_others_add_to_its_state():
    pair, traced = Pair(Tunable), Pair(Tunable, "strict")
    for both in (pair, traced):
        both.take([0])
        for optimizer in both:
            optimizer.state[params_of(optimizer)[0]]["unread"] = torch.ones(3)
        both.take([1])
        for optimizer in both:
            optimizer.state[params_of(optimizer)[0]]["curvature"] = torch.full((4, 3), 2.0)
    with pytest.warns(ss.SamestepWarning, match="curvature"):
        pair.take([2])
    with pytest.raises(ss.PortabilityError, match="curvature"):
        take(traced.port, [2])
    traced.assert_same()


class WithMethods(Tunable):
    def zero_grad(self, set_to_none=True):
        self.count = 0

    def load_state_dict(self, saved):
        self.count = saved["count"]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda optimizer, saved: optimizer.zero_grad(), r"WithMethods\.zero_grad\(\) keeps some"),
        (
            lambda optimizer, saved: optimizer.load_state_dict(saved),
            r"\['count'\], which only its own",
        ),
    ],
)
def test_its_own_versions_of_torchs_methods_are_not_passed_over(use, message):
    pair = Pair(WithMethods)
    pair.take(range(2))
    saved = pair.original.state_dict() | {"count": 7}
    use(pair.original, saved)
    with pytest.warns(ss.SamestepWarning, match=message):
        use(pair.port, saved)
    pair.take(range(2, 4))
    with pytest.raises(ss.PortabilityError, match=message):
        use(Pair(WithMethods, "strict").port, saved)


REWINDS = {
    "in place": lambda state: state["step"].zero_(),
    "through data": lambda state: state["step"].data.zero_(),
    "replaced": lambda state: state.update(step=torch.tensor(0.0)),
    "cleared": dict.clear,
}


@pytest.mark.parametrize("rewind", REWINDS.values(), ids=REWINDS)
@pytest.mark.parametrize("cls", [torch.optim.NAdam, torch.optim.Rprop])
def test_a_count_can_be_set_back(cls, rewind):
    pair = Pair(cls)
    for start in (0, 2):
        pair.take(range(start, start + 2))
        for optimizer in pair:
            rewind(optimizer.state[params_of(optimizer)[1]])
    pair.take(range(4, 6))


@pytest.mark.parametrize("steps_since", [0, 1])
@pytest.mark.parametrize("source", ["original", "port"])
def test_a_count_that_was_set_back_is_saved_and_loaded(source, steps_since):
    def load(pair, saved):
        for optimizer, name in zip(pair, ["original", source], strict=True):
            optimizer.load_state_dict(copy.deepcopy(saved[name]))

    def save(pair):
        return copy.deepcopy(
            {side: getattr(pair, side).state_dict() for side in ("original", "port")}
        )

    pair, fresh = Pair(torch.optim.NAdam), Pair(torch.optim.NAdam)
    pair.take(range(2))
    before = save(pair)
    for optimizer in pair:
        optimizer.state[params_of(optimizer)[1]]["step"].zero_()
    pair.take(range(2, 2 + steps_since))
    for saved in (save(pair), before, save(pair)):
        load(fresh, saved)
        fresh.take(range(3, 5))
