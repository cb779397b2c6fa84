"""Calls that each mend rewrites, for comparing with plain torch, gradients included."""

import copy
import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from samestep.quirks.mends.table import MENDS
from samestep.quirks.rewrites.table import rewrites


def masks(x):
    rows, columns = x[:, 0, :, :1] > 0, x[:, 1, :1] > 0
    mask = rows * columns
    mask |= rows[:1]
    mask &= columns
    return x[:, 2] * mask


def or_into_a_view(x):
    mask = (x[:1] > 0).expand(len(x), -1, -1, -1)
    if torch.compiler.is_compiling() or mask.all():  # plain torch refuses it too
        mask |= x > 1
        return x * mask
    return x * (mask | (x > 1))


def rotary(x):
    with torch.autocast(x.device.type, enabled=False):
        return x @ x.mT


class Masked(nn.TransformerEncoder):
    def __init__(self):
        layer = nn.TransformerEncoderLayer(6, 2, 4, dropout=0, batch_first=True)
        super().__init__(layer, 1)

    def forward(self, x):
        indices = torch.arange(5, device=x.device)
        return super().forward(x[0], indices > indices[:, None])


class On(nn.Module):
    """`layer`, on a part of the input."""

    def __init__(self, part, layer):
        super().__init__()
        self.part, self.layer = part, layer

    def forward(self, x):
        return self.layer(x[self.part])


def sequence(layer, *args, **kwargs):
    return lambda: On((0, slice(2), slice(3)), layer(6, *args, **kwargs))


def module(kind, *args, part=..., **kwargs):
    return lambda: On(part, kind(*args, **kwargs))


def call(function, *args, **kwargs):
    return lambda: On(..., lambda x: function(x, *args, **kwargs))


def assigning(index, value):
    def assign(x):
        y = x * 2
        y[index(x)] = value(x)
        return y

    return call(assign)


def with_a_product(function):
    """On a wafer, the second operand is in half precision."""
    return call(lambda x: function(x, x @ x.new_ones(6, 6)))


def routed(x):
    rows = x[0, 0]
    (chosen,) = torch.where(rows.argmax(1) < 3)
    return rows.index_add(0, chosen, rows[chosen].sin())


GRU = partial(getattr(nn.GRU, "_orig", None) or nn.GRU)
ROW = (slice(None), slice(None), 0)

