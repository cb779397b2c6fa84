"""Watches the original's bytecode as it runs, and tells the guards each name that it looks up."""

from __future__ import annotations

import builtins
import dis
import functools
import math
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from samestep.porting.ir.graph import Graph
from samestep.porting.tracing import guards, numbers
from samestep.porting.tracing.guards import ABSENT, EVERY_NAME, Outside
from samestep.porting.tracing.refusal import REWRITE, Refusal
from samestep.utils.callers import NOWHERE, Site, is_user_code

_ANY_ATTRIBUTE = ("__getattribute__", "__setattr__", "__getstate__", "__reduce_ex__")
_current = threading.local()


class Watch:
    """Traces one call: keeps `graph.site` current, and rebinds builtins in each module entered.

    Args:
        may_write: only undo a change outside the optimizer, instead of refusing it too.
    """

    def __init__(self, graph: Graph, outside: Outside, lines: int, may_write: bool) -> None:
        self._graph, self._outside, self._lines_left = graph, outside, lines
        self._may_write = may_write
        self._entered: set[int] = set()
        self._undo: list[tuple[dict[str, Any], str, Any]] = []
        self._seen: set[tuple[types.CodeType, int]] = set()
        self._last_seen: dict[str, Site] = {}
        self._imported: list[str] = []
        self._importing = self._awaits_instruction = False
        self._refusal: Refusal | None = None

    def call(self, function: Callable[[], Any]) -> Any:
        if self._outside.refusal is not None:
            raise self._outside.refusal
        if label := self._outside.change():
            raise Refusal("python-state", f"reads `{label}`, which changed during the capture.")
        self._rebind(vars(math), {})
        _current.outside = self._outside
        sys._getframe().f_trace_opcodes = True  # noqa: SLF001  # or Python 3.12 would report none
        sys.settrace(self._on_call)
        try:
            return function()
        except Refusal as refusal:
            self._record(refusal)
        finally:
            sys.settrace(None)
            _current.outside = None
            for namespace, name, value in reversed(self._undo):
                namespace.pop(name) if value is ABSENT else namespace.update({name: value})
            self._undo_writes()
            if self._refusal is not None:  # even if the original has caught it
                raise self._refusal

    def _undo_writes(self) -> None:
        if (label := self._outside.change()) is None:
            return
        self._outside.restore()
        if not self._may_write:
            reason = f"changes `{label}`, which is outside the optimizer, so no slot holds it."
            fix = "Keep it in `self.state`, in a group or in an attribute, as a number or tensor."
            site = self._last_seen.get(label.rpartition(".")[2], NOWHERE)
            self._refusal = self._refusal or Refusal("python-state", reason, fix, site)

    def _record(self, refusal: Refusal) -> None:
        refusal.site = self._graph.site if refusal.site == NOWHERE else refusal.site
        self._refusal = self._refusal or refusal

    def _on_call(self, frame: types.FrameType, event: str, arg: object) -> Any:
        code, caller = frame.f_code, frame.f_back
        if self._importing:
            return None
        if code.co_name == "<module>":
            self._importing = True
            return self._on_import
        if is_user_code(code.co_filename):
            if id(code) not in self._entered:
                self._enter(code)
            if id(frame.f_globals) not in self._entered:
                self._entered.add(id(frame.f_globals))
                self._rebind(frame.f_globals, _BUILTINS)
            frame.f_trace, frame.f_trace_opcodes = self._on_event, True
            return self._on_event
        module = frame.f_globals.get("__name__", "")
        by_the_original = caller is not None and caller.f_trace is not None
        if by_the_original and not module.startswith(__package__ or ""):
            self._recording_refusal(self._on_library_call, frame, module)
        return None

    def _enter(self, code: types.CodeType) -> None:
        outside, cells = self._outside, set(code.co_freevars) - {"__class__"}
        self._entered.add(id(code))
        if cells and code not in outside.codes and not outside.lenient:
            reason = f"calls `{code.co_name}` in a way that hides `{min(cells)}` from the guards."
            self._stop(reason, "Call it directly.")
        outside.codes.update(const for const in code.co_consts if isinstance(const, types.CodeType))

    def _on_import(self, frame: types.FrameType, event: str, arg: object) -> Any:
        self._importing = event != "return"
        return self._on_import

    def _on_library_call(self, frame: types.FrameType, module: str) -> None:
        try:
            guards.require_pure(module, frame.f_code.co_name)
        except Refusal as refusal:
            if not self._outside.lenient or isinstance(refusal, guards.DrawsRandom):
                raise
        self._outside.add_whole(list(frame.f_locals.values()))

    def _on_event(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if self._awaits_instruction and event == "line":  # no opcode events, so no guards
            self._stop("cannot be watched, as this Python reports no instructions.", REWRITE)
        self._awaits_instruction = event == "line"
        if event == "opcode":
            if self._imported or (frame.f_code, frame.f_lasti) not in self._seen:
                self._recording_refusal(self._on_instruction, frame)
        elif event == "return":
            if (caller := next(user_frames(frame.f_back), None)) is not None:
                self._graph.site = Site(caller.f_code.co_filename, caller.f_lineno)
        else:
            self._graph.site = Site(frame.f_code.co_filename, frame.f_lineno)
            self._lines_left -= 1
            if event == "exception" and isinstance(arg[1], Refusal):
                self._record(arg[1])
            elif self._lines_left < 0:
                self._stop("does not end.", "Give its loop a fixed length.")
        return self._on_event

    def _on_instruction(self, frame: types.FrameType) -> None:
        outside, (operation, name) = self._outside, instruction_at(frame.f_code, frame.f_lasti)
        self._seen.add((frame.f_code, frame.f_lasti))
        while self._imported:  # the last instruction has finished importing it
            outside.add(self._imported[-1], sys.modules.get(self._imported.pop()))
        if operation == "IMPORT_NAME":
            self._imported = _modules_called(name, frame.f_globals.get("__package__") or "")
        elif operation.endswith(("_GLOBAL", "_NAME", "_GLOBALS")):
            self._last_seen[name] = self._graph.site
            outside.add_global(frame.f_globals, frame.f_builtins, name)
        elif operation.endswith(("_ATTR", "_METHOD", "IMPORT_FROM")):
            self._last_seen[name] = self._graph.site
            outside.add_name(EVERY_NAME if name in _ANY_ATTRIBUTE else name)
        elif operation == "MATCH_CLASS":
            outside.add_name(EVERY_NAME)

    def _stop(self, reason: str, fix: str) -> NoReturn:
        self._record(refusal := Refusal("python-state", reason, fix))
        raise refusal

    def _recording_refusal(self, function: Callable[..., None], *args: Any) -> None:
        try:
            function(*args)
        except Refusal as refusal:  # which ends the tracing, so no event would show it
            self._record(refusal)
            raise

    def _rebind(self, namespace: dict[str, Any], shims: dict[str, Any]) -> None:
        new = {name: shim for name, shim in shims.items() if name not in namespace}
        new |= {name: numbers.FUNCTIONS.get(id(value)) for name, value in namespace.items()}
        for name, value in new.items():
            if value is not None:
                self._undo.append((namespace, name, namespace.get(name, ABSENT)))
                namespace[name] = value


def _modules_called(name: str, package: str) -> list[str]:
    """The modules that an import of `name` may give, from inside `package`."""
    parts = package.split(".")
    relative = [".".join([*parts[:end], name]).strip(".") for end in range(len(parts) + 1)]
    return [name.partition(".")[0], *relative]


def _by_name(function: Callable[..., Any]) -> Callable[..., Any]:
    def reported(holder: Any, name: Any, *rest: Any) -> Any:
        if (outside := getattr(_current, "outside", None)) is not None:
            outside.add_name(name)
        return function(holder, name, *rest)

    return reported


def _vars(*holder: Any) -> Any:
    if (outside := getattr(_current, "outside", None)) is not None:
        outside.add_name(EVERY_NAME)
    return vars(*holder) if holder else sys._getframe(1).f_locals  # noqa: SLF001


_BUILTINS = numbers.BUILTINS | {"vars": _vars}
_BUILTINS |= {name: _by_name(vars(builtins)[name]) for name in ("getattr", "hasattr", "setattr")}
guards.REPLACED |= dict.fromkeys(map(id, _BUILTINS.values()), ABSENT)
guards.REPLACED |= {id(shim): shim.__wrapped__ for shim in numbers.FUNCTIONS.values()}


def instruction_at(code: types.CodeType, offset: int) -> tuple[str, Any]:
    """The operation that a frame is about to run, and its argument."""
    return _decoded(code).get(offset, ("", None))


@functools.lru_cache(maxsize=1024)
def _decoded(code: types.CodeType) -> dict[int, tuple[str, Any]]:
    decoded: dict[int, tuple[str, Any]] = {}
    following = "", None
    for instruction in reversed(list(dis.Bytecode(code))):
        if instruction.opname != "EXTENDED_ARG":  # which is reported in place of what it extends
            following = instruction.opname, instruction.argval
        decoded[instruction.offset] = following
    return decoded


def user_frames(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    """The frames of a stack that run the original's code, innermost first."""
    while frame is not None:
        if is_user_code(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back
