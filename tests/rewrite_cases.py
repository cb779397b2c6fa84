"""Calls of rewritten operators that `op_db` has no sample of."""

import math

import torch
import torch.nn.functional as F

ARITHMETIC = ("add", "div", "fmod", "mul", "sub")


def masked_row(x):
    return x.masked_fill(torch.arange(6, device=x.device)[:, None] == 1, -math.inf)


def with_nans(x):
    return x.masked_fill(x > 1, math.nan)


def written(x, write):
    y = x * 1
    write(y)
    return y


def padded(mode, dims):
    return lambda x: F.pad(x[(None,) * (dims - 1)], (-1, 2) * dims, mode)


def causal_mask(x):
    return torch.ones(512, 512, dtype=torch.bfloat16, device=x.device).triu(1)


def indices(x, *shape):
    return (torch.arange(math.prod(shape), device=x.device) - 1).reshape(shape)


def norms(x):
    return torch.stack(
        [F.layer_norm(x, (6, 5)), F.group_norm(x, 2), F.batch_norm(x, None, None, training=True)]
    )


def pooled_volume(half):
    try:
        return F.avg_pool3d(half, half.shape[1:]).sum()
    except RuntimeError:  # the CPU has no kernel for half precision
        return pooled_volume(half.float()).to(half.dtype)


