"""Mixtures of experts as libraries write them, and misuses of their rows, beside plain torch."""

import copy
import itertools
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import samestep as ss
from samestep.quirks.mends.experts.grouped import grouped_mm

TOKENS, WIDTH, EXPERTS, TOP = 5, 4, 6, 2


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Parameter(torch.randn(WIDTH, WIDTH))

    def forward(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, dim=1)
        return F.dropout(F.silu(gate) * value, 0.0) @ self.down.T


class Mixture(nn.Module):
    """The batch says which experts are barred, so that some are idle in each step."""

    def __init__(self, route):
        super().__init__()
        torch.manual_seed(0)
        self.route, self.embed = route, nn.Linear(WIDTH, WIDTH)
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(Expert() for _ in range(EXPERTS))
        self.register_buffer("load", torch.zeros(EXPERTS))

    def forward(self, batch):
        x = self.embed(batch[0])
        weights, chosen = (self.router(x) + batch[1]).softmax(-1).topk(TOP)
        return self.route(self, x, weights, chosen).sin().sum()


def by_busy_experts(model, x, weights, chosen, use=lambda model, e, rows: model.experts[e](rows)):
    output, masks = torch.zeros_like(x), F.one_hot(chosen, EXPERTS).permute(2, 1, 0)
    for expert in (masks.sum((1, 2)) > 0).nonzero():
        slots, tokens = torch.where(masks[expert].squeeze(0))
        rows = use(model, expert, x[None, tokens].reshape(-1, WIDTH))
        output.index_add_(0, tokens, rows * weights[tokens, slots, None])
    return output


def by_pairs(model, x, weights, chosen, use=lambda expert, rows: expert(rows)):
    output = torch.zeros_like(x)
    for number, expert in enumerate(model.experts):
        tokens, slots = torch.where(chosen == number)
        output[tokens] += weights[tokens, slots].unsqueeze(1) * use(expert, x[tokens])
    return output


def by_one_mask(model, x, weights, chosen):
    output, gates = torch.zeros_like(x), x.new_zeros(TOKENS, EXPERTS).scatter(1, chosen, weights)
    for number, expert in enumerate(model.experts):
        mask = gates[:, number] > 0
        output[mask] += expert(x[mask]) * gates[mask, number][:, None]
    return output


def by_two_masks(model, x, weights, chosen):
    x, chosen = torch.cat([x] * TOP), chosen.T.flatten()
    output = torch.zeros_like(x)
    for number, expert in enumerate(model.experts):
        output[chosen == number] = expert(x[chosen == number])
    return (output.view(TOP, TOKENS, WIDTH) * weights.T[..., None]).sum(0)


