"""The optimizers in `data/pickles-VERSION.pkl`. The pickles name this module's classes.

A release writes its own file, once and on the oldest torch:
`python -m tests.core.released_optimizers`.
"""

import pickle
from pathlib import Path

import torch

import samestep as ss
from tests.support import parameters, set_gradients, take_steps

DATA = Path(__file__).with_name("data")
BEFORE, AFTER = range(3), range(3, 6)  # the steps on either side of pickling


class HeavyBall(ss.Optimizer):
    """A user's own, whose attributes have names that a base class might come to want."""

    def __init__(self, params, **common):
        super().__init__(params, {"lr": 0.1}, **common)
        self.backend, self.config, self.store = "mine", {"mine": 1}, ["mine"]
        self.chosen = ss.optimizers.Rule(self.rule, elementwise=True)

    def slots(self, param, group):
        return [ss.Slot("velocity"), ss.Slot("start", initial="weight", sparse=False)]

    def rule_for(self, param, group):
        return self.chosen

    @staticmethod
    def rule(weight, grad, state, options):
        velocity = state["velocity"] / 2 - options.lr * (grad + weight - state["start"])
        return weight + velocity, {"velocity": velocity}


class Restless(torch.optim.Optimizer):
    """A user's own to port, with state in attributes, in its groups and in late entries."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})
        self.calls, self.gain, self.level = 0, 0.5, torch.zeros(())

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        for group in self.param_groups:
            group["lr"] *= 0.9
            for param in group["params"]:
                state = self.state[param]
                self.level = 0.9 * self.level + 0.1 * param.grad.abs().mean()
                if not state:
                    state.update(step=10, mask=torch.ones_like(param), last=param.grad.clone())
                else:
                    state["step"] += 2
                    state["before"] = state["last"].clone()
                    state["mask"][param.grad * state["before"] < 0] = 0.5
                    state["last"].copy_(param.grad)
                rate = group["lr"] * (self.gain if self.calls % 2 else 10 / state["step"])
                param.sub_(rate * state["mask"] * param.grad / (1 + self.level))


class Logging(ss.port(torch.optim.Adadelta)):
    """A user's subclass of a port."""

    def __init__(self, params, **options):
        super().__init__(params, **options)
        self.log = ["built"]


def _two_schedules():
    params = parameters()
    groups = [
        {"params": params[:2], "lr": ss.schedules.step_decay(0.1, [4])},
        {"params": params[2:]},
    ]
    return ss.SGD(groups, lr=ss.schedules.warmup(ss.schedules.cosine(0.3, 9), 2), momentum=0.9)


def _pruned():
    optimizer = ss.Adam(zip("abcd", parameters(), strict=True), lr=0.1, amsgrad=True)
    optimizer.prune(0.5)
    return optimizer


def _frozen():
    params = parameters()
    params[0].requires_grad_(False)
    return ss.AdamW(params, 0.1)


def _port(original, **options):
    return ss.port(original)(parameters(), **options)


def _port_of_two_groups():
    params = parameters()
    optimizer = ss.port(torch.optim.Adamax)(zip("ab", params[:2], strict=True), lr=0.1)
    optimizer.add_param_group({"params": list(zip("cd", params[2:], strict=True)), "eps": 0.5})
    optimizer.prune(0.5)
    return optimizer


def _port_with_an_edited_attribute():
    optimizer = _port(Restless)
    optimizer.gain = 0.25
    return optimizer


def _port_with_a_count_set_back():
    optimizer = _port(torch.optim.Adamax, lr=0.1)
    take_steps(optimizer, [7, 8])
    optimizer.state[optimizer.param_groups[0]["params"][0]]["step"].zero_()
    return optimizer


GUARDS = {"max_grad_norm": 1.0, "skip_nonfinite": True, "accumulation_steps": 2}
#: A case that a release has stored stays as it is. Add others.
BUILDERS = {
    "schedules": _two_schedules,
    "pruned": _pruned,
    "guarded": lambda: ss.AdamW(parameters(), 0.1, backend="cpu", fp16_exchange=True, **GUARDS),
    "bfloat16": lambda: ss.AdamW(parameters(dtype=torch.bfloat16), 0.01, fused=False),
    "strict": lambda: ss.LARS(parameters(), 0.1, backend="strict"),
    "lamb": lambda: ss.LAMB(parameters(), 0.1),
    "lion": lambda: ss.Lion(parameters(), 0.1),
    "muon": lambda: ss.Muon(parameters(), 0.1),
    "rmsprop": lambda: ss.RMSprop(parameters(), momentum=0.5, centered=True),
    "adagrad": lambda: ss.Adagrad(parameters(), 0.1),
    "sign": lambda: ss.SignSGD(parameters(), 0.1, momentum=0.9),
    "vote": lambda: ss.SignSGD(parameters(), 0.1, momentum=0.9, majority_vote=True),
    "dgc": lambda: ss.DGCSGD(
        parameters(), 0.1, 0.9, compress_ratio=0.2, gradient_clipping=torch.tanh
    ),
    "sparsified": lambda: ss.SparsifiedSGD(
        parameters(), 0.1, sparse_grad_size=3, selection="random"
    ),
    "subclass": lambda: HeavyBall(parameters()),
    # Since 0.2.0
    "frozen": _frozen,
    "one-shard": lambda: ss.AdamW(parameters(), 0.1, backend="cpu", shard_state=True),
    "stacked-muon": lambda: ss.Muon(parameters(shapes={"stack": (2, 3, 4)}), 0.1, batch_dims=1),
    "port-sgd": lambda: _port(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "port-nadam": lambda: _port(torch.optim.NAdam, lr=0.1, backend="strict"),
    "port-radam": lambda: _port(torch.optim.RAdam, lr=0.1, betas=(0.9, 0.9)),
    "port-rprop": lambda: _port(torch.optim.Rprop, backend="cpu", **GUARDS),
    "port-groups": _port_of_two_groups,
    "port-set-back": _port_with_a_count_set_back,
    "port-restless": lambda: _port(Restless),
    "port-edited": _port_with_an_edited_attribute,
    "port-subclass": lambda: Logging(parameters(), lr=0.5),
}


def advance(optimizer, steps):
    """Take `steps`. What is frozen thaws after the pickling."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in steps:
        set_gradients(params, 1000 + step)
        for param in params:
            if step > AFTER[0]:
                param.requires_grad_()
            elif not param.requires_grad:
                param.grad = None
        optimizer.step()


def contents(optimizer):
    """The weights, the state and the rates, in nothing but torch's own types."""
    return [
        {"weight": param.detach().clone(), "lr": group["lr"]}
        | {name: tensor.clone() for name, tensor in optimizer.state[param].items()}
        for group in optimizer.param_groups
        for param in group["params"]
    ]


def write():
    cases = {}
    for name, build in BUILDERS.items():
        optimizer = build()
        advance(optimizer, BEFORE)
        optimizer.zero_grad()
        case = cases[name] = {"pickle": pickle.dumps(optimizer), "then": contents(optimizer)}
        case["state_dict"] = pickle.dumps(optimizer.state_dict())
        advance(optimizer, AFTER)
        case["later"] = contents(optimizer)
    with (DATA / f"pickles-{ss.__version__}.pkl").open("xb") as file:
        pickle.dump(cases, file)


if __name__ == "__main__":
    from tests.core import released_optimizers  # so that the pickles do not name `__main__`

    released_optimizers.write()
