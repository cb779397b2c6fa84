"""Patches functions that no torch mode sees."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from samestep.utils.modes import unseen as unseen

Handler = Callable[..., Any]  # takes the original function, and then the call's arguments

_lock = threading.Lock()
_users: list[object] = []
_undo: dict[tuple[str, Handler], Callable[[], None]] = {}


@contextlib.contextmanager
def diverted(handlers: Mapping[str, Handler]) -> Iterator[None]:
    """Patch the functions at paths such as "torch:manual_seed", while any thread needs it.

    A handler gets every thread's calls, and must pass on those that are not its own.
    """
    try:
        with _lock:
            _users.append(handlers)
            for path, handler in handlers.items():
                if (path, handler) not in _undo:
                    _undo[path, handler] = _divert(path, handler)
        yield
    finally:
        with _lock:
            _users.pop()
            while _undo and not _users:
                _undo.popitem()[1]()


def _divert(path: str, handler: Handler) -> Callable[[], None]:
    """Replace the function at `path`, and return what puts it back."""
    module, _, inside = path.partition(":")
    *owners, name = inside.split(".")
    owner = functools.reduce(getattr, owners, pkgutil.resolve_name(f"{module}:"))
    undo = functools.partial(delattr, owner, name)
    if name in vars(owner):
        undo = functools.partial(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, _detour(handler, getattr(owner, name)))
    return undo


@functools.cache  # torch.compile would take each new one for a change
def _detour(handler: Handler, original: Callable[..., Any]) -> Callable[..., Any]:
    def detour(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        return handler(original, *args, **kwargs)

    vars(detour)["diverts"] = original  # so that a port takes it for no change
    return detour
