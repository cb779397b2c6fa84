"""Lists every public name, signature and flag."""

import argparse
import enum
import inspect
import re

import samestep
import samestep.backends
import samestep.optimizers
from samestep.cli import _parser

MODULES = {
    "ss": samestep,
    "ss.schedules": samestep.schedules,
    "ss.optimizers": samestep.optimizers,
    "ss.backends": samestep.backends,
    "ss.optimizers.kfac": samestep.optimizers.kfac,
}


def signature(function):
    """What callers depend on: the names, the kinds and the defaults."""
    plain = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return re.sub(r"<function .*?>", "<function>", str(inspect.Signature(plain)))


def own_classes(kind, public):
    """A class, and the bases of ours right above it that have no public name themselves."""
    for base in kind.__mro__:
        if base is not kind and (base in public or not base.__module__.startswith("samestep.")):
            return
        yield base


def members(kind, public):
    found = {}
    for base in own_classes(kind, public):
        for name, member in vars(base).items():
            if not name.startswith("_") and not _is_torchs_copy(base, member):
                found.setdefault(name, getattr(member, "__func__", member))
    return found


def _is_torchs_copy(owner, member):
    """A class's first instance makes torch copy the `step` that it inherits into it."""
    return getattr(member, "hooked", False) and member.__qualname__ != f"{owner.__name__}.step"


def describe(path, value, public):
    if isinstance(value, enum.EnumMeta):
        yield from (f"{path}.{member.name}" for member in value)
    elif inspect.isclass(value) and value.__module__.startswith("samestep."):
        yield path if issubclass(value, Exception) else path + signature(value)
        for name, member in members(value, public).items():
            yield from describe(f"{path}.{name}", member, public)
    else:
        yield path + signature(value) if inspect.isfunction(value) else path


def names():
    exported = {
        f"{prefix}.{name}": getattr(module, name)
        for prefix, module in MODULES.items()
        for name in module.__all__
    }
    public, seen = list(exported.values()), set()
    for path, value in exported.items():
        yield from [path] if id(value) in seen else describe(path, value, public)
        seen.add(id(value))


def flags():
    (commands,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions[1:]:
            yield f"samestep {command} {' '.join(action.option_strings) or action.dest.upper()}"
