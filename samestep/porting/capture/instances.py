"""Builds the original on the user's parameters, and sorts what it holds by owner."""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.engine.rules.schedules import ParamGroup, lr_at
from samestep.porting.ir.graph import SELF, Key, Owner, TensorKind
from samestep.porting.tracing import objects
from samestep.porting.tracing.numbers import is_followed, plain
from samestep.porting.tracing.refusal import Refusal
from samestep.porting.tracing.stand_ins import StandIns

NUMBER = "a number"


@dataclass
class ConstructorArgs:
    """How the user built the original, and what they have done to it since.

    Attributes:
        kind: the original's class.
        params: every parameter that it has been given. Elsewhere they go by their index in this.
        members: each group's parameters, or None for the groups that the constructor makes.
        added: the options with which groups were added later, by the group's index.
        attributes: those that the user has set. Of `defaults`, only the keys that they have set.
        strays: the keys that others have added to a parameter's state, as its index, the key, and
            whether the key is there even while the original keeps nothing.
        built: a checksum of the numbers that the constructor left, when it first ran.
        lenient: only the form of the state is wanted, so nothing outside the original is guarded.
    """

    kind: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    params: list[Tensor] = field(default_factory=list)
    members: list[list[int]] | None = None
    added: dict[int, ParamGroup] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    strays: tuple[tuple[int, Any, bool], ...] = ()
    built: int | None = None
    lenient: bool = False

    @classmethod
    def of(cls, original: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ConstructorArgs:
        args, kwargs = _copied((args, kwargs), unroll=True)
        found: dict[Tensor, None] = {}
        for path, value in objects.walk(objects.take((args, kwargs), set()), {}):
            listed = "params" in path or (path[:2] == (0, 0) and str not in map(type, path))
            if isinstance(value, Tensor) and (listed or isinstance(value, nn.Parameter)):
                found[value] = None
            elif isinstance(value, nn.Module):
                found.update(dict.fromkeys(value.parameters()))
        return cls(original, args, kwargs, list(found))

    @property
    def given(self) -> list[Any]:
        """The objects that remain the user's, such as a function or a configuration."""
        values = (*self.args, *self.kwargs.values(), *self.attributes.values())
        return [value for value in values if _copied(value) is value]

    def construct(self, given: Sequence[ParamGroup] = ()) -> Any:
        """A new instance of the original. Its groups are the `given` dicts, and else copies."""
        args, kwargs = _with_first_lrs(self.kind, *_copied((self.args, self.kwargs)))
        return _constructed(self.kind, args, kwargs, given)


def given_groups(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[ParamGroup]:
    """The dicts that the user has passed as groups. As in torch, editing one edits its group."""
    params: Any = args[0] if args else kwargs.get("params")
    return [g for g in params if type(g) is dict] if type(params) in (list, tuple) else []


def adopted(groups: Any, given: Sequence[ParamGroup]) -> Any:
    """`groups`, moved into the `given` dicts if there is one for each."""
    if not given or type(groups) not in (list, tuple) or len(groups) != len(given):
        return groups
    for holder, group in zip(given, groups, strict=True):
        objects.refill(holder, dict(group))
    return list(given)


def _copied(value: Any, unroll: bool = False) -> Any:
    """Nested arguments, with each group copied and, if `unroll`, each iterator made a list.

    A container in which nothing changes is not copied.
    """
    if unroll and isinstance(value, Iterator | type({}.values())):
        value = list(value)
    if unroll and type(value) is dict and isinstance(value.get("params"), nn.ParameterList):
        value = value | {"params": list(value["params"])}
    if type(value) not in (list, tuple, dict):
        return value
    old = value if type(value) is dict else dict(enumerate(value))
    new = {key: _copied(item, unroll) for key, item in old.items()}
    if all(new[key] is item for key, item in old.items()) and "params" not in old:
        return value
    return new if type(value) is dict else type(value)(new.values())


def _without_names(value: Any) -> Any:
    if type(value) is tuple and len(value) == 2 and isinstance(value[0], str):
        return value[1]
    if type(value) is dict:
        return value | {"params": _without_names(value["params"])} if "params" in value else value
    return type(value)(map(_without_names, value)) if type(value) in (list, tuple) else value


class _Stray:
    """Stands for what others have put in the original's state, which a step must not read."""

    def __init__(self, key: Any) -> None:
        def refuse(*args: Any) -> Any:
            reason = f"uses `state[{key!r}]`, which was set from outside."
            raise Refusal("late-state", reason, "Have the optimizer make that entry.")

        self.refuse = refuse

    def __getattr__(self, name: str) -> Any:
        return self.refuse()

    __class__ = property(lambda self: self.refuse())
    __bool__ = __eq__ = __getitem__ = __iter__ = lambda self, *args: self.refuse()


class Instance:
    """The original, built on the user's parameters, whose values `params` supply.

    Args:
        foreign: gives the ids of the objects that are not the original's own.

    Attributes:
        has_tables: the original indexes lists by a count, and None in one is a number yet to come.
    """

    has_tables = False

    def __init__(
        self, ctor: ConstructorArgs, params: Sequence[Tensor], foreign: Callable[[], set[int]]
    ) -> None:
        self.params, self._ctor, self._foreign = params, ctor, foreign
        self._foreign_ids: set[int] = set()
        for param, real in zip(params, ctor.params, strict=True):
            param.requires_grad_(real.requires_grad)
        self._indices = {id(param): index for index, param in enumerate(ctor.params)}
        #: What a parameter is called where it is a key, by its id.
        self.names = {key: ("param", index) for key, index in self._indices.items()}
        self._stand_ins = StandIns(ctor.params, params)

    def build(self) -> Instance:
        self._stand_ins.call(self._build)
        return self

    def _build(self) -> None:
        ctor, params = self._ctor, self._ctor.params
        self.original = ctor.construct()
        shared = self.original.param_groups, self.original.state, *self.original.param_groups
        if not self._foreign().isdisjoint(map(id, shared)):
            fix = "Port the inner optimizer, and wrap the port."
            raise Refusal("late-state", "shares its groups or its state with another object.", fix)
        attributes = objects.take(vars(self.original), self._foreign() | {id(self.original)})
        plain = (
            repr((objects.sketch(path), self.names.get(leaf, leaf) if type(leaf) is int else leaf))
            for path, leaf in objects.walk(attributes, self.names)
            if isinstance(leaf, int | float | str | None) and not is_followed(leaf)
            if path[0] != "param_groups"
        )
        self.built = zlib.crc32("".join(sorted(plain)).encode())
        groups = self.original.param_groups
        for index, members in enumerate(ctor.members or ()):
            if index < len(groups):
                groups[index]["params"][:] = [params[n] for n in members]
            else:
                added = ctor.added.get(index, {}) | {"params": [params[n] for n in members]}
                self.original.add_param_group(added)
        del groups[len(groups if ctor.members is None else ctor.members) :]
        for name, value in ctor.attributes.items():
            value = self.original.defaults | value if name == "defaults" else value
            setattr(self.original, name, value)
        if any(id(param) not in self._indices for group in groups for param in group["params"]):
            fix = "Port the inner optimizer, and wrap the port."
            raise Refusal("late-state", "takes its parameters from another object.", fix)
        self.members = [[self._indices[id(p)] for p in group["params"]] for group in groups]
        self._state, self._groups = self.original.state, list(groups)

    @property
    def own_ids(self) -> set[int]:
        """The ids of the objects that `take` divides among the owners."""
        original, groups = self.original, self._groups
        held = [original, original.state, original.param_groups, *groups]
        held += [group["params"] for group in groups]
        return {*map(id, held), *self._indices}

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call one of the original's methods."""
        method, strays = method_of(self.original, name), []
        for index, key, always in self._ctor.strays:
            param = self._ctor.params[index]
            if (always or self._state.get(param)) and key not in self._state[param]:
                strays.append((self._state[param], key, _Stray(key)))
                self._state[param][key] = strays[-1][2]
        result = self._stand_ins.call(lambda: method(*args, **kwargs))
        for state, key, stray in strays:
            if state.pop(key, None) is not stray:
                stray.refuse()
        return result

    def take(self, owned: Collection[tuple[int, str]]) -> dict[Owner, Any]:
        """Snapshot all that the original holds. Of a group, that is only its `owned` options."""
        original, state = self.original, self._state
        members = [[self._indices.get(id(p)) for p in g["params"]] for g in original.param_groups]
        if original.state is not state or members != self.members:
            raise Refusal("python-state", "rearranges its own groups, or replaces its state.")
        held: dict[Owner, Any] = {}
        for indices in members:
            for index in indices:
                param = self._ctor.params[index or 0]
                attributes = vars(param) if self._ctor.lenient else {}
                own = {"state": state.get(param, {}), "attributes": attributes}
                held[Owner("param", index or 0)] = own
        for index, group in enumerate(self._groups):
            held[Owner("group", index)] = {k: v for k, v in group.items() if (index, k) in owned}
        shared = {key: value for key, value in state.items() if id(key) not in self._indices}
        held[SELF] = {"attributes": vars(original), "state": shared}
        self._foreign_ids = self._foreign()
        seen = self.own_ids | self._foreign_ids
        return {owner: objects.take(value, seen) for owner, value in held.items()}

    def put(
        self,
        trees: Mapping[Owner, Any],
        leaf: Callable[[Owner, objects.Path, Any], Any],
        options: Sequence[ParamGroup],
    ) -> None:
        """The reverse of `take`, with other leaves, and with each group's other `options`."""
        self._state.clear()
        for owner, tree in trees.items():
            held = objects.put(tree, self.names, partial(leaf, owner))
            if owner.level == "self":
                self._state.update(held["state"])
            elif owner.level == "group":
                group = self._groups[owner.number]
                params = group["params"]
                group.clear()
                group.update({"params": params, **options[owner.number], **held})
            elif not isinstance(held["state"], dict) or held["state"]:
                self._state[self._ctor.params[owner.number]] = held["state"]

    def form(self, value: Any) -> Any:
        """A leaf, without any value that a slot could hold."""
        if is_followed(value) or objects.is_plain_number(value):
            return NUMBER
        if id(value) in self.names or id(value) in self._foreign_ids:
            return self.names.get(id(value), id(value))
        if isinstance(value, Tensor):
            return TensorKind(tuple(value.shape), value.dtype)
        return objects.identity(value)


def method_of(original: Any, name: str) -> Any:
    """A method, without the hooks that torch has for every optimizer's step."""
    method = getattr(original, name)
    return partial(method.__wrapped__, original) if getattr(method, "hooked", False) else method


def _with_first_lrs(cls: type, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments with each schedule replaced by its first value, as the original needs."""

    def first(options: Any) -> Any:
        scheduled = type(options) is dict and callable(options.get("lr"))
        return options | {"lr": lr_at(options["lr"], 0)} if scheduled else options

    def groups(value: Any) -> Any:
        has_groups = type(value) in (list, tuple) and dict in map(type, value)
        return type(value)(map(first, value)) if has_groups else value

    names = [*inspect.signature(cls).parameters, *[""] * len(args)]
    args = [first({name: groups(arg)})[name] for name, arg in zip(names, args, strict=False)]
    return args, first({name: groups(arg) for name, arg in kwargs.items()})


def _constructed(cls: Any, args: Any, kwargs: dict[str, Any], given: Sequence[ParamGroup]) -> Any:
    def construct(args: Any, kwargs: dict[str, Any]) -> Any:
        args = [*(adopted(groups, given) for groups in args[:1]), *args[1:]]
        kwargs = {k: adopted(v, given) if k == "params" else v for k, v in kwargs.items()}
        original = cls.__new__(cls)
        vars(original)["_patch_step_function"] = lambda: None  # that would change the class
        original.__init__(*args, **kwargs)
        vars(original).pop("_patch_step_function", None)
        return original

    try:
        return construct(_copied(args), _copied(kwargs))
    except (TypeError, AttributeError):  # the class may predate named parameters
        return construct([*map(_without_names, args[:1]), *args[1:]], _without_names(kwargs))


def followed_options(index: int, options: ParamGroup, follow: Callable[[Key, Any], Any]) -> Any:
    """A group's options, with each float replaced by what `follow` gives for it.

    Floats flow through a step as numbers. Integers count things, and so shape it, as flags do.
    """

    def visit(value: Any, path: objects.Path) -> Any:
        if type(value) in (list, tuple):
            return type(value)(visit(item, (*path, n)) for n, item in enumerate(value))
        number = objects.is_plain_number(value)
        if number and (path == ("lr",) or isinstance(plain(value), float)):
            return follow(Key(Owner("group", index), ("option", *path), float), float(value))
        if isinstance(value, Tensor) and value.numel() == 1 and torch.is_floating_point(value):
            return follow(Key(Owner("group", index), ("option", *path), float), value)
        return value

    return {name: visit(value, (name,)) for name, value in options.items()}
