"""Optimizers with one fault each. A comment that names a kind marks the line at fault."""

import inspect
import math
import random

import numpy as np
import torch

import samestep as ss


class Sound(torch.optim.Optimizer):
    """Momentum with a warm-up, written as it should be. The others change `direction`."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})
        self.prepare()
        for group in self.param_groups:
            for param in group["params"]:
                self.state[param]["momentum"] = torch.zeros_like(param)
                self.state[param]["count"] = torch.zeros((), device=param.device)

    def prepare(self):
        pass

    def direction(self, param, state):
        state["count"].add_(1)
        return state["momentum"].mul_(0.9).add_(param.grad) * (state["count"] / 5).clamp(max=1)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                param.sub_(self.direction(param, self.state[param]) * group["lr"])


class SquareRoot(Sound):
    def direction(self, param, state):
        return param.grad / math.sqrt(param.grad.square().mean())  # host-read


class Item(Sound):
    def direction(self, param, state):
        norm = param.grad.norm().item()  # host-read
        return param.grad / norm


class ToList(Sound):
    def direction(self, param, state):
        return param.grad / max(param.grad.abs().flatten().tolist())  # host-read


class Branch(Sound):
    def direction(self, param, state):
        if param.grad.norm() > 0.3:  # host-read
            return param.grad / 2
        return param.grad


class Alpha(Sound):
    def direction(self, param, state):
        return param.grad.add(param, alpha=param.norm() / 100)  # host-read


class Numpy(Sound):
    def direction(self, param, state):
        return param.grad / float(np.abs(param.grad.cpu().numpy()).max())  # host-read


class Masked(Sound):
    def direction(self, param, state):
        return param.grad / (1 + param.grad[param.grad > 0].sum())  # dynamic-shape recompile


class Lazy(Sound):
    def direction(self, param, state):
        if "average" not in state:
            state["average"] = torch.zeros_like(param)  # late-state
        return state["average"].mul_(0.9).add_(param.grad)


class Rebinding(Sound):
    def direction(self, param, state):
        state["momentum"] = state["momentum"] * 0.9 + param.grad  # replaced-state
        return state["momentum"]


class Attribute(Sound):
    def prepare(self):
        self.total = self.param_groups[0]["params"][0].new_ones(())  # late-state

    def direction(self, param, state):
        return param.grad / self.total.add_(param.grad.square().sum()).sqrt()


class Counter(Sound):
    def prepare(self):
        self.calls = 0

    def direction(self, param, state):
        self.calls += 1  # python-counter
        return param.grad / math.sqrt(self.calls)  # python-state


class DistantPhase(Sound):
    def prepare(self):
        self.calls = 0

    def direction(self, param, state):
        self.calls += 1  # python-counter
        return param.grad if self.calls < 10_000 else param.grad.sign()


class PythonRandom(Sound):
    def direction(self, param, state):
        return param.grad * random.random()  # python-state


class HostNoise(Sound):
    def direction(self, param, state):
        noise = torch.randn(param.shape).to(param.device)  # host-tensor
        return param.grad + noise / 100


class Exponent(Sound):
    def prepare(self):
        self.powers = iter(np.linspace(1.1, 2, 1000))

    def direction(self, param, state):
        return param.grad * param.grad.abs().pow(next(self.powers))  # python-state recompile


class Strided(Sound):
    def direction(self, param, state):
        return param.grad + param.grad.as_strided((1,), (1,), 1)  # operation


class Mode(Sound):
    def direction(self, param, state):
        return param.grad - param.grad.flatten().mode().values  # operation


class Data(Sound):
    def direction(self, param, state):
        return param.grad + param.data / 100  # operation


class Several(Sound):
    def direction(self, param, state):
        if "average" not in state:
            state["average"] = torch.zeros_like(param)  # late-state
        average = state["average"].add_(param.grad.flatten().mode().values)  # operation
        return average / math.sqrt(param.grad.square().mean())  # host-read


class DeviceNoise(Sound):
    def direction(self, param, state):
        return param.grad + torch.randn(param.shape, device=param.device) / 100


class HostConstant(Sound):
    def direction(self, param, state):
        return param.grad * torch.tensor(0.25).sqrt().item()


class Ruled(ss.Optimizer):
    """Our machinery runs these, and must not be blamed for them."""

    def __init__(self, params, lr=0.05, **common):
        super().__init__(params, {"lr": lr}, **common)

    def slots(self, param, group):
        return [ss.Slot("momentum")]

    @staticmethod
    def rule(weight, grad, state, options):
        momentum = 0.9 * state["momentum"] + grad
        return weight - options.lr * momentum, {"momentum": momentum}


class RuleReads(Ruled):
    @staticmethod
    def rule(weight, grad, state, options):
        return weight - options.lr * grad / grad.norm().item(), {}  # host-read


class RuleTakesAMode(Ruled):
    @staticmethod
    def rule(weight, grad, state, options):
        return weight - options.lr * grad.flatten().mode().values, {}  # operation


class RuleDraws(Ruled):
    @staticmethod
    def rule(weight, grad, state, options):
        return weight - options.lr * grad * random.random(), {}  # python-state


class ScheduleReads(Ruled):
    def __init__(self, params, **common):
        super().__init__(params, self.rate, **common)

    @staticmethod
    def rate(step):
        return 0.1 / (step + 1) if step >= 0 else step  # host-read


class CollectiveReads(Ruled):
    def __init__(self, params, backend=None):
        super().__init__(params, backend=backend)
        self.ranks = backend

    def step(self, closure=None):
        total = self.ranks.all_reduce(self.param_groups[0]["params"][0].grad.sum())
        if total.isfinite():  # host-read
            super().step(closure)


class ExchangeReads(Ruled):
    def gradient_exchange(self, step):
        means = yield [ss.optimizers.Message(grad, mean=True) for grad in step.gradients()]
        return [mean / float(mean.norm()) for mean in means]  # host-read


def marks(specimen):
    """The (line, kind) pairs that a specimen's comments give."""
    lines, first = inspect.getsourcelines(specimen)
    comments = [(number, line.partition("  # ")[2]) for number, line in enumerate(lines, first)]
    return {(number, kind) for number, comment in comments for kind in comment.split()}


ALL = [Sound, *Sound.__subclasses__()]
RULED = [Ruled, *Ruled.__subclasses__()]
