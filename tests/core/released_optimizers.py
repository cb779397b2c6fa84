"""The optimizers in `data/pickles-VERSION.pkl`.

A release writes its own file, once: `python -m tests.core.released_optimizers`.
"""

import pickle
from pathlib import Path

import torch

import samestep as ss
from tests.support import parameters, take_steps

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


def build():
    guards = {"max_grad_norm": 1.0, "skip_nonfinite": True, "accumulation_steps": 2}
    return {
        "schedules": _two_schedules(),
        "pruned": _pruned(),
        "guarded": ss.AdamW(parameters(), 0.1, backend="cpu", fp16_exchange=True, **guards),
        "bfloat16": ss.AdamW(parameters(dtype=torch.bfloat16), 0.01, fused=False),
        "strict": ss.LARS(parameters(), 0.1, backend="strict"),
        "lamb": ss.LAMB(parameters(), 0.1),
        "lion": ss.Lion(parameters(), 0.1),
        "muon": ss.Muon(parameters(), 0.1),
        "rmsprop": ss.RMSprop(parameters(), momentum=0.5, centered=True),
        "adagrad": ss.Adagrad(parameters(), 0.1),
        "sign": ss.SignSGD(parameters(), 0.1, momentum=0.9),
        "vote": ss.SignSGD(parameters(), 0.1, momentum=0.9, majority_vote=True),
        "dgc": ss.DGCSGD(parameters(), 0.1, 0.9, compress_ratio=0.2, gradient_clipping=torch.tanh),
        "sparsified": ss.SparsifiedSGD(parameters(), 0.1, sparse_grad_size=3, selection="random"),
        "subclass": HeavyBall(parameters()),
    }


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
    for name, optimizer in build().items():
        take_steps(optimizer, BEFORE)
        optimizer.zero_grad()
        case = cases[name] = {"pickle": pickle.dumps(optimizer), "then": contents(optimizer)}
        case["state_dict"] = pickle.dumps(optimizer.state_dict())
        take_steps(optimizer, AFTER)
        case["later"] = contents(optimizer)
    with (DATA / f"pickles-{ss.__version__}.pkl").open("xb") as file:
        pickle.dump(cases, file)


if __name__ == "__main__":
    from tests.core import released_optimizers  # so that the pickles do not name `__main__`

    released_optimizers.write()
