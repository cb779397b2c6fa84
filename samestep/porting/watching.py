"""Watches the original's Python as it runs, for all that no graph would show."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import itertools
import linecache
import math
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from samestep.backends.findings import NOWHERE, Site
from samestep.engine.torch_internals import version_of
from samestep.porting import numbers, objects
from samestep.porting.graph import Graph
from samestep.porting.refusal import Refusal

NO_RANDOM = "Turn off the option that draws them, or write it as an `ss.Optimizer`."
_ABSENT = object()


class Outside:
    """What the original can reach that is not its own: globals, closures, classes, arguments."""

    def __init__(self, roots: Iterable[Any], own: Iterable[int]) -> None:
        self._seen = set(own)
        self._trees: list[tuple[str, Any]] = []
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}
        self._holders: list[tuple[str, Any, list[Any]]] = []
        self._opaque: list[tuple[str, Any, Any]] = []
        for root in roots:
            self._add(getattr(root, "__name__", type(root).__name__), root)

    @property
    def ids(self) -> set[int]:
        return self._seen

    def add_global(self, namespace: dict[str, Any], name: str) -> None:
        if (id(namespace), name) not in self._globals:
            value = namespace.get(name, _ABSENT)
            self._globals[id(namespace), name] = namespace, value
            self._add(name, value)

    def change(self) -> str | None:
        """The name of something that is no longer as it was."""
        for (_, name), (namespace, value) in self._globals.items():
            if not _same(namespace.get(name, _ABSENT), value):
                return name
        for name, holder, before in self._holders:
            now = list((objects.contents(holder) or {}).values())
            if len(now) != len(before) or not all(map(_same, now, before)):
                return name
        return next((name for name, it, mark in self._opaque if fingerprint(it) != mark), None)

    def restore(self) -> None:
        for (_, name), (namespace, value) in self._globals.items():
            if value is _ABSENT:
                namespace.pop(name, None)
            else:
                namespace[name] = value
        for _, tree in self._trees:
            objects.put(tree, {}, lambda path, leaf: leaf)

    def _add(self, name: str, value: Any) -> None:
        tree = objects.take(value, self._seen)
        self._trees.append((name, tree))
        for _, it in objects.walk(tree, {}):
            if type(it) is not objects.Branch:
                if (mark := fingerprint(it)) is not None:
                    self._opaque.append((name, it, mark))
            elif not isinstance(it.holder, tuple | types.FunctionType | staticmethod | classmethod):
                held = list((objects.contents(it.holder) or {}).values())
                self._holders.append((name, it.holder, held))


def _same(one: Any, other: Any) -> bool:
    if one is other or getattr(one, "hooked", False) is True:  # torch wraps a class's `step`
        return True
    return type(one) is type(other) and type(one) in (int, float, str) and one == other


def fingerprint(value: Any) -> Any:
    """The hidden state of an object that `objects` cannot look into, if it has any."""
    if type(value) in (int, float, str, bool, type(None)) or numbers.is_followed(value):
        return None
    if isinstance(value, Tensor):
        return None if hasattr(value, "stands_for") else version_of(value)
    if isinstance(value, np.ndarray | bytearray):
        return hash(bytes(value.data if isinstance(value, np.ndarray) else value))
    if isinstance(value, np.random.Generator):
        return str(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return _numpy_state(value)
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, itertools.count):
        return repr(value)
    if isinstance(value, Iterator) and not hasattr(value, "write"):
        return getattr(value, "__length_hint__", object)()  # unequal to itself, if it is unknown
    return None


def has_hidden_state(value: Any) -> bool:
    """Whether using it may change it, unseen."""
    generators = np.random.Generator, np.random.RandomState, random.Random
    return issubclass(type(value), (Iterator, *generators)) and not hasattr(value, "write")


def _numpy_state(source: Any) -> Any:
    _, keys, *rest = source.get_state()
    return keys.tobytes(), *rest


class Watch:
    """Traces one call: keeps `graph.site` current, and rebinds builtins in each module entered."""

    def __init__(self, graph: Graph, outside: Outside, lines: int, lenient: bool = False) -> None:
        """A `lenient` one only undoes changes outside, as suits a constructor."""
        self._lenient = lenient
        self._graph, self._outside, self._lines_left = graph, outside, lines
        self._entered: set[Any] = set()
        self._undo: list[tuple[dict[str, Any], str, Any]] = []
        self._last_seen: dict[str, Site] = {}

    def call(self, function: Callable[[], Any]) -> Any:
        generator = np.random.get_state()
        drawn = _numpy_state(np.random)
        self._rebind(vars(math), {})
        sys.settrace(self._on_call)
        try:
            return function()
        except Refusal as refusal:
            refusal.site = self._graph.site if refusal.site == NOWHERE else refusal.site
            raise
        finally:
            sys.settrace(None)
            for namespace, name, value in reversed(self._undo):
                if value is _ABSENT:
                    del namespace[name]
                else:
                    namespace[name] = value
            if _numpy_state(np.random) != drawn:
                np.random.set_state(generator)
                site = self._last_seen.get("random", NOWHERE)
                raise Refusal("python-state", "It draws numpy's random numbers.", NO_RANDOM, site)
            if name := self._outside.change() or "":
                self._outside.restore()
            if name and not self._lenient:
                reason = (
                    f"It changes `{name}`, which is outside the optimizer, so no slot holds it."
                )
                fix = (
                    "Keep it in `self.state`, in a group or in an attribute, as a number or tensor."
                )
                raise Refusal("python-state", reason, fix, self._last_seen.get(name, NOWHERE))

    def _on_call(self, frame: types.FrameType, event: str, arg: object) -> Any:
        code = frame.f_code
        if code.co_filename == random.__file__ and not self._lenient:
            raise Refusal("python-state", "It draws Python's random numbers.", NO_RANDOM)
        if not objects.is_users(code.co_filename) or code.co_name == "<module>":
            return None
        if code not in self._entered:
            self._entered.add(code)
            self._enter(code, frame.f_globals)
        return self._on_line

    def _on_line(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if event == "exception" and isinstance(arg[1], Refusal) and arg[1].site == NOWHERE:
            arg[1].site = Site(frame.f_code.co_filename, frame.f_lineno)
        if event == "return":
            caller = next(user_frames(frame.f_back), None)
            if caller is not None:
                self._graph.site = Site(caller.f_code.co_filename, caller.f_lineno)
            return None
        self._graph.site = Site(frame.f_code.co_filename, frame.f_lineno)
        self._lines_left -= 1
        if self._lines_left < 0:
            raise Refusal(
                "python-state", "This code does not end.", "Give its loop a fixed length."
            )
        return self._on_line

    def _enter(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        for name, line in _globals_of(code).items():
            self._last_seen[name] = Site(code.co_filename, line)
            value = namespace.get(name)
            if value is np and "random" in code.co_names:
                self._last_seen["random"] = self._last_seen[name]
            if name in numbers.BUILTINS or getattr(value, "__module__", None) == "math":
                continue
            self._outside.add_global(namespace, name)
            if isinstance(value, types.ModuleType) and objects.is_users(
                vars(value).get("__file__") or "<frozen"
            ):
                for attribute in vars(value).keys() & code.co_names:
                    self._outside.add_global(vars(value), attribute)
        if id(namespace) not in self._entered:
            self._entered.add(id(namespace))
            self._rebind(namespace, numbers.BUILTINS)

    def _rebind(self, namespace: dict[str, Any], builtins: dict[str, Any]) -> None:
        new = {name: numbers.FUNCTIONS.get(id(value)) for name, value in namespace.items()}
        for name, value in (builtins | new).items():
            if value is not None:
                self._undo.append((namespace, name, namespace.get(name, _ABSENT)))
                namespace[name] = value


@contextlib.contextmanager
def no_python_draws() -> Iterator[None]:
    """Refuses a block that draws from Python's generator, which is left as it was."""
    before = random.getstate()
    try:
        yield
    finally:
        if random.getstate() != before:
            random.setstate(before)
            raise Refusal("python-state", "It draws Python's random numbers.", NO_RANDOM)