# Each takes a tensor of shape (4, 6, 5).
CASES = {
    "a window longer than the text": lambda x: x[:, -4095:] + x[:, -9:-7].sum(),
    "amax of everything": lambda x: x.amax() + x.amin(),
    "amax of infinities": lambda x: masked_row(x).amax(-1).detach(),
    "logsumexp of infinities": lambda x: masked_row(x).logsumexp(-1).detach(),
    "extremes of NaN": lambda x: with_nans(x).amax(-1).detach(),
    "positions of NaN": lambda x: with_nans(x).argmax(-1) * 10 + with_nans(x).argmin(-1),
    "the largest magnitude": lambda x: F.normalize(x, math.inf)
    + torch.ops.aten.norm(x, math.inf)
    + torch.ops.aten.norm(x, math.inf, dtype=torch.float32)
    + torch.ops.aten.norm(x, math.inf, [2], True, dtype=torch.float32)
    + torch.ops.aten.norm(x, math.inf, [2], True),
    "two shuffles of one shape": lambda x: torch.cat(
        [F.pixel_shuffle(x.repeat(9, 1, 1), factor).flatten() for factor in (2, 3)]
    ),
    "a write to a diagonal": lambda x: written(x, lambda y: y.diagonal(-2, 0, 1).fill_(3)),
    "a write by indices": lambda x: written(
        x, lambda y: y.__setitem__((indices(x, 2, 1), slice(None), indices(x, 3)), x[0, :, 0])
    ),
    "a long causal mask": causal_mask,
    "small logarithms": lambda x: torch.stack([(x * 1e-8).log1p(), (x * 1e-8).expm1()]) * 1e8,
    "large quotients": lambda x: torch.stack(
        [
            (large := (indices(x, 4) + 3) * 3**37 + 1) // 7,
            torch.div(-large, indices(x, 4) + 2, rounding_mode="trunc"),
            (large * 1).floor_divide_(-3),
            (large * 1).div_(5, rounding_mode="floor"),
            123456789 // (indices(x, 4) + 2),
        ]
    ),
    "quotients of floats": lambda x: x.detach() // 0.5 + torch.div(x, 2, rounding_mode="trunc"),
    "dimensions of a scalar": lambda x: (first := x[0, 0, 0]).mean(0)
    * first.all(0)
    * first.any(-1),
    "a write by a mask": lambda x: written(x, lambda y: y.index_put_((x[..., 0] > 0,), x[0, 0])),
    "adding to a scalar": lambda x: (x[0, 0, 0] * 1).index_add_(0, indices(x, 1) + 1, x[1, 1, 1]),
    "scattering in place": lambda x: written(x, lambda y: y.masked_scatter_(x > 0, x * 2)),
    "a right shift": lambda x: (indices(x, 4) + 64) >> (indices(x, 4) + 1),
    "a number among buckets": lambda x: torch.bucketize(0.5, indices(x, 4).float()),
    "bags": lambda x: torch.ops.aten.embedding_bag(x[0], indices(x, 4) + 1, indices(x, 2) + 1)[0],
    "a stable sort of a scalar": lambda x: x.sum().sort(stable=True).values,
    "a write through unfold": lambda x: written(x.detach(), lambda y: y.unfold(1, 2, 2).mul_(3)),
    "maxima with NaN": lambda x: torch.stack(
        [x.maximum(with_nans(x))[0, 0], with_nans(x).max(0).values[0], with_nans(x).min() + x[0, 0]]
    ).detach(),
    "one side of a clamp": lambda x: masked_row(x).clamp(max=1).clamp_max(0.5).detach(),
    "a median with NaN": lambda x: torch.stack(
        [(y := with_nans(x.detach())).median(0).values, y.nanmedian(0).values]
    ),
    "a stable sort with ties": lambda x: x.round().sort(stable=True, descending=True).indices,
    "ties in a scatter": lambda x: x.round().scatter_reduce(
        1, (x > 0).long(), x.ceil() + x - x.detach(), "amax"
    ),
    "counts of integers": lambda x: (x > 0).float().sum(0).histc(4, 0, 4),
    "a sum in half precision": lambda x: (x.repeat(20, 20, 1) + 3).bfloat16().sum((0, 1)).detach(),
    "a padded depthwise volume": lambda x: F.conv3d(
        x[None, :, None], x[:, :2, :1].reshape(4, 1, 1, 2, 1), padding="same", groups=4
    ),
    "pools by their private names": lambda x: torch.ops.aten._adaptive_avg_pool2d(x, (4, 3))
    + torch.ops.aten._adaptive_avg_pool3d(x[None], (1, 4, 3)),
    "bits by numbers": lambda x: torch.stack(
        [(n := indices(x, 4) - 1) << 2, n >> 1, n << (n + 2), n >> (n + 2), n & 5, n | 5, n ^ 5]
    ),
    "lists of tensors": lambda x: torch.stack(
        [
            *torch._foreach_lerp([y := x.detach() * 1], [y.sin()], 0.25),
            *torch._foreach_lerp([y], [y.sin()], [y.cos()]),
            written(y, lambda z: torch._foreach_lerp_([z], [y.sin()], 0.25)),
            written(y, lambda z: torch._foreach_lerp_([z], [y.sin()], [y.cos()])),
        ]
    ),
    "dimensions out of order": lambda x: x.sum((-1, -2)) + x.mean((2, 1)) + x.norm(dim=(2, 1)),
    "distances by default": lambda x: torch.cdist(x[0], x[1]),
    "activations in place": lambda x: F.hardswish(x * 2, True)
    + F.selu(x * 2, True)
    + (x.detach().abs() + 2).acosh_(),
    "integers among floats": lambda x: x.addcmul(n := x.long(), x, value=0.5)
    + x.addcdiv(n, x.cos() + 2, value=0.5)
    + (x > 0).asin(),
    "ties in a running maximum": lambda x: (x > 0).cummax(1).indices + x.round().cummax(1).indices,
    "a result given with out=": lambda x: torch.amax(x.detach(), out=x.new_zeros(()).detach()),
    "a spectrum": lambda x: torch.fft.rfft(x).abs(),
    "rows put back in order": lambda x: (order := x[:, 0, 0].topk(4).indices).sum()
    + x.index_copy(0, order, x).index_add(0, order, x).index_fill(0, order[:1], 2),
    "a copy that broadcasts": lambda x: torch.empty_like(x).copy_(x[0, 0]),
    "rounded integers": lambda x: x.long().floor() + x.long().ceil() + x.long().round(),
    "a floor of another dtype": lambda x: x.detach()
    .bfloat16()
    .max(t := x.new_zeros(()))
    .min(t + 1),
    "a choice of two dtypes": lambda x: torch.where(x > 0, x.long(), x),
    "half precision with wide weights": lambda x: F.layer_norm(
        x.detach().bfloat16(), (5,), x[0, 0].detach(), x[0, 1].detach()
    ),
    "means in a wider dtype": lambda x: (half := x.detach().bfloat16()).mean(dtype=torch.float32)
    + half.mean(1, dtype=torch.float32)
    + torch.linalg.vector_norm(half, dtype=torch.float32),
    "the least of infinities": lambda x: torch.linalg.vector_norm(
        masked_row(x.detach()), -math.inf, -1
    ),
    "a sign from a number": lambda x: x.copysign(-0.0),
    "a scalar squeezed": lambda x: torch.squeeze_copy(x.sum(), [0]),
    "a draw with deviations": lambda x: torch.normal(2.0, x.detach() * 0),
    "xlogy with numbers": lambda x: torch.xlogy(2, x.abs() + 1) + (x * 1).xlogy_(3) + x.xlogy(0.5),
    "long reductions in half precision": lambda x: torch.stack(
        [
            *(
                (half := (x.repeat(9, 9, 1) + 3).bfloat16()).sum(),
                half.mean(),
                half.var(),
                half.norm(),
            ),
            *(
                half.mean((0, 1))[0],
                F.mse_loss(half, half * 0),
                F.avg_pool2d(half.mT, (5, 54)).sum(),
            ),
        ]
    ).detach(),
    "rarer ones in half precision": lambda x: torch.stack(
        [
            F.cross_entropy(half := x.detach().bfloat16()[None], (x[None, 0] > 0).long()),
            pooled_volume(half),
            torch.ops.aten.norm(half, 2),
            half.sign().prod(),
        ]
    ),
    "norms far from zero": lambda x: (norms(x + 4096) - norms(x)).abs() < 0.01,
    "integers within float bounds": lambda x: (n := indices(x, 4)).clamp(min=1e-9)
    + n.clamp(0.5, 1.5)
    + n.clamp_min(0.5)
    + n.clamp_max(0.5)
    + n % 0.75,
    "integers with whole floats": lambda x: torch.stack(
        [getattr(torch.ops.aten, name).Scalar(indices(x, 4), 2.0) for name in ARITHMETIC]
    )
    + indices(x, 4) // 2.0,
    "a stack of two dtypes": lambda x: torch.stack([x, x.detach().bfloat16()]),
    "a range of doubles": lambda x: torch.linspace(0, 1, 7, dtype=torch.float64, device=x.device),
    "operands from the host": lambda x: torch.where(x > 0, x, h := torch.tensor(0.7))
    + x.clamp(max=h)
    + x.abs() ** (h + 1)
    + x.lerp(x * 2, h)
    + x.atan2(h)
    + torch.arange(9.0)[indices(x, 5) + 1].to(x.device),
    "a product onto a buffer": lambda x: torch.baddbmm(
        x.new_full((1, 1, 1), math.nan), x, x.mT, beta=0, alpha=0.125
    ),
    "an ellipsis in a trace": lambda x: torch.einsum("...ii", x[:, :5]),
    "a scale that leaves the size": lambda x: F.interpolate(x.detach()[None], scale_factor=1.1),
    "weight norm": lambda x: torch._weight_norm(x, x[:, :1, :1], 0),
    **{
        f"cropping by {mode} in {dims}": padded(mode, dims)
        for mode in ("reflect", "replicate")
        for dims in (1, 2, 3)
    },
}


def check_case(backend, name, gradients=True):
    def results(x):
        y = CASES[name](x.requires_grad_(gradients))
        grads = torch.autograd.grad(y.sin().sum(), x) if y.requires_grad else ()
        return [tensor.detach() for tensor in (y, *grads)]

    x = torch.randn(4, 6, 5, generator=torch.Generator().manual_seed(0))
    actual = [backend.to_host(tensor) for tensor in backend.step(results)(backend.tensor(x))]
    torch.testing.assert_close(
        actual, results(x), equal_nan=True, msg=lambda text: f"{name}: {text}"
    )
