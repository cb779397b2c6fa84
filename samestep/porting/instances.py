"""Builds the original on stand-ins for the parameters, and sorts what it holds by owner."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from samestep.engine.schedules import ParamGroup, rate_at
from samestep.porting import objects
from samestep.porting.graph import SELF, Key, Owner, TensorKind
from samestep.porting.mentions import marks_on
from samestep.porting.numbers import is_followed, plain
from samestep.porting.refusal import Refusal

NUMBER = "a number"


@dataclass
class Recipe:
    """How the user built the original, and what they have done to it since.

    Attributes:
        params: every parameter that it has been given. Others go by their places in this.
        members: each group's parameters, or None for those that the constructor makes.
        added: the options with which groups were added later, by the group's place.
        attributes: those that the user has set. Of `defaults`, only the entries that they have.
        marks: the attributes of parameters that it could read.
    """

    kind: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    params: list[Tensor] = field(default_factory=list)
    members: list[list[int]] | None = None
    added: dict[int, ParamGroup] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    marks: dict[tuple[int, str], Any] = field(default_factory=dict)

    @classmethod
    def of(cls, kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recipe:
        args, kwargs = _mapped((args, kwargs), lambda value: value, unroll=True)
        found: dict[Tensor, None] = {}
        for path, value in objects.walk(objects.take((args, kwargs), set()), {}):
            listed = "params" in path or (path[:2] == (0, 0) and str not in map(type, path))
            if isinstance(value, Tensor) and (listed or isinstance(value, nn.Parameter)):
                found[value] = None
            elif isinstance(value, nn.Module):
                found.update(dict.fromkeys(value.parameters()))
        return cls(kind, args, kwargs, list(found), marks=marks_on(kind, list(found)))


def _mapped(value: Any, leaf: Callable[[Any], Any], unroll: bool = False) -> Any:
    """Nested arguments with other leaves. A container in which nothing changes is not copied."""
    if unroll and isinstance(value, Iterator | nn.ParameterList | type({}.values())):
        value = list(value)
    if type(value) not in (list, tuple, dict):
        return leaf(value)
    old = value if type(value) is dict else dict(enumerate(value))
    new = {key: _mapped(it, leaf, unroll) for key, it in old.items()}
    if all(new[key] is it for key, it in old.items()) and "params" not in old:
        return value
    return new if type(value) is dict else type(value)(new.values())


def _without_names(value: Any) -> Any:
    if type(value) is tuple and len(value) == 2 and isinstance(value[0], str):
        return value[1]
    if type(value) is dict:
        return value | {"params": _without_names(value["params"])} if "params" in value else value
    return type(value)(map(_without_names, value)) if type(value) in (list, tuple) else value


class Instance:
    """The original, on `params` in place of the recipe's."""

    def __init__(self, recipe: Recipe, params: Sequence[Tensor]) -> None:
        self.params = params
        for param, real in zip(params, recipe.params, strict=True):
            param.requires_grad_(real.requires_grad)
            marks = {k: v for k, v in vars(real).items() if isinstance(v, int | float | str)}
            vars(param).update(marks, _is_param=True)  # with which it passes for a Parameter
        self._places = {id(param): place for place, param in enumerate(params)}
        #: By their id, what parameters are called where they are keys.
        self.names = {key: ("param", place) for key, place in self._places.items()}
        stand_ins = {id(real): it for real, it in zip(recipe.params, params, strict=True)}
        #: The arguments that remain the user's, such as a function or a configuration.
        self.given: list[Any] = []

        def replaced(value: Any) -> Any:
            if isinstance(value, nn.Module):
                return copy.deepcopy(value, dict(stand_ins))
            return stand_ins.get(id(value), value)

        args, kwargs = _mapped((recipe.args, recipe.kwargs), replaced)
        before = (*recipe.args, *recipe.kwargs.values())
        self.given = [a for a, b in zip((*args, *kwargs.values()), before, strict=True) if a is b]
        self.original = _constructed(recipe.kind, *_with_first_rates(recipe.kind, args, kwargs))
        groups = self.original.param_groups
        for place, members in enumerate(recipe.members or ()):
            if place < len(groups):
                groups[place]["params"][:] = [params[it] for it in members]
            else:
                added = recipe.added.get(place, {}) | {"params": [params[it] for it in members]}
                self.original.add_param_group(added)
        del groups[len(groups if recipe.members is None else recipe.members) :]
        for name, value in recipe.attributes.items():
            value = self.original.defaults | value if name == "defaults" else value
            setattr(self.original, name, value)
        if any(id(param) not in self._places for group in groups for param in group["params"]):
            fix = "Port the inner optimizer, and wrap the port."
            raise Refusal("late-state", "It takes its parameters from another object.", fix)
        self.members = [[self._places[id(p)] for p in group["params"]] for group in groups]
        self._state, self._groups = self.original.state, list(groups)

    @property
    def own_ids(self) -> set[int]:
        """Those of the objects that `take` divides among the owners."""
        original, groups = self.original, self._groups
        parts = [original, original.state, original.param_groups, *groups]
        parts += [group["params"] for group in groups]
        return {*map(id, parts), *self._places}

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """One of its methods, without the hooks that torch has for every optimizer's step."""
        method = getattr(self.original, name)
        if getattr(method, "hooked", False):
            return method.__wrapped__(self.original, *args, **kwargs)
        return method(*args, **kwargs)

    def take(self, owned: Collection[tuple[int, str]], foreign: set[int]) -> dict[Owner, Any]:
        """All that it holds. Of a group, that is only the options that it has `owned`."""
        original, state = self.original, self._state
        members = [[self._places.get(id(p)) for p in it["params"]] for it in original.param_groups]
        if original.state is not state or members != self.members:
            raise Refusal("python-state", "It rearranges its own groups, or replaces its state.")
        held: dict[Owner, Any] = {}
        for places in members:
            for place in places:
                param = self.params[place or 0]
                parts = {"state": state.get(param, {}), "attributes": vars(param)}
                held[Owner("param", place or 0)] = parts
        for place, group in enumerate(self._groups):
            held[Owner("group", place)] = {k: v for k, v in group.items() if (place, k) in owned}
        shared = {key: it for key, it in state.items() if id(key) not in self._places}
        held[SELF] = {"attributes": vars(original), "state": shared}
        seen = self.own_ids | foreign
        return {owner: objects.take(it, seen) for owner, it in held.items()}

    def put(
        self,
        trees: Mapping[Owner, Any],
        leaf: Callable[[Owner, objects.Path, Any], Any],
        options: Sequence[ParamGroup],
    ) -> None:
        """The reverse of `take`, with other leaves, and with each group's other `options`."""
        self._state.clear()
        for owner, tree in trees.items():
            held = objects.put(tree, self.names, lambda path, it, at=owner: leaf(at, path, it))
            if owner.level == "self":
                self._state.update(held["state"])
            elif owner.level == "group":
                group = self._groups[owner.number]
                params = group["params"]
                group.clear()
                group.update({"params": params, **options[owner.number], **held})
            elif not isinstance(held["state"], dict) or held["state"]:
                self._state[self.params[owner.number]] = held["state"]

    def form(self, value: Any) -> Any:
        """A leaf, without any value that a slot could hold."""
        if is_followed(value) or objects.is_plain_number(value):
            return NUMBER
        if isinstance(value, Tensor) and not any(value is it for it in self.given):
            return self.names.get(id(value)) or TensorKind(tuple(value.shape), value.dtype)
        return objects.identity(value)


