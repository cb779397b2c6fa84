"""Finds an optimizer class by its lower-case name, ours or a third party's."""

from __future__ import annotations

from importlib.metadata import entry_points

from samestep._errors import SetupError
from samestep.engine.optimizer import Optimizer

_ENTRY_POINTS = "samestep.optimizers"


def third_party_names() -> list[str]:
    """The names registered under the `samestep.optimizers` entry points."""
    return sorted({entry.name.lower() for entry in entry_points(group=_ENTRY_POINTS)})


def third_party_class(name: str) -> type[Optimizer]:
    """Import one of `third_party_names`."""
    entry = next(e for e in entry_points(group=_ENTRY_POINTS) if e.name.lower() == name)
    try:
        loaded = entry.load()
    except Exception as error:  # a broken install can raise anything
        raise SetupError(
            f"The {name} optimizer cannot be loaded ({type(error).__name__}: {error}). "
            f"Reinstall the package that has {entry.value}."
        ) from error
    if not (isinstance(loaded, type) and issubclass(loaded, Optimizer)):
        raise SetupError(f"The {name} entry point, {entry.value}, is no samestep.Optimizer.")
    return loaded
