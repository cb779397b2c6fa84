"""How any stage refuses an optimizer, and how that refusal becomes the user's error."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from samestep.quirks.findings import Finding, Kind, PortabilityError
from samestep.utils.callers import NOWHERE, Site, definition_site

REWRITE = "Write it as an `ss.Optimizer`, or choose a backend that runs every step's Python."


class Refusal(BaseException):
    """Why the original cannot be captured. Not an `Exception`, so its handlers let this pass.

    The `reason` continues a sentence that begins with the original's class, and with its `method`
    where one is at fault: "RAdam.step()" and "draws random numbers."
    """

    method = ""

    def __init__(self, kind: Kind, reason: str, fix: str = REWRITE, site: Site = NOWHERE) -> None:
        super().__init__(reason)
        self.kind, self.reason, self.fix, self.site = kind, reason, fix, site


class CaptureError(PortabilityError):
    """The original's step cannot be captured. Where Python runs every step, it need not be."""


def changes_outside(what: str) -> Refusal:
    return Refusal("late-state", f"changes {what}.", "Do that in the training loop instead.")


@contextlib.contextmanager
def blaming(method: str) -> Iterator[None]:
    """Put a `Refusal` in this block down to one of the original's methods."""
    try:
        yield
    except Refusal as refusal:
        refusal.method = refusal.method or method
        raise


@contextlib.contextmanager
def reported(original: type) -> Iterator[None]:
    """Turn a `Refusal` into the error that users see."""
    try:
        yield
    except Refusal as refusal:
        raise as_error(refusal, original) from refusal.__cause__


def as_error(refusal: Refusal, original: type) -> CaptureError:
    site, subject = refusal.site, original.__name__
    if site == NOWHERE:
        site = definition_site(getattr(original, "step", None))
    if refusal.method:
        subject += f".{refusal.method}()"
    return CaptureError([Finding(refusal.kind, *site, f"{subject} {refusal.reason}", refusal.fix)])
