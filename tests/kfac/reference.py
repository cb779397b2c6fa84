"""K-FAC in plain float64, sharing nothing with the library, and models to try it on."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import samestep as ss

SPECTRA = ("spread", "one small", "one large")


def patches(conv, images):
    """Each patch as a row, by asking torch's own convolution to copy out every tap."""
    taps = conv.weight[0].numel()
    picker = copy.deepcopy(conv).double()
    picker.weight = nn.Parameter(torch.eye(taps).double().view(taps, *conv.weight.shape[1:]))
    picker.bias = None
    return picker.forward(images.double()).detach().movedim(-3, -1).reshape(-1, taps)


def estimates(module, inputs, output_grad):
    """Â and Ĝ for one call of a layer."""
    if isinstance(module, nn.Conv2d):
        x, y = patches(module, inputs), output_grad.movedim(-3, -1)
        positions = output_grad.shape[-2:].numel()
    else:
        x, y, positions = inputs.reshape(-1, inputs.shape[-1]), output_grad, 1
    x, y = x.double(), y.reshape(len(x), -1).double()
    if module.bias is not None:
        x = F.pad(x, (0, 1), value=1)
    return x.T @ x / (len(x) * positions**2), y.T @ y / (len(x) * positions**2)


def from_identity(estimate, decay):
    return decay * torch.eye(len(estimate)).double() + (1 - decay) * estimate


def solve(a, g, gradient, damping, eigen=True):
    """P, from the whole Kronecker product."""
    a, g = a.double(), g.double()
    if eigen:
        curvature = torch.kron(g, a) + damping * torch.eye(len(a) * len(g)).double()
    else:
        curvature = torch.kron(g + damping * torch.eye(len(g)), a + damping * torch.eye(len(a)))
    return torch.linalg.solve(curvature, gradient.double().flatten()).view(gradient.shape)


def conditioned(side, condition, spectrum):
    """A float32 matrix whose eigenvalues run from 1 down to 1/`condition`."""
    random = torch.Generator().manual_seed(side)
    basis = torch.linalg.qr(torch.randn(side, side, generator=random).double())[0]
    values = torch.logspace(0, 1, side, base=1 / condition).double()
    if spectrum != "spread":
        values[1:-1] = values[0 if spectrum == "one small" else -1]
    matrix = (basis * values @ basis.T).float()
    return (matrix + matrix.T) / 2


def gradient_matrix(module):
    parts = [module.weight.grad.flatten(1)]
    return torch.cat(parts if module.bias is None else [*parts, module.bias.grad[:, None]], 1)


def gradients(model):
    return {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


def mixed_net():
    """Factors of odd and even sides, a side of 1, and layers that share a shape."""
    torch.manual_seed(0)
    twins = [part for _ in range(3) for part in (nn.Linear(6, 6), nn.Tanh())]
    return nn.Sequential(
        nn.Unflatten(1, (1, 2, 2)),
        nn.Conv2d(1, 1, 2, padding=1),
        nn.Flatten(),
        nn.LayerNorm(9),
        nn.Linear(9, 6, bias=False),
        *twins,
        nn.Linear(6, 3),
    )


def batch(seed, rows=8):
    random = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 4, generator=random), torch.randint(3, (rows,), generator=random)


def backward(model, seed, input_scale=1.0):
    x, y = (part.to(next(model.parameters()).device) for part in batch(seed))
    F.cross_entropy(model(x * input_scale), y).backward()


def take_steps(model, optimizers, seeds):
    for seed in seeds:
        backward(model, seed)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()


def weights(model):
    return {name: param.detach().cpu().clone() for name, param in model.named_parameters()}


def one_worker(windows, **options):
    """`mixed_net` after one step for each list of seeds, with its gradients averaged."""
    model = mixed_net()
    kfac = ss.KFAC(model, backend=ss.Backend(), **options)
    sgd = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for seeds in windows:
        for seed in seeds:
            backward(model, seed)
        for param in model.parameters():
            param.grad /= len(seeds)
        kfac.step()
        sgd.step()
        sgd.zero_grad()
    return weights(model), kfac


def assert_close(ours, expected, atol=1e-6):
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=atol, check_dtype=False)
