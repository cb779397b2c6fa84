"""Refuses a trace that the vendor would accept, and a wafer would get wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from torch import nn

from samestep.backends.cerebras import state
from samestep.backends.cerebras.constants import HostConstants
from samestep.backends.cerebras.execution import Execution
from samestep.backends.cerebras.updates import UpdateWatch
from samestep.quirks import wafer
from samestep.quirks.findings import Finding, PortabilityError, distinct
from samestep.quirks.host_tensors import frozen_input
from samestep.utils.callers import Site, calling_site
from samestep.utils.rng import GLOBAL, snapshot


class TraceWatch:
    """The traces of one run.

    Attributes:
        captures: where they may have frozen a tensor.
    """

    def __init__(
        self, execution: Execution, modules: Collection[nn.Module], optimizers: Collection[Any]
    ) -> None:
        self._execution, self._modules, self._optimizers = execution, modules, optimizers
        self._constants: list[HostConstants] = []
        self._body = HostConstants(())
        self.captures: list[Site] = []

    def marked_step(self, step: Callable[[], Any], inputs: object) -> Any:
        """Trace `step`, whose Python never runs again."""
        # What the loop has just made on the host for this step, it will make again.
        constants = HostConstants([inputs, self._body.touched()])
        with self._tracing(inputs, constants, lambda site: True):
            result = step()
        self._constants.append(constants)
        _refuse(constants.rehearse(step, inputs))
        return result

    def require_same_constants(self) -> None:
        _refuse(found for constants in self._constants for found in constants.changed_since())

    def loop_body(
        self, batch: object, may_lose: Callable[[Site], bool]
    ) -> contextlib.AbstractContextManager[None]:
        """`may_lose` tells the lines at which an update that is not carried would matter."""
        self._body = HostConstants(batch)
        return self._tracing(batch, self._body, may_lose)

    @contextlib.contextmanager
    def _tracing(
        self, inputs: object, constants: HostConstants, may_lose: Callable[[Site], bool]
    ) -> Iterator[None]:
        vendor = state.vendor_backend()
        models = list(vendor._compiled_models)  # noqa: SLF001
        weights = list(wafer.carried_by(self._modules, self._optimizers))
        watch = UpdateWatch([inputs, vendor.state_dict() | {"model": None}])
        finder = state.StateFinder(self._execution.batch)
        before = snapshot(GLOBAL[1:])  # Python's and numpy's, whose draws no mode sees
        with wafer.watching_calls(models, finder.before_forward), finder, constants, watch:
            yield
        constants.end_step()
        held = vendor.state_dict() | {"detached_stateful": list(state.library_owned.keys())}
        lost = map(wafer.lost_update, filter(may_lose, watch.lost([held, weights])))
        _refuse([*lost, *map(frozen_input, constants.refused)])
        if snapshot(GLOBAL[1:]) != before:
            uploads = list(map(frozen_input, constants.values))  # which have a line
            _refuse(uploads or [wafer.frozen_draw(calling_site())])
        self.captures += watch.constants([weights, vendor.state_dict()])


def _refuse(findings: Iterable[Finding]) -> None:
    if found := distinct(findings):
        raise PortabilityError(found)
