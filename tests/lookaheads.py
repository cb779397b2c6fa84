"""Lookahead, in the shapes that people give it. Each averages at every third step."""

from collections import defaultdict

import torch


class Base:
    def __init__(self, optimizer):
        self.optimizer, self.param_groups = optimizer, optimizer.param_groups

    def zero_grad(self):
        self.optimizer.zero_grad()

    def params(self):
        return [param for group in self.param_groups for param in group["params"]]

    def count(self):
        group = self.param_groups[0]
        group["counter"] = group.get("counter", 0) + 1
        return group["counter"]

    def step(self):
        self.inner().step()
        if self.count() % 3 == 0:
            for param in self.params():
                param.data.copy_(self.slow_of(param).lerp_(param.data, 0.5))

    def inner(self):
        return self.optimizer


class Listed(Base):
    """No torch optimizer, with a state dict that nests the inner one."""

    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.slow, self.steps = [param.detach().clone() for param in self.params()], 0

    def count(self):
        self.steps += 1
        return self.steps

    def slow_of(self, param):
        return self.slow[[id(other) for other in self.params()].index(id(param))]

    def state_dict(self):
        return {"inner": self.optimizer.state_dict(), "slow": self.slow, "steps": self.steps}

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state["inner"])
        self.slow, self.steps = state["slow"], state["steps"]


class Nesting(Listed, torch.optim.Optimizer):
    """The same as a torch optimizer."""


class Forgetful(Nesting):
    """Its state dict leaves out its own weights and its count."""

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)


class Inheriting(Base, torch.optim.Optimizer):
    """It has a `state` of its own, and no methods to save it."""

    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.state = defaultdict(dict)

    def slow_of(self, param):
        return self.state[param].setdefault("slow", param.detach().clone())


class ById(Inheriting):
    """Its state dict goes by the parameters' addresses, so it cannot load that itself."""

    def state_dict(self):
        slow = {id(param): state for param, state in self.state.items()}
        return self.optimizer.state_dict() | {"slow_state": slow}

    def load_state_dict(self, state):
        self.optimizer.load_state_dict({key: state[key] for key in ("state", "param_groups")})
        self.state = defaultdict(dict, state["slow_state"])


class Inside(Base, torch.optim.Optimizer):
    """As timm's: the slow weights are in the state of an optimizer under another name."""

    def __init__(self, optimizer):
        self._base, self.param_groups = optimizer, optimizer.param_groups
        self.state, self.defaults = defaultdict(dict), optimizer.defaults

    def inner(self):
        return self._base

    def slow_of(self, param):
        return self._base.state[param].setdefault("slow", param.detach().clone())

    def state_dict(self):
        return self._base.state_dict()

    def load_state_dict(self, state):
        self._base.load_state_dict(state)
        self.param_groups = self._base.param_groups


FORMS = [Listed, Nesting, Forgetful, Inheriting, ById, Inside]
