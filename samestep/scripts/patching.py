"""Replaces functions for the rest of the process, in modules that are imported now or later."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from samestep.scripts.state import ScriptRun


class When(NamedTuple):
    """The runs that a patch is for, in words and as a test."""

    words: str
    holds: Callable[[ScriptRun], bool]


class Patch(NamedTuple):
    """One row of the manual's table.

    Attributes:
        subject: what is patched, as the manual names it.
        handlers: by paths such as "torch:Tensor.to". Each takes the run, the original function
            and the call's arguments. A path that this version of a package lacks is passed over.
        setups: each takes the run, and changes something other than a function.
    """

    subject: str
    when: When
    effect: str
    handlers: dict[str, Callable[..., Any]]
    setups: Sequence[Callable[[ScriptRun], object]] = ()


def install(run: ScriptRun, patches: Iterable[Patch]) -> None:
    """Apply the patches that are for this run. No module is imported for them."""
    hook = _ImportHook()
    sys.meta_path.insert(0, hook)
    for patch in (patch for patch in patches if patch.when.holds(run)):
        for setup in patch.setups:
            setup(run)
        for path, handler in patch.handlers.items():
            module, _, name = path.partition(":")
            hook.once_imported(module, functools.partial(_replace, run, name, handler))


def _replace(run: ScriptRun, path: str, handler: Callable[..., Any], module: ModuleType) -> None:
    *owners, name = path.split(".")
    owner: Any = module
    for inner in owners:
        owner = getattr(owner, inner, None)
    if owner is None or (original := getattr(owner, name, None)) is None:
        return

    def handle(args: Any, kwargs: Any) -> Any:
        return handler(run, original, *args, **kwargs)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return handle(args, kwargs)  # a port guards this frame's variables, so `run` is not one

    patched.__module__, patched.__qualname__ = module.__name__, path  # how pickle finds it
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(patched) if is_static else patched)


class _ImportHook(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self._waiting: defaultdict[str, list[Callable[[ModuleType], None]]] = defaultdict(list)
        self._finding: set[str] = set()

    def once_imported(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        if name in sys.modules:
            callback(sys.modules[name])
        else:
            self._waiting[name].append(callback)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in self._waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                for callback in self._waiting.pop(module.__name__, ()):
                    callback(module)

            spec.loader.exec_module = execute_and_patch
        return spec
