"""Rewrites of matrix products and decompositions, and of what only the host gets right."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samestep._errors import UsageError
from samestep.utils.trees import map_tensors


def plus_product(
    product: Any, x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Any:
    """`addmv` and its relatives. Where `beta` is 0, `x` is ignored even if it is not finite."""
    if not (x.is_floating_point() or x.is_complex()):
        alpha, beta = int(alpha), int(beta)
    result = product(a, b) * alpha
    return result + (x.masked_fill(x == x, 0).masked_fill(x != x, 0) if beta == 0 else x * beta)


def scaled_addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if beta == alpha == 1:
        return NotImplemented
    return plus_product(torch.mm, x, a, b, beta=beta, alpha=alpha)


def without_addend(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """`baddbmm` onto a buffer from `torch.empty`, which may hold NaN."""
    return plus_product(torch.bmm, x, a, b, beta=0, alpha=alpha) if beta == 0 else NotImplemented


def einsum(equation: str, operands: list[Tensor], **options: Any) -> Any:
    """With an ellipsis, which XLA takes only in some equations."""
    if "." not in equation:
        return NotImplemented
    return torch.ops.aten.einsum.default.decompose(equation, operands, **options)


def matrix_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    return matrix.mm(vector.unsqueeze(1)).squeeze(1)


def summed_products(a: Tensor, b: Tensor) -> Tensor:
    return a.transpose(0, 1).flatten(1).mm(b.flatten(0, 1))


def cross(a: Tensor, b: Tensor, *, dim: int = -1) -> Any:
    if a.ndim != b.ndim or not a.shape[dim] == b.shape[dim] == 3:
        return NotImplemented
    return a.roll(2, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(2, dim)


def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    """By the older operator, which XLA has."""
    if a.is_complex():
        return NotImplemented
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of its deprecation
        solution = torch.triangular_solve(b if left else b.mT, a, upper, not left, unitriangular)[0]
    return solution if left else solution.mT


def substitution(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """`solve_triangular` by halves, in a graph that grows with the number of rows."""
    if not left:
        return substitution(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    if (rows := a.shape[-1]) <= 1:
        return b / (torch.ones_like(a) if unitriangular else a) if rows else b.clone()
    halves = slice(rows // 2), slice(rows // 2, None)
    first, second = reversed(halves) if upper else halves
    solve = partial(substitution, upper=upper, unitriangular=unitriangular)
    known = solve(a[..., first, first], b[..., first, :])
    rest = solve(a[..., second, second], b[..., second, :] - a[..., second, first] @ known)
    return torch.cat([rest, known] if upper else [known, rest], -2)


def on_the_host(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """As the vendor's own fallback would run it, and as visibly."""
    result = op(x.cpu(), *map_tensors(Tensor.cpu, args), **kwargs)
    return map_tensors(
        lambda tensor: tensor.to(x.device), tuple(result) if isinstance(result, tuple) else result
    )


def made_on_the_host(op: Any, *args: Any, device: torch.device, **options: Any) -> Tensor:
    """For a factory whose dtype XLA would ignore."""
    made: Tensor = op(*args, **options, device="cpu")
    return made.to(device)


def batch_on_the_host(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return on_the_host(op, x, *args, **kwargs) if x.ndim > 2 else NotImplemented


def magnitude(x: Tensor) -> Any:
    """XLA's `abs` of complex numbers is complex."""
    return on_the_host(torch.abs, x) if x.is_complex() else NotImplemented


def refuse_complex128(x: Tensor, *args: Any) -> Any:
    """For operators that make complex numbers of real ones."""
    if x.dtype is torch.float64:
        raise UsageError(
            "torch_xla drops the imaginary part of a complex128 tensor that goes to the host. "
            "Call `.float()` before making complex numbers, or compute them on the CPU."
        )
    return NotImplemented


def inverse(x: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    """With one `info` for each matrix, which is not 0 where it has no inverse."""
    result = torch.linalg.inv_ex(x, check_errors=check_errors).inverse
    return result, result.isfinite().logical_not().flatten(-2).any(-1).int()
