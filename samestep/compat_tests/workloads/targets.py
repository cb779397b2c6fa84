"""Imports what a user names as `file.py:name` or `module:name`."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from samestep._errors import UsageError
from samestep.utils.callers import raising_site


def load(target: str) -> Any:
    """The object that `target` names."""
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise UsageError(f"{target!r} must have the form file.py:name or module:name.")
    is_file = source.endswith(".py") or "/" in source
    if is_file and not Path(source).is_file():
        raise UsageError(f"There is no file {source}.")
    try:
        module = _run_file(Path(source).resolve()) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:  # it runs the user's code
        raise UsageError(f"{source} cannot be imported: {explain(error)}") from error
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", "") == module.__name__
        ]
        choices = f", but defines: {', '.join(own)}" if own else ""
        raise UsageError(f"{source} has no {name}{choices}.") from None


def load_optimizer(target: str) -> Any:
    """The optimizer class that `target` names."""
    cls = load(target)
    if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
        raise UsageError(f"{target} is not a subclass of torch.optim.Optimizer.")
    return cls


def _run_file(path: Path) -> ModuleType:
    name = path.stem
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name = f"_samestep_target_{name}"  # a file called random.py must not replace the module
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for its neighbours
    spec.loader.exec_module(module)
    return module


def explain(error: BaseException) -> str:
    """An error in the user's code, in one line, with its file and line number."""
    file, line = raising_site(error)
    ours = line == 0 or file.startswith(str(Path(__file__).parent))
    site = "" if ours else f" ({file}:{line})"
    return f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}{site}."
