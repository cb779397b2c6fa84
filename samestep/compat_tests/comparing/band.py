"""How far apart two runs may be: as far as rounding moves each tensor, or a given tolerance."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple, get_args

from samestep.compat_tests.comparing.summaries import Role, Summaries, TensorSummary, distance

_SAFETY = 4  # times the furthest that a perturbed run has been from the float64 one
_WIDE = 1e-3  # of a typical gradient. A band beyond this could hide a fault.


class Gap(NamedTuple):
    """One tensor's distance between two runs, in one step from 1."""

    step: int
    name: str
    summary: TensorSummary
    distance: float
    allowed: float

    @property
    def share(self) -> float:
        if self.distance == 0 or self.allowed == math.inf:
            return 0.0
        return self.distance / self.allowed if self.allowed else math.inf


class Band:
    """With neither a tolerance nor runs, it allows a few roundings of each tensor.

    Attributes:
        exact: the float64 run.
    """

    def __init__(self, tolerance: float | None = None) -> None:
        self.tolerance = tolerance
        self.exact: list[Summaries] = []
        self._spreads: dict[tuple[int, str], float] = {}

    def widen(self, perturbed: list[Summaries]) -> None:
        """Take in another run that only rounds differently."""
        furthest: dict[str, float] = {}  # so far, since one draw of a small tensor may fall short
        for step, (ours, exact) in enumerate(zip(perturbed, self.exact, strict=False), 1):
            for name, summary in exact.items():
                furthest[name] = max(furthest.get(name, 0), distance(ours.get(name), summary))
                self._spreads[step, name] = max(self._spreads.get((step, name), 0), furthest[name])

    def allowed(self, step: int, name: str, summary: TensorSummary) -> float:
        if self.tolerance is not None:
            return self.tolerance * summary.scale
        if summary.role == "initial":
            return 0.0
        # The perturbed runs round their updates alike, and a backend need not.
        roundings = math.sqrt(step) if summary.role == "weight" else 4 * math.sqrt(step)
        spread = self._spreads.get((step, name), 0)
        return max(_SAFETY * spread, roundings * summary.eps * summary.norm)

    def gaps(self, ours: list[Summaries], theirs: list[Summaries]) -> Iterator[Gap]:
        """In the order that training comes to the tensors."""
        for step, (own, other) in enumerate(zip(ours, theirs, strict=False), 1):
            both = own | other
            for role in get_args(Role):
                names = [name for name, summary in both.items() if summary.role == role]
                for name in reversed(names) if role == "gradient" else names:
                    apart = distance(own.get(name), other.get(name))
                    yield Gap(step, name, both[name], apart, self.allowed(step, name, both[name]))

    def first_outside(self, ours: list[Summaries], theirs: list[Summaries]) -> Gap | None:
        return next((gap for gap in self.gaps(ours, theirs) if gap.share > 1), None)

    def wide_steps(self, run: list[Summaries]) -> set[int]:
        """Those in which staying inside says little, as in 16 bits or after a sign has flipped."""
        if self.tolerance is not None:
            return set()
        wide = set()
        for step, summaries in enumerate(run, 1):
            gradients = ((n, s) for n, s in summaries.items() if s.role == "gradient" and s.norm)
            widths = [self.allowed(step, name, s) / s.norm for name, s in gradients]
            if not widths or statistics.median(widths) > _WIDE:
                wide.add(step)
        return wide