def _with_first_rates(kind: type, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The original knows no schedules."""

    def first(options: Any) -> Any:
        scheduled = type(options) is dict and callable(options.get("lr"))
        return options | {"lr": rate_at(options["lr"], 0)} if scheduled else options

    def groups(value: Any) -> Any:
        return (
            type(value)(map(first, value))
            if type(value) in (list, tuple) and dict in map(type, value)
            else value
        )

    names = [*inspect.signature(kind).parameters, *[""] * len(args)]
    args = [first({name: groups(it)})[name] for name, it in zip(names, args, strict=False)]
    return args, first({name: groups(it) for name, it in kwargs.items()})


def _constructed(kind: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def construct(args: Any, kwargs: dict[str, Any]) -> Any:
        original = kind.__new__(kind)
        vars(original)["_patch_step_function"] = lambda: None  # that would change the class
        original.__init__(*args, **kwargs)
        del vars(original)["_patch_step_function"]
        return original

    try:
        return construct(_mapped(args, lambda it: it), _mapped(kwargs, lambda it: it))
    except (TypeError, AttributeError):  # it may be older than named parameters
        return construct([*map(_without_names, args[:1]), *args[1:]], _without_names(kwargs))


def followed_options(place: int, options: ParamGroup, follow: Callable[[Key, Any], Any]) -> Any:
    """A group's options, with what `follow` gives for each that flows through a step as a number.

    Whole numbers count things, and so shape the step, as flags and names do.
    """

    def visit(value: Any, path: objects.Path) -> Any:
        if type(value) in (list, tuple):
            return type(value)(visit(it, (*path, n)) for n, it in enumerate(value))
        number = objects.is_plain_number(value)
        if number and (path == ("lr",) or isinstance(plain(value), float)):
            return follow(Key(Owner("group", place), ("option", *path), float), float(value))
        if isinstance(value, Tensor) and value.numel() == 1 and torch.is_floating_point(value):
            return follow(Key(Owner("group", place), ("option", *path), float), value)
        return value

    return {name: visit(value, (name,)) for name, value in options.items()}
