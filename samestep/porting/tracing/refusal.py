"""How any stage says that it cannot follow the original."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from samestep.quirks.findings import Finding, Kind, PortabilityError
from samestep.utils.callers import NOWHERE, Site, definition_site

REWRITE = "Write it as an `ss.Optimizer`, or choose a backend that runs every step's Python."


class Refusal(BaseException):
    """Is no `Exception`, so that the original's handlers let it pass.

    A `reason` that begins in lower case follows the name of the optimizer.
    """

    def __init__(self, kind: Kind, reason: str, fix: str = REWRITE, site: Site = NOWHERE) -> None:
        super().__init__(reason)
        self.kind, self.reason, self.fix, self.site = kind, reason, fix, site


class CaptureError(PortabilityError):
    """The original's step cannot be captured. Where Python runs every step, it need not be."""


@contextlib.contextmanager
def reported(original: type) -> Iterator[None]:
    """Turns a `Refusal` into the error that users see."""
    try:
        yield
    except Refusal as refusal:
        raise as_error(refusal, original) from refusal.__cause__


def as_error(refusal: Refusal, original: type) -> CaptureError:
    site, reason = refusal.site, refusal.reason
    if site == NOWHERE:
        site = definition_site(getattr(original, "step", None))
    subject = original.__name__ if reason[0].islower() else f"In {original.__name__}:"
    return CaptureError([Finding(refusal.kind, *site, f"{subject} {reason}", refusal.fix)])
