"""Every public name and signature is a promise. `UPDATE_DOCS=1` records additions."""

import argparse
import enum
import inspect
import os
import re
from pathlib import Path

import samestep
import samestep.backends
import samestep.optimizers
from samestep.cli import _parser

PINNED = Path(__file__).with_name("public_names.txt")


def signature(function):
    """What callers depend on: the names, the kinds and the defaults."""
    plain = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return re.sub(r"<function .*?>", "<function>", str(inspect.Signature(plain)))


def is_torchs_copy(owner, member):
    """A class's first instance makes torch copy the `step` that it inherits into it."""
    return getattr(member, "hooked", False) and member.__qualname__ != f"{owner.__name__}.step"


def describe(path, value):
    if isinstance(value, enum.EnumMeta):
        yield from (f"{path}.{member.name}" for member in value)
    elif inspect.isclass(value):
        yield path if issubclass(value, Exception) else path + signature(value)
        for name, member in vars(value).items():
            if not name.startswith("_") and not is_torchs_copy(value, member):
                yield from describe(f"{path}.{name}", getattr(member, "__func__", member))
    else:
        yield path + signature(value) if inspect.isfunction(value) else path


def public_surface():
    seen = set()
    modules = {"ss": samestep}
    modules |= {
        f"ss.{name}": getattr(samestep, name) for name in ("schedules", "optimizers", "backends")
    }
    modules["ss.optimizers.kfac"] = samestep.optimizers.kfac
    for prefix, module in modules.items():
        for name in module.__all__:
            value = getattr(module, name)
            yield from (
                [f"{prefix}.{name}"] if id(value) in seen else describe(f"{prefix}.{name}", value)
            )
            seen.add(id(value))
    (commands,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions[1:]:
            yield f"samestep {command} {' '.join(action.option_strings) or action.dest.upper()}"


def test_the_public_surface_is_the_pinned_one():
    surface = sorted(public_surface())
    if os.environ.get("UPDATE_DOCS"):
        PINNED.write_text("\n".join(surface) + "\n")
    assert surface == PINNED.read_text().splitlines()
