"""A sharded run beside what one rank does with the mean gradient, by the unsharded path."""

import torch
from torch import nn

import samestep as ss

# No rank count from 2 to 4 divides them all, and some have fewer entries than there are ranks.
SHAPES = [(7, 5), (5,), (3, 2, 2, 3), (), (1,), (6, 4), (4, 11)]


def draw(shape, *key):
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash(key) % 2**31))


class Pair:
    """`make(params, **common)` twice over. `whole` is on the CPU, and never communicates."""

    def __init__(self, backend, make, shapes=SHAPES, dtype=torch.float32, plain=None, **common):
        first = [draw(shape, index).to(dtype) for index, shape in enumerate(shapes)]
        self.backend, self.steps = backend, 0
        self.params = list(backend.prepare(nn.ParameterList(weight.clone() for weight in first)))
        self.expected = [nn.Parameter(weight.clone()) for weight in first]
        self.sharded = make(self.params, backend=backend, shard_state=True, **common)
        self.whole = plain(self.expected) if plain else make(self.expected, **common)

    def gradient(self, index, rank):
        """On a grid, so that their mean is exact in bfloat16 too."""
        grad = draw(self.expected[index].shape, index, self.steps, rank)
        grad = (grad.clamp(-2, 2) * 4).round() * self.backend.world_size / 8
        return (grad + self.backend.world_size / 16).to(self.expected[index].dtype)

    def backward(self, skip=lambda index, rank: False):
        backend, places = self.backend, range(len(self.params))
        used = [p for p in places if self.params[p].requires_grad and not skip(p, backend.rank)]
        grads = {index: backend.tensor(self.gradient(index, backend.rank)) for index in used}
        sum((self.params[index] * grad).sum() for index, grad in grads.items()).backward()
        for index, param in enumerate(self.expected):
            ranks = [rank for rank in range(backend.world_size) if not skip(index, rank)]
            if ranks and param.requires_grad:
                mean = (
                    sum(self.gradient(index, rank).double() for rank in ranks) / backend.world_size
                )
                param.grad = mean.to(param.dtype) + (0 if param.grad is None else param.grad)
        self.steps += 1

    def step(self, count=1, between=lambda params, optimizer: None, **how):
        for _ in range(count):
            with self.backend.graph():
                self.backward(**how)
                for params, optimizer in self.both():
                    between(params, optimizer)
                    optimizer.step()
                    optimizer.zero_grad()
        return self

    def both(self):
        return (self.params, self.sharded), (self.expected, self.whole)

    def check(self):
        found = [self.backend.to_host(param) for param in self.params]
        expected = [param.detach() for param in self.expected]
        if found[0].dtype == torch.bfloat16:  # with the remainders, they are float32 again
            states = (
                optimizer.state_dict()["state"].values() for optimizer in (self.sharded, self.whole)
            )
            found, expected = (
                [weight + state["remainder"] for weight, state in zip(weights, held, strict=True)]
                for weights, held in zip((found, expected), states, strict=True)
            )
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def entries_held(optimizer):
    states = optimizer.state.values()
    return sum(slot.numel() for state in states for slot in state.values() if slot.ndim)


class Adafactor(ss.Optimizer):
    """Slots with shapes of their own, and a rule that declares nothing about itself."""

    def __init__(self, params, lr=0.1, **common):
        super().__init__(params, {"lr": lr}, **common)

    def slots(self, param, group):
        yield ss.Slot("peak", shape=())
        yield ss.Slot("start", initial="weight")
        if param.ndim == 2:
            yield ss.Slot("rows", shape=param.shape[:1], initial=torch.arange(len(param)) / 7 + 1)

    @staticmethod
    def rule(weight, grad, state, options):
        changed = {"peak": torch.maximum(state["peak"], grad.abs().max())}
        grad = grad + (weight - state["start"]) / 10
        if weight.ndim == 2:
            changed["rows"] = (state["rows"] + (grad * grad).mean(dim=1)) / 2
            grad = grad / changed["rows"].sqrt()[:, None]
        return weight - options.lr * grad / changed["peak"], changed


class Prying(ss.Optimizer):
    """A whole step that reads and writes everything by every route."""

    elementwise = True

    def __init__(self, params, lr=0.1, **common):
        super().__init__(params, {"lr": lr}, **common)

    def slots(self, param, group):
        return [ss.Slot("average"), ss.Slot("trail")]

    def apply_step(self, sets):
        params = [param for step in sets for param in step.params]
        size = sum((p.grad * p.grad).sum() + self.state[p]["average"].abs().sum() for p in params)
        for step in sets:
            step.run(step.rule, size=size.sqrt())
            steps = list(
                step.evaluate(lambda w, g, state, _: (state["average"] * w.std(correction=0), {}))
            )
            for param, state, extra in zip(step.params, step.states, steps, strict=True):
                state["trail"].view(-1)[0].add_(param.sum())
                step.commit(state, {"average": state["average"] / 2 + state["trail"] / 100})
                param.sub_(extra / 50)

    @staticmethod
    def rule(weight, grad, state, options):
        average = state["average"] + grad / options.size
        return weight - options.lr * average, {"average": average}