def by_flat_places(model, x, weights, chosen):
    output = torch.zeros_like(x)
    for number, expert in enumerate(model.experts):
        places = (chosen.flatten() == number).nonzero().squeeze(1)
        rows = expert(x.index_select(0, places // TOP)) * weights.reshape(-1, 1)[places]
        output = output.index_add(0, places // TOP, rows)
    return output


def by_groups(model, x, weights, chosen):
    """As transformers 5 does. The mend's own function serves plain torch too, on any version."""
    experts, order = chosen.flatten().sort()
    ends = torch.histc(experts.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
    rows = grouped_mm(x[order // TOP], torch.stack([e.down for e in model.experts]), ends)
    rows = torch.empty_like(rows).index_copy_(0, order, rows)
    return (rows.view(TOKENS, TOP, WIDTH) * weights[..., None]).sum(1)


def checkpointed(reentrant, model, *inputs):
    return checkpoint(partial(by_busy_experts, model), *inputs, use_reentrant=reentrant)


def each_expert_checkpointed(model, x, weights, chosen):
    output = torch.zeros_like(x)
    for number, expert in enumerate(model.experts):
        mask = chosen[:, 0] == number
        output[mask] = checkpoint(expert, x[mask], use_reentrant=False)
    return output * weights[:, :1]


def poisoned(model, x, weights, chosen):
    """Each expert gives NaN for the tokens of the others, and 0 / 0 for a row of zeros or ones."""
    output = torch.zeros_like(x)
    for number, expert in enumerate(model.experts):
        tokens, slots = torch.where(chosen == number)
        own = (chosen == number).float().sum(1, keepdim=True)
        rows = (x + (2 * own - 1).sqrt())[tokens]
        rows = expert(rows / (rows - rows.mean(1, keepdim=True)).square().sum(1, keepdim=True))
        output.index_add_(0, tokens, rows.sin() / weights[tokens, slots, None])
    return output / 10


#: These need nothing of the host.
STATIC = {
    "busy experts": by_busy_experts,
    "pairs": by_pairs,
    "one mask": by_one_mask,
    "two masks": by_two_masks,
    "flat places": by_flat_places,
    "checkpointed": partial(checkpointed, False),
    "reentrant": partial(checkpointed, True),
    "each expert checkpointed": each_expert_checkpointed,
    "poisoned": poisoned,
}


def through_a_view(expert, rows):
    rows[:, :2].mul_(2)
    return expert(rows)


def with_a_hook(expert, rows):
    rows.register_hook(lambda grad: grad - grad.mean())
    return expert(rows)


def counting_load(model, expert, rows):
    model.load.add_(1)
    return model.experts[expert](rows)


def enumerated(model, x, weights, chosen):
    for place, expert in enumerate(F.one_hot(chosen, EXPERTS).sum((0, 1)).nonzero()):
        x = x + place * model.experts[expert](x)
    return x


def in_pairs(use):
    return partial(by_pairs, use=use)


#: Padding would change these. They are right where the host may read, and refused elsewhere.
DYNAMIC = {
    "mean": in_pairs(lambda expert, rows: expert(rows - rows.mean(0))),
    "softmax": in_pairs(lambda expert, rows: expert(rows).softmax(0)),
    "length": in_pairs(lambda expert, rows: expert(rows) / max(len(rows), 1)),
    "shape": in_pairs(lambda expert, rows: expert(rows) * rows.shape[0]),
    "capacity": in_pairs(lambda expert, rows: torch.cat([expert(rows[:1]), rows[1:]])),
    "attention": in_pairs(lambda expert, rows: rows @ rows.T @ expert(rows)),
    "view": in_pairs(through_a_view),
    "hook": in_pairs(with_a_hook),
    "custom function": in_pairs(lambda expert, rows: Doubled.apply(expert(rows))),
    "mean in a turn": partial(
        by_busy_experts, use=lambda model, e, rows: model.experts[e](rows - rows.mean(0))
    ),
    "write in a turn": partial(by_busy_experts, use=counting_load),
    "enumerated": enumerated,
}


def counted(model, x, weights, chosen):
    output, count = torch.zeros_like(x), 0
    for expert in F.one_hot(chosen, EXPERTS).sum((0, 1)).nonzero():
        tokens, _ = torch.where(chosen == expert)
        output.index_add_(0, tokens, model.experts[expert](x[tokens]))
        count += 1
    return output / count


def chained(model, x, weights, chosen):
    for expert in F.one_hot(chosen, EXPERTS).sum((0, 1)).nonzero():
        x = model.experts[expert](x)
    return x


def left_early(model, x, weights, chosen):
    output = x.clone()
    for expert in F.one_hot(chosen, EXPERTS).sum((0, 1)).nonzero():
        tokens, _ = torch.where(chosen == expert)
        output.index_add_(0, tokens, model.experts[expert](x[tokens]))
        break
    return output


def listed(model, x, weights, chosen):
    return x * len([int(e) for e in F.one_hot(chosen, EXPERTS).sum((0, 1)).nonzero()])


#: An idle expert's turn has done harm by the time that these show, so every backend raises.
SPOILED = {"counted": counted, "chained": chained, "left early": left_early, "listed": listed}
ROUTES = STATIC | DYNAMIC | SPOILED | {"groups": by_groups}


def batches(barred=((0, 1), (1, 5), (0, 2), (3, 4))):
    generator = torch.Generator().manual_seed(1)
    bars = (torch.zeros(TOKENS, EXPERTS).index_fill(1, torch.tensor(b), -1e4) for b in barred)
    return [(torch.randn(TOKENS, WIDTH, generator=generator), bar) for bar in bars]


OPTIONS = {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.5}  # these would move an idle expert


def in_plain_torch(model, data, passes=1, make=None):
    model = copy.deepcopy(model)
    optimizer = (make or partial(torch.optim.SGD, **OPTIONS))(model.parameters())
    for number, batch in enumerate(data, 1):
        (model(batch) / passes).backward()
        if number % passes == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def train(backend, model, data, make=None, marked=True, **options):
    model = backend.prepare(model)
    make = make or partial(ss.SGD, **OPTIONS, backend=backend)
    optimizer = make(model.parameters())

    def step(batch):
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    step = backend.step(step) if marked else step
    for batch in backend.batches(data, **options):
        step(batch)
    return model


def assert_same(backend, model, expected):
    found = {name: backend.to_host(value) for name, value in model.state_dict().items()}
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def check(backend, name, steps=3, marked=True):
    """Train with that route, and compare with torch if the backend gives numbers."""
    model, data = Mixture(ROUTES[name]), batches()[:steps]
    expected = in_plain_torch(model, data) if backend.capabilities.numbers else None
    model = train(backend, model, data, marked=marked)
    if expected is not None:
        assert_same(backend, model, expected)


def refusal(backend, name):
    """The kinds of finding that refuse that route."""
    try:
        check(backend, name, steps=1)
    except ss.PortabilityError as error:
        assert {finding.file for finding in error.findings} == {__file__}, error
        return {finding.kind for finding in error.findings}
    return set()


def grouped_by_hand(x, weight, ends):
    spans = itertools.pairwise([0, *ends])
    products = [x[start:end] @ matrix for (start, end), matrix in zip(spans, weight, strict=True)]
    return F.pad(torch.cat(products), (0, 0, 0, len(x) - ends[-1]))
