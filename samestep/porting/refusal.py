"""How any stage says that it cannot follow the original."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator

from samestep.backends.findings import NOWHERE, Finding, Kind, PortabilityError, Site

REWRITE = "Write it as an `ss.Optimizer`, or use the original on an eager backend."


class Refusal(BaseException):
    """Is no `Exception`, so that no handler in the original's code can swallow it."""

    def __init__(self, kind: Kind, reason: str, fix: str = REWRITE, site: Site = NOWHERE) -> None:
        super().__init__(reason)
        self.kind, self.reason, self.fix, self.site = kind, reason, fix, site


@contextlib.contextmanager
def reported(original: type) -> Iterator[None]:
    """Turns a `Refusal` into the error that users see."""
    try:
        yield
    except Refusal as refusal:
        site = step_site(original) if refusal.site == NOWHERE else refusal.site
        finding = Finding(refusal.kind, *site, refusal.reason, refusal.fix)
        raise PortabilityError([finding]) from refusal.__cause__


def step_site(original: type) -> Site:
    """The first line of a class's `step`."""
    code = getattr(inspect.unwrap(getattr(original, "step", object)), "__code__", None)
    return NOWHERE if code is None else Site(code.co_filename, code.co_firstlineno)
