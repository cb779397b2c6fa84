"""`ScriptRun`, the state that all patches of one process share."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from samestep.backends.base import Backend
from samestep.backends.registry import backend_class, get_backend
from samestep.quirks.findings import Finding, Kind
from samestep.scripts.job import Rehearsal, ScriptJob
from samestep.utils.callers import NOWHERE, Site, is_user_code

INSTALLED = f"-packages{os.sep}"  # in the path of any installed package's file


class Refused(BaseException):
    """Ends the script for a finding. It is no `Exception`, which the script might ignore."""


class ScriptRun:
    """One process's run of a script.

    Attributes:
        on_cuda: the backend's device is a CUDA device.
        rehearsal: on several ranks, what one rank did. While that runs, it is being filled.
        shares: the `BatchShares` by which the ranks divide batches, unless the script does that.
        models: those that it has moved to the device, by the order in which it did.
        optimizers: those that it has built, in the same way.
        before_update, after_update: each is called with the optimizer that steps.
        open_loops: on a backend that traces once, how many loops over a loader it is in.
        lowered: how many tensors each lowered loop carries.
        prepared_layout: how many parameters each optimizer had when they were last prepared.
        asked_for_device: it has put something on "cuda".
        inside: the library itself is at work, so a loader or an optimizer is none of the script's.
        has_group: on several ranks, it has started a process group.
        first_batch: the checksum of the batch for its first update, if it has.
    """

    shares: Any = None
    rehearsal: Rehearsal | None = None
    asked_for_device = False
    inside = False
    has_group = False
    first_batch: int | None = None

    def __init__(self, job: ScriptJob, on_cuda: bool) -> None:
        self.job, self.on_cuda, self.pid = job, on_cuda, os.getpid()
        self.capabilities = backend_class(job.backend).capabilities
        self.models: list[weakref.ref[nn.Module]] = []
        self.optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self.findings: list[Finding] = []
        self.lowered: dict[Site, int] = {}
        self.before_update: list[Callable[[Any], None]] = []
        self.after_update: list[Callable[[Any], None]] = []
        self.updates = self.open_loops = 0
        self.prepared_layout: object = None
        self._is_refused = False

    @functools.cached_property
    def backend(self) -> Backend:
        """A process that the script starts may never need one."""
        return get_backend(self.job.backend)

    @property
    def is_vendors_cpu(self) -> bool:
        """Whether it is a vendor's CPU mode, which runs any Python."""
        return self.backend.evidence == "vendor-cpu"

    @property
    def is_forked(self) -> bool:
        """Whether this is a copy of the script's process, such as a loader's worker."""
        return os.getpid() != self.pid

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Be `inside` for a block."""
        outer, self.inside = self.inside, True
        try:
            yield
        finally:
            self.inside = outer

    def live_models(self) -> Iterator[tuple[int, nn.Module]]:
        return _live(self.models)

    def live_optimizers(self) -> Iterator[tuple[int, torch.optim.Optimizer]]:
        return _live(self.optimizers)

    def add_finding(self, kind: Kind, reason: str, fix: str, site: Site | None = None) -> None:
        """Refuse where nothing can be raised. `stop_if_refused` will."""
        self.keep_refusal(
            [Finding(kind, *(site or script_site()), reason, fix, (self.job.backend,))]
        )

    def keep_refusal(self, findings: list[Finding]) -> None:
        self._is_refused = True
        self.findings += findings

    def refuse(self, kind: Kind, reason: str, fix: str, site: Site | None = None) -> NoReturn:
        """End the script with a finding, by default at the line that it is on."""
        self.add_finding(kind, reason, fix, site)
        raise Refused

    def stop_if_refused(self) -> None:
        if self._is_refused:
            raise Refused


def _live(references: list[weakref.ref[Any]]) -> Iterator[tuple[int, Any]]:
    values = enumerate(reference() for reference in references)
    return ((number, value) for number, value in values if value is not None)


def params_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def script_site(error: BaseException | None = None) -> Site:
    """The script's innermost line that is running, or that `error` came through.

    A line of an installed package is given only if the script has none, as with `-m`.
    """
    frames = list(traceback.walk_stack(sys._getframe()))  # noqa: SLF001
    if error is not None:
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    sites = []
    for frame, line in frames:
        if frame.f_code.co_name == "run_as_main":  # beyond it is samestep's own command
            break
        if is_user_code(frame.f_code.co_filename):
            sites.append(Site(frame.f_code.co_filename, line or 0))
    own = (site for site in sites if INSTALLED not in site.file)
    return next(own, next(iter(sites), NOWHERE))
