"""One small job, and the plain loop whose result every framework must reach."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import samestep as ss

STEPS, ROWS = 6, 8


class PlainLARS(torch.optim.Optimizer):
    """LARS as one writes it for a single device, sharing nothing with the library."""

    def __init__(self, params, lr, weight_decay, eta):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "eta": eta})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                trust, decay = 1.0, 0.0
                if weight.ndim > 1:
                    decay = group["weight_decay"]
                    size, slope = float(weight.norm()), float(weight.grad.norm())
                    trust = group["eta"] * size / (slope + decay * size + 1e-8)
                buffer = self.state[weight].setdefault("buffer", torch.zeros_like(weight))
                buffer.mul_(0.9).add_(weight.grad + decay * weight)
                weight -= group["lr"] * trust * buffer


def _pair(ours, theirs, **options):
    return partial(ours, **options), partial(theirs, **options)


#: Ours, and an independent implementation with the same options.
PAIRS = {
    "sgd": _pair(ss.SGD, torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    "adamw": _pair(ss.AdamW, torch.optim.AdamW, lr=0.01),
    "lars": _pair(ss.LARS, PlainLARS, lr=0.3, weight_decay=0.01, eta=0.1),
}


def ours(name, params, **more):
    return PAIRS[name][0](params, **more)


def make_model():
    """Two ranks split 7 and 3 rows unevenly, and one gets none of the last layer."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3), nn.Tanh(), nn.Linear(3, 1))


def make_batches(rank=0, ranks=1):
    """A rank's rows of each global batch."""
    points = torch.randn(STEPS, ROWS, 5, generator=torch.Generator().manual_seed(1))
    return [(x, x.sum(1, keepdim=True)) for x in points.chunk(ranks, dim=1)[rank]]


def loss_of(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)


def weights_of(model):
    return [param.detach().clone() for param in model.parameters()]


def take_steps(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()


def expected_weights(name, *, window=1, max_norm=None, scheduled=False, build=None):
    """The result of the independent optimizer, or of `build`, in float64 on whole batches."""
    model = make_model().double()
    optimizer = (build or PAIRS[name][1])(model.parameters())
    scheduler = halving(optimizer) if scheduled else None
    for index, (x, y) in enumerate(make_batches(), start=1):
        (loss_of(model, (x.double(), y.double())) / window).backward()
        if index % window == 0:
            if max_norm is not None:
                nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            optimizer.step()
            optimizer.zero_grad()
            if scheduler:
                scheduler.step()
    return weights_of(model)
