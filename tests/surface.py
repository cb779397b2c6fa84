"""The public modules, signatures and flags of today's code."""

import argparse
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
    "ss.optimizers.kfac": samestep.optimizers.kfac,
    "ss.backends": samestep.backends,
}


def signature(owner, name):
    """What callers of a module's or a class's member depend on: names, kinds and defaults."""
    parameters = list(inspect.signature(getattr(owner, name)).parameters.values())
    if inspect.isclass(owner) and inspect.isfunction(inspect.getattr_static(owner, name)):
        del parameters[0]  # self
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return re.sub(r"<function .*? at \w+>", "<function>", str(inspect.Signature(plain)))


def flags():
    """The arguments of each command."""
    (commands,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        command: [" ".join(a.option_strings) or a.dest.upper() for a in parser._actions[1:]]
        for command, parser in commands.choices.items()
    }
