"""Decides what Python does with a traced number: a branch, an index, a string or an error."""

from __future__ import annotations

import operator
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from samestep.porting.ir.graph import MANY, VARYING, Graph, Key, Node, evaluate
from samestep.porting.tracing import objects, watching
from samestep.porting.tracing.refusal import Refusal
from samestep.utils.callers import Site

_MOST_TURNS = 24  # how often one parameter may meet one branch
_LONGEST_TABLE = 16  # the most items of a list that a count may index


class Probed(BaseException):
    """An error was raised on trial, to see whether the original handles it."""


class IndexesByCount(BaseException):
    """A list is indexed by a step count. That count `is_own` if each parameter has its own."""

    def __init__(self, is_own: bool) -> None:
        self.is_own = is_own


class Fork(NamedTuple):
    """A branch that all parameters take alike: a line, and how often each has met it before."""

    site: Site
    turn: int


class Decision(NamedTuple):
    fork: Fork
    param: int | None
    group: int | None
    taken: bool


class Branching:
    """The path that one run of the original takes.

    Args:
        handled: for each error that has been probed, whether the original catches it.

    Attributes:
        decisions: the side taken at each condition on the device's values.
        guards: the values of expressions of the options. The run is valid while they hold.
        failures: each condition under which the original would raise, with the error.
        probe: the error that was raised on trial, and where.
        text_site: where the original formatted a number that is on the device.
    """

    def __init__(
        self,
        graph: Graph,
        options: Mapping[Key, float],
        choose: Callable[[Fork, Any], bool],
        handled: Mapping[Any, bool] | None = None,
        has_tables: bool = False,
    ) -> None:
        self.graph, self._options, self._choose = graph, options, choose
        self._handled, self._has_tables = handled, has_tables
        self.decisions: dict[Node, Decision] = {}
        self.guards: dict[Node, Any] = {}
        self.failures: dict[Node, tuple[Site, BaseException]] = {}
        self.probe: tuple[Any, BaseException] | None = None
        self.text_site: Site | None = None
        self._turns: Counter[Any] = Counter()
        self._focus: int | None = None  # the parameter that was read last

    def decide(self, condition: Node) -> bool:
        if condition.level != VARYING:
            return bool(self.value_of(condition, ""))
        if self.probe is not None:  # the original has gone on, so it handles that error
            raise Probed
        if condition not in self.decisions:
            param, group = condition.param, condition.group
            if param == MANY and self._focus is not None:
                param, group = self._focus, self.graph.group_of.get(self._focus)
            elif param is None and group == MANY:  # as in comparing one `lr` with the largest
                group = next((arg.group for arg in condition.inputs if arg.group != MANY), None)
                group = MANY if group is None else group
            fork = Fork(self.graph.site, self._turns[self.graph.site, param, group])
            self._turns[self.graph.site, param, group] += 1
            if fork.turn > _MOST_TURNS:
                reason = "loops for as long as a value on the device says, without a bound."
                raise Refusal("host-read", reason, "Give the loop a fixed length.")
            taken = self._choose(fork, (param, group))
            self.decisions[condition] = Decision(fork, param, group, taken)
        return self.decisions[condition].taken

    def value_of(self, node: Node, use: str) -> Any:
        if node.level == VARYING:
            reason = f"has a number that changes from step to step and {use}."
            raise Refusal("host-read", reason, "Use arithmetic, `math` or tensor operations on it.")
        if node not in self.guards:
            self.guards[node] = self._on_host(lambda: evaluate([node], self._options)[0])
        return self.guards[node]

    def index_of(self, number: Any) -> int:
        """A count modulo a small `n` is followed as a branch with `n` sides."""
        node = number.node.args[0] if number.node.op == "trunc" else number.node
        size = node.args[1].args[0] if node.op == "mod" and node.args[1].op == "const" else 0
        if node.level != VARYING or not 0 < size <= _LONGEST_TABLE or node.param == MANY:
            return operator.index(self.value_of(number.node, "is used as an index or a count"))
        if not self._has_tables or node.param is not None:
            raise IndexesByCount(is_own=node.param is not None)
        return next((index for index in range(int(size) - 1) if number == index), int(size) - 1)

    def text_of(self, node: Node, specification: str) -> str:
        if node.level != VARYING and node.is_number:
            return format(self.value_of(node, ""), specification)
        self.text_site = self.text_site or self.graph.site  # harmless only in an error's message
        return "<a number on the device>"

    def raise_if(self, condition: Node, error: BaseException, checked: bool = True) -> None:
        """Branch if the original handles `error`. If not, and `checked`, each step tests for it."""
        handled: bool | None = condition.level != VARYING
        if not handled and self._handled is not None and isinstance(error, Exception):
            frames = watching.user_frames(sys._getframe())  # noqa: SLF001
            where = type(error), *((frame.f_code, frame.f_lineno) for frame in frames)
            if (handled := self._handled.get(where)) is None:
                self._probe(where, error)
        if handled and self.decide(condition):
            raise error
        if checked and not handled:
            self.failures.setdefault(condition, (self.graph.site, error))

    def _probe(self, where: Any, error: BaseException) -> NoReturn:
        if self.probe is not None:
            raise Probed
        self.probe = where, error
        raise error

    def _on_host(self, function: Callable[[], Any]) -> Any:
        with objects.unrecorded():
            return function()
