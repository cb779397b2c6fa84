"""A few numbers for each tensor of a run, from which its distance to another run's follows."""

from __future__ import annotations

import functools
import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors
import safetensors.numpy
import torch
from torch import Tensor

from samestep._errors import UsageError

#: What a tensor is, in the order that a step comes to them.
Role = Literal["initial", "data", "activation", "loss", "gradient", "state", "weight", "buffer"]

_WIDTH = 127  # a prime, so that rows of any length are spread over all sums
_ROWS_AT_ONCE = 512
_FORMAT = 1


@dataclass(frozen=True)
class TensorSummary:
    """A random projection of a tensor, which keeps distances to within about a fifth.

    Attributes:
        sketch: linear in the finite elements. A tensor of up to 127 is there whole.
        infinities: a checksum of where the others are, and 0 if there is none.
        eps: that of its dtype, or 0 for integers.
    """

    role: Role
    module: str | None
    shape: tuple[int, ...]
    eps: float
    norm: float
    infinities: float
    has_nan: bool
    sketch: np.ndarray = field(repr=False)

    @property
    def scale(self) -> float:
        """What a `--tolerance` is relative to. Its floor keeps noise around zero from counting."""
        return self.norm + 0.01 * math.sqrt(math.prod(self.shape) or 1)


Summaries = dict[str, TensorSummary]  # one step's, by name


def summarize(tensor: Tensor, role: Role, module: str | None = None) -> TensorSummary:
    """Of a tensor on the host."""
    dense = tensor.detach().to_dense()
    flat = (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).reshape(-1)
    sketch, norm = _project(flat)
    infinities, has_nan = 0.0, False
    if not math.isfinite(norm):
        codes = flat.isnan() * 2 + flat.isposinf() * 3 + flat.isneginf() * 5
        sketch, norm = _project(flat.nan_to_num(0, 0, 0))
        places = torch.arange(1, len(sketch) + 1, dtype=torch.float64, device="cpu")
        infinities, has_nan = float(_project(codes)[0] @ places), bool(flat.isnan().any())
    eps = torch.finfo(flat.dtype).eps if flat.is_floating_point() else 0.0
    return TensorSummary(
        role, module, tuple(dense.shape), eps, norm, infinities, has_nan, sketch.numpy()
    )


def _project(flat: Tensor) -> tuple[Tensor, float]:
    if len(flat) <= _WIDTH:
        return flat.to(torch.float64, copy=True), float(flat.double().norm())
    sketch, squares = flat.new_zeros(_WIDTH, dtype=torch.float64), 0.0
    parts = flat.split(_WIDTH * _ROWS_AT_ONCE)
    # The weight of an element is the product of its row's, and of a sign for its place in a part.
    of_rows = _weights(len(parts) * _ROWS_AT_ONCE).view(len(parts), -1)
    for part, weights in zip(parts, of_rows, strict=True):
        wide = part.to(torch.float64, copy=True).mul_(_signs()[: len(part)])
        if short := -len(wide) % _WIDTH:
            wide = torch.nn.functional.pad(wide, (0, short))
        sketch += weights[: len(wide) // _WIDTH] @ wide.view(-1, _WIDTH)
        squares += float(wide @ wide)
    return sketch, math.sqrt(squares)


@functools.cache
def _weights(count: int) -> Tensor:
    """Near ±1, and unequal so that no two errors cancel. A hash, which every machine repeats."""
    prime, x = 2**31 - 1, torch.arange(count, device="cpu") * 48271 + 1234567
    for _ in range(3):
        x = x % prime * (x % prime) + 987654321
    x = x % prime
    return (0.9 + 0.2 * x.double() / prime) * (x % 2 * 2 - 1)


@functools.cache
def _signs() -> Tensor:
    return _weights(_WIDTH * _ROWS_AT_ONCE).sign().flip(0)


def distance(ours: TensorSummary | None, theirs: TensorSummary | None) -> float:
    """An estimate of the norm of the difference. It is infinite where that makes no sense."""
    if ours is None or theirs is None:
        only = ours or theirs
        # A missing gradient is a zero one. A port and its original may keep other state.
        return only.norm if only and only.role == "gradient" else 0.0
    same_infinities = math.isclose(ours.infinities, theirs.infinities, rel_tol=1e-9)
    if ours.shape != theirs.shape or not same_infinities:
        return math.inf
    gap = float(np.linalg.norm(ours.sketch - theirs.sketch))
    return gap if gap == gap else math.inf


def write_summaries(path: Path, about: dict[str, str], steps: list[Summaries]) -> None:
    """Store a run for another machine. `about` says what ran."""
    table = [{name: asdict(s) | {"sketch": len(s.sketch)} for name, s in x.items()} for x in steps]
    sketches = np.concatenate([summary.sketch for step in steps for summary in step.values()])
    header = {"samestep.compare": json.dumps({"format": _FORMAT, "about": about, "steps": table})}
    safetensors.numpy.save_file({"sketches": sketches}, path, header)


def read_summaries(path: Path) -> tuple[dict[str, str], list[Summaries]]:
    """What `write_summaries` was given."""
    try:
        with safetensors.safe_open(path, "np") as file:
            header = json.loads(file.metadata()["samestep.compare"])
            sketches, start = file.get_tensor("sketches"), 0
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"{path} is no whole record of a run ({error}). Copy it again from the folder that "
            "`samestep compare --record` wrote."
        ) from None
    if header["format"] > _FORMAT:
        raise UsageError(f"A later samestep recorded {path}. Upgrade this one.")
    steps: list[Summaries] = []
    for table in header["steps"]:
        steps.append({})
        for name, row in table.items():
            sketch, start = sketches[start : start + row["sketch"]], start + row["sketch"]
            steps[-1][name] = TensorSummary(
                **row | {"shape": tuple(row["shape"]), "sketch": sketch}
            )
    return header["about"], steps
