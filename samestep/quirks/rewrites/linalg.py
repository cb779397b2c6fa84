"""Rewrites of matrix decompositions, and of rare operators that only the host gets right."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from samestep.utils.trees import map_tensors


def on_the_host(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """As the vendor's own fallback would run it, and as visibly."""
    result = op(x.cpu(), *map_tensors(Tensor.cpu, args), **kwargs)
    return map_tensors(
        lambda tensor: tensor.to(x.device), tuple(result) if isinstance(result, tuple) else result
    )


def batch_on_the_host(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return on_the_host(op, x, *args, **kwargs) if x.ndim > 2 else NotImplemented


def inverse(x: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    """With one `info` for each matrix, which is not 0 where it has no inverse."""
    result = torch.linalg.inv_ex(x, check_errors=check_errors).inverse
    return result, result.isfinite().logical_not().flatten(-2).any(-1).int()
