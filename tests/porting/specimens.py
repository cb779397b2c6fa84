"""Optimizers that set traps for a port. A line marked `# here` is what a refusal must name."""

import itertools
import logging
import math
import random
import time
from collections import deque
from math import sqrt

import numpy as np
import torch


class Base(torch.optim.Optimizer):
    """Counts each parameter's steps, and subtracts `direction` at the rate."""

    def __init__(self, params, lr=0.1, **options):
        super().__init__(params, {"lr": lr, "beta": 0.9, **options})

    @torch.no_grad()
    def step(self, closure=None):
        self.begin()
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    state = self.state[p]
                    state["step"] = state.get("step", 0) + 1
                    p.sub_(self.direction(p, p.grad, state, group), alpha=group["lr"])

    def begin(self):
        pass

    def grads(self):
        return [p.grad for g in self.param_groups for p in g["params"] if p.grad is not None]


# Followed


class LateSwitch(Base):
    def direction(self, p, g, state, group):
        if state["step"] > 1000:
            return g.sign()
        return g


class LateState(Base):
    def direction(self, p, g, state, group):
        if state["step"] < 7:
            return g
        if "anchor" not in state:
            state["anchor"] = p.clone()
        return g + p - state["anchor"]


class TestsTypes(Base):
    def direction(self, p, g, state, group):
        t = state["step"]
        right = type(t) is int and isinstance(group["lr"], float) and not torch.is_tensor(t)
        return g if right and type(group["beta"]).__name__ == "float" else -g


class CatchesZeroDivision(Base):
    def direction(self, p, g, state, group):
        try:
            scale = 1 / (state["step"] - 8)
        except ZeroDivisionError:
            scale = 3.0
        return g * scale


class OtherSideFails(Base):
    def direction(self, p, g, state, group):
        if not g.isfinite().all():
            raise RuntimeError("overflow")
        t = state["step"]
        return g / sqrt(t - 3) + 1 / (t // 4) if t > 3 else g


class SharedNorm(Base):
    def begin(self):
        self.norm = math.sqrt(sum(g.pow(2).sum().item() for g in self.grads()))

    def direction(self, p, g, state, group):
        state["m"] = state.get("m", torch.zeros_like(p)).lerp(g / max(self.norm, 1.0), 0.3)
        return state["m"]


class DecaysItsRate(Base):
    def begin(self):
        for group in self.param_groups:
            group["lr"] *= 0.9

    def direction(self, p, g, state, group):
        return g


class BranchesOnNorms(Base):
    def direction(self, p, g, state, group):
        if g.norm() > p.norm():
            g = g / 3
        return g * 2 if g.sum().item() > 0 else g


class FlipsAFlag(Base):
    odd = False

    def begin(self):
        self.odd = not self.odd

    def direction(self, p, g, state, group):
        return g if self.odd is True else g / 4


class CountsInAClosure(Base):
    def __init__(self, params):
        super().__init__(params)
        count = 0

        def tick():
            nonlocal count
            count += 1
            return count

        self.tick = tick

    def direction(self, p, g, state, group):
        return g / float(np.sqrt(self.tick()))


class KeepsAWindow(Base):
    def direction(self, p, g, state, group):
        state.setdefault("past", deque(maxlen=3)).append(g.clone())
        return sum(state["past"]) / len(state["past"])


class WritesThroughViews(Base):
    def direction(self, p, g, state, group):
        m = state.setdefault("mask", torch.zeros_like(p))  # a name that the engine has too
        m.view(-1)[1:].add_(g.flatten()[1:])
        m[0] *= 0.5
        m[m > 1] = 1.0
        low = m < -0.5
        m[low] = m[low] / 2 + g[low]
        m[g > 1] *= 0.5
        p.data = p.data * 0.99
        return m.t().contiguous().t()


class CountsByTwos(Base):
    def direction(self, p, g, state, group):
        state["step"] += 1
        return g / state["step"]


class StartsFromTheWeights(Base):
    def __init__(self, params):
        super().__init__(params)
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p]["start"] = p.detach() * 2

    def direction(self, p, g, state, group):
        return g + state["start"]


class DecaysTheIdle(Base):
    def begin(self):
        for index, p in enumerate(self.param_groups[0]["params"]):
            p.mul_(1 - 0.01 * (index + 1))

    def direction(self, p, g, state, group):
        return g


class Restarts(Base):
    def direction(self, p, g, state, group):
        m = state.setdefault("m", torch.ones_like(p)).add_(g)
        if state["step"] % 4 == 0:
            state.clear()
        return m


class JoinsAllGradients(Base):
    def begin(self):
        self.spread = torch.cat([g.flatten() for g in self.grads()]).abs().median()

    def direction(self, p, g, state, group):
        return g.clamp(-self.spread, self.spread)


class HasTwoNames(Base):
    def direction(self, p, g, state, group):
        if "a" not in state:
            state["a"] = state["b"] = torch.zeros_like(p)
            state["live"] = p.data
        state["a"].add_(g)
        return state["b"] + state["live"]


class IndexesByTheCount(Base):
    def __init__(self, params):
        super().__init__(params)
        self.cache = [[None, None] for _ in range(3)]

    def direction(self, p, g, state, group):
        entry = self.cache[state["step"] % 3]
        if entry[0] != state["step"]:
            entry[:] = state["step"], 1 / sqrt(state["step"])
        return g * entry[1]