# The input has the shape (2, 4, 5, 6).
CASES = {
    "traced-branches": [
        call(lambda x: x + 1 if torch.compiler.is_compiling() or x.any() else x),
        call(lambda x: x * (1 if torch.compiler.is_compiling() else 2)),  # no shortcut
    ],
    "weight-norm": [call(lambda x: torch._weight_norm(x, x[:1, :, :1, :1], 1))],
    "repeat": [call(lambda x: x[0, 0].repeat(2, 1, 2))],
    "causal-hint": [Masked],
    "uncompiled": [call(torch.compile(lambda x: F.layer_norm(x, (6,)), backend="eager"))],
    "experts": [call(routed)],
    "checkpoint": [
        call(lambda x: checkpoint(torch.sin, x, use_reentrant=True)),
        call(lambda x: checkpoint(lambda x, by: x.sin() * by, x, by=2, use_reentrant=False)),
    ],
    "count-bools": [call(lambda x: x * (x > 0).cumsum(-1))],
    "bytes": [
        call(lambda x: x * ((x * 90).round().byte() / 255.0)),
        call(lambda x: x + (x * 50).to(torch.int8).float() + (x > 0).byte() * x),
    ],
    "masked-assignment": [
        assigning(lambda x: x[..., 0] > 0, lambda x: 0.5),
        assigning(lambda x: (slice(None), x[0, ..., 0] > 0), lambda x: 0.5),
        assigning(lambda x: (..., x[0, 0, 0] > 0), lambda x: 0),
    ],
    "indexed-assignment": [
        assigning(
            lambda x: (torch.arange(2, device=x.device), x[:, :, 0, 0].argmax(1) - 4), lambda x: 1
        ),
        assigning(lambda x: torch.arange(1, device=x.device), lambda x: x[1, 0]),
    ],
    "unfold": [
        call(lambda x: x.unfold(-2, 3, 2)),
        call(F.unfold, (2, 3), dilation=(2, 1), padding=1, stride=(1, 2)),
    ],
    "interpolate": [
        call(F.interpolate, scale_factor=2),
        call(F.interpolate, size=(3, 7)),
        call(F.interpolate, scale_factor=(1.7, 0.6), mode="bilinear"),
        call(F.interpolate, size=(8, 1), mode="bilinear", align_corners=True),
    ],
    "running-variance": [
        module(nn.BatchNorm2d, 4),
        module(nn.BatchNorm1d, 4, momentum=0.5, part=ROW),
        module(nn.InstanceNorm2d, 4, track_running_stats=True),
    ],
    "elu-gradient": [
        call(F.elu, 0.5),
        call(F.selu),
        call(lambda x: F.celu(x * 2, 0.5, inplace=True)),
    ],
    "autocast": [call(rotary)],
    "empty-cat": [call(lambda x: torch.cat([torch.tensor([], device=x.device), x], dim=-2))],
    "pad": [
        call(lambda x: F.pad(x, (2, -1, 0, 1)) * F.pad((x * 3).long(), (2, -1, 0, 1), value=-9)),
        *(call(F.pad, (1, 2, 3, 0), mode=mode) for mode in ("reflect", "replicate", "circular")),
    ],
    "bool-broadcast": [call(masks), call(or_into_a_view), call(lambda x: or_into_a_view(x[:1]))],
    "mixed-products": [
        with_a_product(lambda x, y: torch.bmm(x[0], y[0].mT)),
        with_a_product(lambda x, y: torch.einsum("abij,abkj->abik", x, y)),
        with_a_product(lambda x, y: F.scaled_dot_product_attention(x, x, y)),
    ],
    "look-up": [
        call(lambda x: x[..., [-2, 0], :]),
        call(lambda x: x[1:, (n := torch.arange(2, device=x.device))[:, None], n + 1]),
        call(lambda x: x.index_select(-1, torch.arange(3, device=x.device) // 2)),
        call(lambda x: x.flip(0, 2) + torch.flip(x, dims=[-1])),
        call(lambda x: x[..., torch.arange(4, device=x.device).view(2, 2) - 2, 1:]),
    ],
    "roll": [call(torch.roll, shifts=(-1, 6, 5), dims=(2, -1, 1)), call(torch.roll, 2, -1)],
    "extremes": [
        call(lambda x: x.clamp(max=0.5).amax((1, -1), keepdim=True)),
        call(torch.amin, dim=[0, 2]),
    ],
    "float-fill": [call(lambda x: x + torch.full((), 1, dtype=x.dtype, device=x.device))],
    "one-hot": [call(lambda x: x * F.one_hot(x.argmax(-1), 6))],
    "conv1d": [
        module(nn.ConvTranspose1d, 4, 2, 3, stride=2, padding=1, output_padding=1, part=ROW),
        module(nn.Conv1d, 4, 2, 3, stride=2, padding=1, part=ROW),
        module(nn.Conv1d, 4, 4, 2, padding="same", groups=4, part=ROW),
    ],
    "grouped-convolution": [
        module(nn.Conv2d, 4, 6, 3, stride=2, padding=1, groups=2),
        module(nn.Conv2d, 4, 8, (1, 3), stride=(2, 1), padding=(0, 2), dilation=2, groups=4),
    ],
    "adaptive-pool": [module(nn.AdaptiveAvgPool1d, size, part=0) for size in (1, 4)],
    "group-norm": [
        module(nn.GroupNorm, 2, 4),
        module(nn.InstanceNorm1d, 4, affine=True, track_running_stats=True, part=ROW),
    ],
    "activations": [
        module(nn.PReLU),
        module(nn.PReLU, 4),
        call(lambda x: F.hardsigmoid(x * 2, True)),
    ],
    "pixel-shuffle": [call(F.pixel_shuffle, 2)],
    "triangles": [call(torch.tril, -1), call(lambda x: x * (x > 0).tril(diagonal=1))],
    "recurrence": [
        sequence(nn.LSTM, 3, num_layers=2, bidirectional=True, proj_size=2),
        sequence(GRU, 3, batch_first=True),
        sequence(nn.RNN, 3, bias=False, nonlinearity="relu"),
        module(nn.LSTMCell, 6, 3, part=(0, 0)),
        module(nn.RNNCell, 6, 3, part=(0, 0)),
    ],
}


def names_for(vendor):
    """The vendor's mends that have cases here."""
    mends = [*rewrites(vendor), *(mend for mend in MENDS if vendor in mend.vendors)]
    return sorted({mend.name for mend in mends} & set(CASES))


class Cases(nn.Module):
    """Runs the cases of some mends, and gives all their outputs, gradients and buffers."""

    def __init__(self, names):
        super().__init__()
        torch.manual_seed(0)
        self.shift = nn.Parameter(torch.randn(2, 4, 5, 6))
        self.cases = nn.ModuleDict(
            {f"{name} {n}": make() for name in names for n, make in enumerate(CASES[name])}
        )

    def forward(self, x):
        found = {}
        for name, case in self.cases.items():
            outputs = torch.utils._pytree.tree_leaves(case(x + self.shift))
            sum(output.float().sin().sum() for output in outputs).backward()
            gradients = [weight.grad for weight in (self.shift, *case.parameters())]
            found[name] = [t.detach().clone() for t in (*outputs, *gradients, *case.buffers())]
            self.zero_grad()
        return found


def loader():
    return [torch.randn(2, 4, 5, 6, generator=torch.Generator().manual_seed(1))]


def run_cases(backend, names):
    """Asserts that the backend's results are plain torch's, if it gives any."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = Cases(names)
        expected, found = backend.capabilities.numbers and copy.deepcopy(model)(*loader()), {}
        step = backend.step(backend.prepare(model).__call__)
        for x in backend.batches(loader):
            backend.on_host(found.update, step(x))
    if backend.capabilities.numbers:
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    return backend.mends_used & set(names)
