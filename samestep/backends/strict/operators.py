"""Looks each operator that a step calls up in the table of what the vendors take."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from samestep.quirks import operations
from samestep.quirks.findings import VENDORS
from samestep.quirks.forms import Form, form_of, plain_name
from samestep.quirks.operations import GENERAL, Trouble
from samestep.utils.callers import Site
from samestep.utils.ops import op_info
from samestep.utils.torch_internals import in_backward
from samestep.utils.trees import tensors_in

_NOT_COMPUTED = ("alias", "detach", "lift_fresh")  # which autograd and torch add as they please
_SECOND_DERIVATIVE = "a gradient of a gradient"


class OperatorJudge:
    """Judges forward operators. Their rows cover what autograd derives from them.

    Attributes:
        unconfirmed: for each vendor, the forms that it was never given, with their first lines.
        backward_site: the line that called `backward()`. Hooks and custom gradients have their own.
        listener: is called with each form that is judged.
    """

    def __init__(self) -> None:
        self.unconfirmed: dict[str, dict[str, Site]] = {vendor: {} for vendor in VENDORS}
        self.backward_site: Site | None = None
        self.listener: Callable[[Form], object] = lambda form: None
        self._strided_views: Any = WeakIdKeyDictionary()

    def is_derived(self, site: Site) -> bool:
        """Whether autograd is making the call, by its own formula for a gradient."""
        return in_backward() and site == self.backward_site

    def troubles(
        self, op: Any, named: Mapping[str, Any], result: object, caller: str, site: Site
    ) -> list[Trouble]:
        inputs = list(tensors_in(named))
        if self.is_derived(site):
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
                self._note(_SECOND_DERIVATIVE, VENDORS, site)
            return []
        general = [
            *operations.general_troubles(op, named, inputs),
            *self._of_views(op, named, result),
        ]
        if plain_name(op) in _NOT_COMPUTED:
            return general
        form = form_of(op, named, caller)
        if caller == "one_hot":  # vendors have their own, and do not see the parts of the CPU's
            form = Form(caller, frozenset(), frozenset(), caller)
        self.listener(form)
        settled = {vendor for trouble in general for vendor in trouble.verdicts}
        for vendor in set(VENDORS) - settled:
            if subject := operations.unconfirmed(form, vendor):
                self._note(subject, [vendor], site)
        return general + [t for t in operations.troubles_of(form) if t.verdicts.keys() - settled]

    def _of_views(self, op: Any, named: Mapping[str, Any], result: object) -> list[Trouble]:
        if not isinstance(named.get("self"), Tensor):
            return []
        info, is_strided = op_info(op), named["self"] in self._strided_views
        if info.is_view and (is_strided or info.name in ("diagonal", "unfold")):
            self._strided_views.update(dict.fromkeys(tensors_in(result)))
        return [GENERAL["write"]] if is_strided and info.is_in_place else []

    def _note(self, subject: str, vendors: Sequence[str], site: Site) -> None:
        for vendor in vendors:
            self.unconfirmed[vendor].setdefault(subject, site)
