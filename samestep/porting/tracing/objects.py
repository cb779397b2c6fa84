"""Takes stock of nested Python objects, and puts them back as they were, in place."""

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
from samestep.utils.trees import attributes_of

Path = tuple[Any, ...]


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    built_in = kind.__module__ in sys.stdlib_module_names
    return not built_in and is_user_code(getattr(module, "__file__", None) or "<string>")


class Branch(NamedTuple):
    """A container, and what it held."""

    holder: Any
    children: dict[Any, Any]


def contents(value: Any) -> dict[Any, Any] | None:
    """What a container or an object holds now, or None if it is neither."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict(value)
    if issubclass(kind, list | tuple | deque) and kind is not torch.Size:
        return dict(enumerate(value))
    if kind is set:
        return dict.fromkeys(value, True)
    if kind is types.CellType:
        with contextlib.suppress(ValueError):  # it is empty
            return {"contents": value.cell_contents}
    if kind is types.FunctionType:
        if not is_user_code(value.__code__.co_filename):
            return {"wrapped": value.__wrapped__} if hasattr(value, "__wrapped__") else None
        defaults = value.__defaults__, value.__kwdefaults__
        return {"closure": value.__closure__, "defaults": defaults, "attributes": vars(value)}
    if kind in (staticmethod, classmethod):
        return {"function": value.__func__}
    if kind is functools.partial:
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if issubclass(kind, type):
        members = vars(value).items() if is_users_class(value) else ()
        return {name: it for name, it in members if not name.startswith(("__", "_abc"))} or None
    if issubclass(kind, torch.Tensor | nn.Module | int | float | str):
        return None
    if kind is types.SimpleNamespace or is_users_class(kind):
        held = attributes_of(value)  # slots go first, in an order that checkpoints depend on
        slots = (name for base in kind.__mro__ for name in vars(base).get("__slots__", ()))
        return {name: held[name] for name in slots if name in held} | dict(held)
    return None


def take(value: Any, seen: set[int]) -> Any:
    """A tree of `Branch`. What has been `seen` is a leaf, so each container is in it once."""
    if id(value) in seen or (children := contents(value)) is None:
        return value
    if not isinstance(value, tuple):
        seen.add(id(value))
    return Branch(value, {key: take(child, seen) for key, child in children.items()})


def walk(tree: Any, names: Mapping[int, Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each branch and leaf. Keys go by any name that `names` has for their id."""
    yield path, tree
    if type(tree) is Branch:
        for key, child in tree.children.items():
            yield from walk(child, names, (*path, _named(key, names)))


def put(tree: Any, names: Mapping[int, Any], leaf: Callable[..., Any], path: Path = ()) -> Any:
    """Refill each container of `tree`, with what `leaf(path, old)` gives for each leaf."""
    if type(tree) is not Branch:
        return leaf(path, tree)
    holder, old = tree
    new = {key: put(it, names, leaf, (*path, _named(key, names))) for key, it in old.items()}
    if isinstance(holder, tuple):
        if all(a is b for a, b in zip(holder, new.values(), strict=True)):
            return holder
        return getattr(holder, "_make", type(holder))(new.values())
    refill(holder, new)
    return holder


def refill(holder: Any, new: dict[Any, Any]) -> None:
    """Give a container or an object the `contents` that are `new`."""
    if isinstance(holder, dict | set):
        holder.clear()
        holder.update(new)
    elif isinstance(holder, list | deque):
        holder.clear()
        holder.extend(new.values())
    elif isinstance(holder, types.CellType):
        holder.cell_contents = new.get("contents")
    elif not isinstance(
        holder, types.FunctionType | staticmethod | classmethod | functools.partial
    ):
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
    """Tensors are themselves in this block, whatever modes are in force."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # noqa: SLF001
        yield


def sketch(value: Any) -> Any:
    """Plain data as it is, and any other object by its identity. Equal sketches have one repr."""
    if type(value) in (list, tuple):
        return tuple(map(sketch, value))
    if type(value) is dict:
        return tuple(map(sketch, value.items()))
    return repr(value) if isinstance(value, int | float | str | np.generic | None) else id(value)


def _named(key: Any, names: Mapping[int, Any]) -> Any:
    return names.get(key if type(key) is int else id(key), key)


def is_plain_number(value: object) -> bool:
    return issubclass(type(value), int | float | np.integer | np.floating) and (
        type(value) is not bool and not hasattr(value, "_value_")  # an enum's member is a name
    )


def identity(value: Any) -> Any:
    """What tells a leaf that is no number from another, in any copy of the optimizer."""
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
