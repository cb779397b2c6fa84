"""K-FAC's eigen and inverse methods, which apply the inverse of a damped Kronecker product."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from samestep.optimizers.kfac.symmetric import identity_like, pack, triangle_size, unpack

Parts = dict[str, Tensor]


class Method:
    """Decomposes factors, and preconditions with the parts.

    A layer's decomposition holds each part under the factor's name, as in "A_inverse",
    and "damping", which is γ as it was when the factors were decomposed.
    """

    def of_identity(self, side: int, damping: float) -> Parts:
        """The parts of an identity factor, on the host."""
        raise NotImplementedError

    def decompose(self, factor: Tensor, damping: Tensor) -> Parts:
        """The parts of `factor`. Where it cannot be decomposed, they are not all finite."""
        raise NotImplementedError

    def precondition(self, gradient: Tensor, decomposition: Mapping[str, Tensor]) -> Tensor:
        """P, from D."""
        raise NotImplementedError

    def shapes(self, side: int) -> dict[str, tuple[int, ...]]:
        """The shape of each part."""
        raise NotImplementedError

    def message_size(self, side: int) -> int:
        """The length of `to_message`'s result."""
        raise NotImplementedError

    def to_message(self, parts: Parts) -> Tensor:
        """The parts as one vector, to send."""
        raise NotImplementedError

    def from_message(self, message: Tensor, side: int) -> Parts:
        """Undo `to_message`."""
        raise NotImplementedError


class Eigen(Method):
    """P = V[(VᵀDU) ⊘ (baᵀ + γ)]Uᵀ, where A = U·diag(a)·Uᵀ and G = V·diag(b)·Vᵀ."""

    def of_identity(self, side: int, damping: float) -> Parts:
        return {"vectors": torch.eye(side), "values": torch.ones(side)}

    def decompose(self, factor: Tensor, damping: Tensor) -> Parts:
        try:
            values, vectors = torch.linalg.eigh(factor)
        except torch.linalg.LinAlgError:
            vectors = torch.full_like(factor, torch.nan)
            values = vectors[0]
        return {"vectors": vectors, "values": values.clamp(min=0)}

    def precondition(self, gradient: Tensor, decomposition: Mapping[str, Tensor]) -> Tensor:
        u, v = decomposition["A_vectors"], decomposition["G_vectors"]
        spectrum = decomposition["G_values"][:, None] * decomposition["A_values"]
        return v @ (v.T @ gradient @ u / (spectrum + decomposition["damping"])) @ u.T

    def shapes(self, side: int) -> dict[str, tuple[int, ...]]:
        return {"vectors": (side, side), "values": (side,)}

    def message_size(self, side: int) -> int:
        return side * side + side

    def to_message(self, parts: Parts) -> Tensor:
        return torch.cat([parts["vectors"].reshape(-1), parts["values"]])

    def from_message(self, message: Tensor, side: int) -> Parts:
        return {"vectors": message[:-side].view(side, side), "values": message[-side:]}


class Inverse(Method):
    """P = (G + γI)⁻¹ D (A + γI)⁻¹."""

    def __init__(self, *, matmuls_only: bool) -> None:
        self.matmuls_only = matmuls_only

    def of_identity(self, side: int, damping: float) -> Parts:
        return {"inverse": torch.eye(side) / (1 + damping)}

    def decompose(self, factor: Tensor, damping: Tensor) -> Parts:
        identity = identity_like(factor)
        damped = factor + damping * identity
        inverse = newton_schulz(damped) if self.matmuls_only else torch.linalg.inv_ex(damped)[0]
        # Rounding can make a matrix singular, and its "inverse" is then finite but meaningless.
        # With a residual below 1, the result is at least positive definite.
        residual = torch.linalg.vector_norm(damped @ inverse - identity)
        spoiled = torch.full_like(inverse, torch.nan)
        return {"inverse": torch.where(residual < 0.9, (inverse + inverse.T) / 2, spoiled)}

    def precondition(self, gradient: Tensor, decomposition: Mapping[str, Tensor]) -> Tensor:
        return decomposition["G_inverse"] @ gradient @ decomposition["A_inverse"]

    def shapes(self, side: int) -> dict[str, tuple[int, ...]]:
        return {"inverse": (side, side)}

    def message_size(self, side: int) -> int:
        return triangle_size(side)

    def to_message(self, parts: Parts) -> Tensor:
        return pack(parts["inverse"])

    def from_message(self, message: Tensor, side: int) -> Parts:
        return {"inverse": unpack(message, side)}


def _newton_schulz_folds(smallest: float) -> list[float]:
    """The coefficient of each round that takes eigenvalues from [`smallest`, 1] to 1."""
    folds = []
    while 1 - smallest > 1e-7:
        # The best fold, 1 + smallest, would send the largest eigenvalue so near to 0 that
        # rounding could make it negative, and the iteration would diverge.
        fold = 1 + max(smallest, 0.05)
        smallest = 4 * smallest * (fold - smallest) / fold**2
        folds.append(fold)
    return folds


_FOLDS = _newton_schulz_folds(smallest=1e-7)  # float32 resolves nothing smaller


def newton_schulz(matrix: Tensor) -> Tensor:
    """The inverse X of a positive definite M, in a fixed number of matmuls.

    Each round maps the eigenvalues t of MX to 4t(c − t)/c². That multiplies the small ones
    by nearly 4, where the textbook t(2 − t) doubles them: Pan and Schreiber, "An improved
    Newton iteration for the generalized inverse of a matrix, with applications" (1991).
    """
    inverse = identity_like(matrix) / torch.linalg.vector_norm(matrix)
    for fold in _FOLDS:
        inverse = (inverse * fold - inverse @ (matrix @ inverse)) * (4 / fold**2)
    return inverse
