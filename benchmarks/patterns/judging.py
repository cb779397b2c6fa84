"""Runs a pattern, and says what came of it."""

import inspect
import warnings
from typing import Any, NamedTuple

import torch

import samestep as ss
from benchmarks.patterns.kit import PATTERNS


class Outcome(NamedTuple):
    """`verdict` is "passes", "refused" (by a line of the patterns), or what went wrong."""

    verdict: str
    detail: Any


def is_sound(name):
    return "# refused" not in inspect.getsource(PATTERNS[name])


def outcome(backend, name, weights=True):
    """With "passes" come the numbers that the pattern returned, and with "refused" its lines."""
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler|Seems like")
            return Outcome("passes", numbers(PATTERNS[name](backend), backend, weights))
    except ss.ValueNeeded:
        return Outcome("passes", None)
    except ss.PortabilityError as error:
        is_named = all(finding.line for finding in error.findings)
        return Outcome("refused" if is_named else "no line", [f.code for f in error.findings])
    except Exception as error:
        return Outcome("crashes", f"{type(error).__name__}: {str(error)[:200]}")


def numbers(value, backend, weights):
    if hasattr(value, "state_dict"):
        value = value.state_dict() if weights else []
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [number for item in value for number in numbers(item, backend, weights)]
    if isinstance(value, torch.Tensor):
        return backend.to_host(value).flatten().tolist()
    return [value] if isinstance(value, int | float) else []