@functools.cache
def _globals_of(code: types.CodeType) -> dict[str, int]:
    """The globals that a function names, each with the last line that does."""
    lines, found, line = dict(dis.findlinestarts(code)), {}, code.co_firstlineno
    for instruction in dis.get_instructions(code):
        line = lines.get(instruction.offset) or line
        if instruction.opname.endswith("_GLOBAL"):
            found[instruction.argval] = line
    return found


def user_frames(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    """Those frames of a stack that run the original's code, the innermost first."""
    while frame is not None:
        if objects.is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def may_be_caught(frame: types.FrameType | None) -> bool:
    """Whether the original would handle an exception that was raised in `frame`."""
    for it in user_frames(frame):
        guarded = _guarded_lines(it.f_code.co_filename)
        if it.f_lineno in guarded if guarded is not None else _has_handler(it.f_code):
            return True
    return False


@functools.cache
def _has_handler(code: types.CodeType) -> bool:
    return any(it.opname == "POP_EXCEPT" for it in dis.get_instructions(code))


@functools.cache
def _guarded_lines(file: str) -> frozenset[int] | None:
    """The lines under a `try` with a handler, or a `suppress`. None without the source."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)) or "?")
    except SyntaxError:
        return None
    blocks = [
        node.body
        for node in ast.walk(tree)
        if (isinstance(node, ast.Try) and node.handlers)
        or (isinstance(node, ast.With) and any("suppress" in ast.dump(it) for it in node.items))
    ]
    spans = (range(body[0].lineno, (body[-1].end_lineno or 0) + 1) for body in blocks)
    return frozenset(itertools.chain.from_iterable(spans))
