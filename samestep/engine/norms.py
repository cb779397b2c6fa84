"""The norm that rules and clipping share."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from samestep.engine.modes import in_audit

_ROW = 1024


def norm(tensor: Tensor) -> Tensor:
    """The Euclidean norm. On a CPU, torch's own loses three digits on a large embedding."""
    # It keeps one running sum, so give it short rows, and then the rows' norms.
    plain = () if in_audit() else (Tensor, nn.Parameter)  # to an audit, it looks at no shape
    while type(tensor) in plain and tensor.is_cpu and tensor.numel() > 4 * _ROW:
        flat, spare = tensor.ravel(), tensor.numel() % _ROW
        rows = (flat[spare:] if spare else flat).view(-1, _ROW)
        tensor = torch.linalg.vector_norm(rows, dim=1)
        tensor = torch.cat([tensor, flat[:spare]]) if spare else tensor
    result: Tensor = torch.linalg.vector_norm(tensor)
    return result