FOLLOWED = [
    *(LateSwitch, LateState, TestsTypes, CatchesZeroDivision, OtherSideFails, SharedNorm),
    *(DecaysItsRate, BranchesOnNorms, FlipsAFlag, CountsInAClosure, KeepsAWindow),
    *(WritesThroughViews, CountsByTwos, StartsFromTheWeights, DecaysTheIdle, Restarts),
    *(JoinsAllGradients, HasTwoNames, IndexesByTheCount),
]


class Averaging(Base):
    """Trains one point and evaluates another, as schedule-free optimizers do."""

    def __init__(self, params):
        super().__init__(params, training=False)

    def begin(self):
        if not self.param_groups[0]["training"]:
            raise RuntimeError("Call train() first.")

    def direction(self, p, g, state, group):
        state["offset"] = state.get("offset", torch.zeros_like(p)) + g / 10
        return g

    def _move(self, training):
        for group in self.param_groups:
            for p in group["params"] if group["training"] != training else ():
                if "offset" in self.state[p]:
                    p.data.add_(self.state[p]["offset"], alpha=-1 if training else 1)
            group["training"] = training

    def train(self):
        self._move(True)

    def eval(self):
        self._move(False)


TEMPERATURE = 1.0


class ReadsSettings(Base):
    def __init__(self, params):
        super().__init__(params)
        self.gain = 1.0

    def direction(self, p, g, state, group):
        return g * self.gain / TEMPERATURE


class Decomposes(Base):
    def direction(self, p, g, state, group):
        return g * torch.linalg.eigh(torch.outer(g.flatten(), g.flatten()))[0][-1] / 9  # here


# Refused

CALLS = 0


class CountsInAGlobal(Base):
    def direction(self, p, g, state, group):
        global CALLS
        CALLS += 1  # here
        return g


class CountsInItsClass(Base):
    calls = 0

    def direction(self, p, g, state, group):
        type(self).calls += 1
        return g if self.calls < 5000 else -g


class CountsWithAnIterator(Base):
    def __init__(self, params):
        super().__init__(params)
        self.ticks = itertools.count()

    def direction(self, p, g, state, group):
        return g if next(self.ticks) < 5000 else -g


class DrawsFromTorch(Base):
    def direction(self, p, g, state, group):
        return g + torch.randn_like(g) if state["step"] > 5000 else g  # here


class DrawsFromPython(Base):
    def direction(self, p, g, state, group):
        return g if random.random() < 0.9999 else -g


class DrawsFromNumpy(Base):
    def direction(self, p, g, state, group):
        return g if np.random.rand() < 0.9999 else -g  # here


class ReadsTheClock(Base):
    def direction(self, p, g, state, group):
        return g * (time.perf_counter() * 1e3 % 1)


class Grows(Base):
    def direction(self, p, g, state, group):
        state.setdefault("past", []).append(g.clone())
        return sum(state["past"])


class NeverEnds(Base):
    def direction(self, p, g, state, group):
        while True:
            continue


class LoopsOnValues(Base):
    def direction(self, p, g, state, group):
        while g.norm() > 1:  # here
            g = g / 2
        return g


class IndexesByTheStep(Base):
    def direction(self, p, g, state, group):
        return g * ([1.0, 0.5] * 50)[state["step"]]  # here


class SelectsByAMask(Base):
    def direction(self, p, g, state, group):
        return g / g[g > 0].sum()  # here


class CountsTheLargeOnes(Base):
    def begin(self):
        large = 0
        for g in self.grads():
            if g.norm() > 2:  # here
                large += 1
        self.scale = 1 / (1 + large)

    def direction(self, p, g, state, group):
        return g * self.scale


class SharesMemory(Base):
    def direction(self, p, g, state, group):
        if "a" not in state:
            state["a"] = torch.zeros_like(p)
            state["b"] = state["a"][0]
        state["a"].add_(g)
        return g + state["b"]


class NeedsAHessian(Base):
    def direction(self, p, g, state, group):
        return torch.autograd.grad(g, p, g, retain_graph=True)[0]  # here


REFUSED = {
    CountsInAGlobal: "`CALLS`",
    CountsInItsClass: "outside the optimizer",
    CountsWithAnIterator: "`ticks`",
    DrawsFromTorch: "random",
    DrawsFromPython: "random",
    DrawsFromNumpy: "random",
    ReadsTheClock: "time.perf_counter",
    Grows: "`past` grows",
    NeverEnds: "does not end",
    LoopsOnValues: "without a bound",
    IndexesByTheStep: "index",
    SelectsByAMask: "shape that depends on values",
    CountsTheLargeOnes: "changes what others get",
    SharesMemory: "shares its memory",
    NeedsAHessian: "Hessian",
}


# 0.2.0 captured these, and tests/porting/data has what it stored of them


class KeepsStateOnParameters(Base):
    def direction(self, p, g, state, group):
        p.past = getattr(p, "past", 0) * 0.5 + g
        return p.past


class Logs(Base):
    calls = 0

    def direction(self, p, g, state, group):
        self.calls += 1
        logging.getLogger(__name__).debug(f"step {state['step']}")
        return state.setdefault("m", torch.zeros_like(p)).add_(g) / self.calls
