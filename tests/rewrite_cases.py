"""What exercises the rewrites: entries of `op_db`, and calls that it has no sample of."""

import math

import torch
import torch.nn.functional as F

_FUNCTIONAL = """
adaptive_avg_pool2d adaptive_avg_pool3d avg_pool2d avg_pool3d batch_norm binary_cross_entropy celu
conv2d conv_transpose2d elu embedding_bag glu grid_sample huber_loss instance_norm
interpolate.bicubic max_pool2d max_pool3d nll_loss pdist pixel_shuffle smooth_l1_loss
"""
_OTHERS = """
__getitem__ _chunk_cat _native_batch_norm_legit addmm all amax amin any argmax argmin argsort
as_strided_scatter bitwise_and bitwise_not bitwise_or bitwise_xor bucketize cdist clamp_max
clamp_min count_nonzero cummax cumprod cumsum diag_embed diagonal diagonal_copy diagonal_scatter
expm1 exponential gather index_add index_copy index_fill index_put index_select linalg.inv_ex
linalg.svdvals linalg.vector_norm log1p log_softmax logsumexp masked_scatter
max.reduction_with_dim mean min.reduction_with_dim mv nan_to_num norm norm.inf prod repeat rsub
scatter scatter_add scatter_reduce.amax scatter_reduce.mean scatter_reduce.sum searchsorted
softmax sort squeeze sum topk tril triu
"""
OPERATORS = [*(f"nn.functional.{name}" for name in _FUNCTIONAL.split()), *_OTHERS.split()]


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
