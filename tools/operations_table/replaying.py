"""Runs a vendor's probes on `strict`, to learn their forms in this version of torch."""

from __future__ import annotations

import contextlib
import warnings
from typing import NamedTuple

import torch

from samestep.backends.strict import StrictBackend
from samestep.quirks.findings import Finding
from samestep.quirks.forms import Form
from samestep.quirks.operations import GENERAL
from tools.operations_table.asking import Answer


class Replay(NamedTuple):
    """What `strict` made of a probe.

    Attributes:
        is_explained: it breaks a rule that needs no table, such as reading a value.
        says: "refused", "unconfirmed" or "passed", by the table as it is.
    """

    verdict: str
    about: str
    forms: frozenset[Form]
    is_explained: bool
    says: str


def replay(vendor: str, answer: Answer) -> Replay | None:
    """None if this version of torch cannot make the call."""
    backend, forms = StrictBackend(vendors=[vendor]), set[Form]()
    judge = backend.inspector.tracer.operators
    judge.listener = forms.add
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sample = answer.load().sample()
        with backend.inspector.findings() as findings:
            backend.step(lambda tensors: sample.call(tensors, torch.device("cpu")))(sample.tensors)
        says = "refused" if findings else "unconfirmed" if judge.unconfirmed[vendor] else "passed"
        is_explained = not all(map(_is_from_the_table, findings))
        return Replay(answer.verdict, answer.about, frozenset(forms), is_explained, says)
    return None


def _is_from_the_table(finding: Finding) -> bool:
    is_general = finding.reason.startswith(tuple(trouble.subject for trouble in GENERAL.values()))
    return finding.kind in ("operation", "dynamic-shape") and not is_general
