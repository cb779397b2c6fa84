"""Snapshots nested Python objects, and restores them in place."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from samestep.utils.callers import is_user_code
from samestep.utils.trees import Path, attributes_of

_CALLABLES = (types.FunctionType, staticmethod, classmethod, functools.partial)


def is_users_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    built_in = cls.__module__ in sys.stdlib_module_names
    return not built_in and is_user_code(getattr(module, "__file__", None) or "<string>")


class Branch(NamedTuple):
    """A container, and what it held."""

    holder: Any
    children: dict[Any, Any]


def contents(value: Any) -> dict[Any, Any] | None:
    """What a container or an object holds now, or None if it is neither."""
    cls = type(value)
    if issubclass(cls, dict):
        return dict(value)
    if issubclass(cls, list | tuple | deque) and cls is not torch.Size:
        return dict(enumerate(value))
    if cls is set:
        return dict.fromkeys(value, True)
    if cls is types.CellType:
        with contextlib.suppress(ValueError):  # it is empty
            return {"contents": value.cell_contents}
    if cls is types.FunctionType:
        if not is_user_code(value.__code__.co_filename):
            return {"wrapped": value.__wrapped__} if hasattr(value, "__wrapped__") else None
        defaults = value.__defaults__, value.__kwdefaults__
        return {"closure": value.__closure__, "defaults": defaults, "attributes": vars(value)}
    if cls in (staticmethod, classmethod):
        return {"function": value.__func__}
    if cls is functools.partial:
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if issubclass(cls, type):
        members = vars(value).items() if is_users_class(value) else ()
        return {k: v for k, v in members if not k.startswith(("__", "_abc"))} or None
    if issubclass(cls, torch.Tensor | nn.Module | int | float | str):
        return None
    if cls is types.SimpleNamespace or is_users_class(cls):
        held = attributes_of(value)  # slots go first, in an order that checkpoints depend on
        slots = (name for base in cls.__mro__ for name in vars(base).get("__slots__", ()))
        return {name: held[name] for name in slots if name in held} | dict(held)
    return None


def take(value: Any, seen: set[int]) -> Any:
    """Snapshot `value` as a tree of `Branch`. An object that has been `seen` becomes a leaf."""
    if id(value) in seen or (children := contents(value)) is None:
        return value
    if not isinstance(value, tuple):
        seen.add(id(value))
    return Branch(value, {key: take(child, seen) for key, child in children.items()})


def walk(tree: Any, names: Mapping[int, Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each branch and leaf, with its path. A key whose id is in `names` goes by that name."""
    yield path, tree
    if type(tree) is Branch:
        for key, child in tree.children.items():
            yield from walk(child, names, (*path, _named(key, names)))


def flattened(value: Any) -> list[Any]:
    """Every branch and leaf in `value`."""
    return [held for _, held in walk(take(value, set()), {})]


def put(tree: Any, names: Mapping[int, Any], leaf: Callable[..., Any], path: Path = ()) -> Any:
    """Refill each container of `tree`, with what `leaf(path, old)` gives for each leaf."""
    if type(tree) is not Branch:
        return leaf(path, tree)
    holder, old = tree
    new = {key: put(child, names, leaf, (*path, _named(key, names))) for key, child in old.items()}
    if isinstance(holder, tuple):
        if all(a is b for a, b in zip(holder, new.values(), strict=True)):
            return holder
        return getattr(holder, "_make", type(holder))(new.values())
    refill(holder, new)
    return holder


def refill(holder: Any, new: dict[Any, Any]) -> None:
    """Replace the `contents` of a container or an object with `new`."""
    if isinstance(holder, dict | set):
        holder.clear()
        holder.update(new)
    elif isinstance(holder, list | deque):
        holder.clear()
        holder.extend(new.values())
    elif isinstance(holder, types.CellType):
        holder.cell_contents = new.get("contents")
    elif not isinstance(holder, _CALLABLES):
        put_attributes(holder, contents(holder) or {}, new)


def put_attributes(holder: Any, now: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Change the attributes of `holder`, or the names in a namespace, from `now` to `new`."""
    base: Any = type if isinstance(holder, type) else object
    is_namespace = type(holder) is dict
    for name in now.keys() - new.keys():
        (dict.__delitem__ if is_namespace else base.__delattr__)(holder, name)
    for name, value in new.items():
        if name not in now or now[name] is not value:
            (dict.__setitem__ if is_namespace else base.__setattr__)(holder, name, value)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Switch off the recording, and every other mode, for the operations in this block."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # noqa: SLF001
        yield


def sketch(value: Any) -> Any:
    """A hashable summary: plain data by value, and any other object by its id."""
    if type(value) in (list, tuple):
        return tuple(map(sketch, value))
    if type(value) is dict:
        return tuple(map(sketch, value.items()))
    return repr(value) if isinstance(value, int | float | str | np.generic | None) else id(value)


def _named(key: Any, names: Mapping[int, Any]) -> Any:
    return names.get(key if type(key) is int else id(key), key)


def is_plain_number(value: object) -> bool:
    if not issubclass(type(value), int | float | np.integer | np.floating):
        return False
    return type(value) is not bool and not hasattr(value, "_value_")  # an enum's member is a name


def identity(value: Any) -> Any:
    """What identifies a leaf that is not a number, in any copy of the optimizer."""
    if type(value) is Branch:
        value = value.holder
        return value.__code__ if type(value) is types.FunctionType else type(value).__name__
    if value is None or isinstance(value, bool | str | bytes | torch.dtype | torch.Size | range):
        return value
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    return getattr(value, "__qualname__", None) or getattr(value, "_name_", type(value).__name__)
