"""Records the operations and constants that a function's Python issues on small dummy tensors.

It uses only this thread's modes, where torch's own tracers set flags that every thread sees.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch as dispatch

from samestep.engine.fusion.operations import COUNT, POWERS, REDUCTIONS, name_of
from samestep.engine.rules.rule import Options, RuleFunction, State, Update, name_of_rule
from samestep.utils.callers import OURS_AND_TORCHS, is_user_code, raising_site
from samestep.utils.ops import op_info
from samestep.utils.trees import tensors_in

DRAWS = "draws from Python's or numpy's global generator."
Constants = tuple[tuple[str, torch.dtype], ...]  # as text, in which NaN equals NaN

_IMMUTABLE = (int, float, str, slice, NoneType, EllipsisType, torch.dtype, torch.device)
_SAME_FOR_A_DUMMY = {"dtype", "device", "is_floating_point", "is_cpu", "is_cuda", "new_tensor"}


class Unfit(BaseException):
    """Why a function must run on the real tensors. A rule's own `except Exception` misses this."""

    def __init__(self, reason: str, is_error: bool = False) -> None:
        self.reason, self.is_error = reason, is_error  # an error only under fused=True


class Ref(NamedTuple):
    """An input or an operation's result. A position below 0 counts the constants, from -1."""

    position: int
    dtype: torch.dtype
    shape: tuple[int, ...] | None  # None for a Python number


class Tape(NamedTuple):
    """Functions with equal `nodes` do the same, but for the values of their constants."""

    nodes: tuple[tuple[Any, Any, Any, Any], ...]  # an operation, its args and kwargs, and a `Ref`
    result: Any
    constants: Constants
    inputs: Sequence[Tensor]
    calls: Sequence[tuple[Any, Any]]  # torch's functions with their results, then its own result


@dataclass(frozen=True)
class Audited:
    """A user's function in one step. It equals any other that issues the same operations."""

    function: RuleFunction = field(compare=False)
    graph: Any = None
    constants: Constants = field(default=(), compare=False)

    def __post_init__(self) -> None:
        vars(self).update(__qualname__=name_of_rule(self.function))

    def __call__(self, weight: Tensor, grad: Tensor, state: State, options: Options) -> Update:
        mode = dispatch._get_current_dispatch_mode()  # noqa: SLF001
        flags = vars(mode) if isinstance(mode, _RuleRecorder) else {}
        flags["in_users_code"] = True
        update = self.function(weight, grad, state, options)
        flags["in_users_code"] = False
        return update


def record(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Tape:
    """Raises `Unfit` before any other tensor is written, and rewinds a global RNG that it uses."""
    recorder, states = _RuleRecorder(inputs), _rng_states()
    queries = _QueryRecorder(recorder)
    dispatch._push_mode(recorder)  # noqa: SLF001  # `with` would set global flags
    try:
        with torch.no_grad(), queries:
            result = function(*inputs)
        calls = [*queries.calls, (_key(result, recorder.alive), recorder)]
        result = recorder.frozen(result)
    except (Exception, Unfit) as error:  # a true bug will be raised again on the real tensors
        file, line = raising_site(error, is_user_code)
        where = f"at {file}:{line} " if line else ""
        unfit = error if isinstance(error, Unfit) else Unfit(f"fails on dummies: {error!r:.160}.")
        raise Unfit(where + unfit.reason, unfit.is_error) from None
    finally:
        dispatch._pop_mode()  # noqa: SLF001
        _refuse_draws(states, function, inputs, queries.calls)
    return Tape(tuple(recorder.nodes), result, tuple(recorder.constants), inputs, calls)


def repeats(function: Callable[..., Any], tape: Tape, first: Tensor | None = None) -> bool:
    """Whether it makes the tape's very calls again. That computes nothing, and so is quick.

    `first` replaces the first input.
    """
    if first is None:
        states, same = _rng_states(), repeats(function, tape, tape.inputs[0])
        _refuse_draws(states, function, tape.inputs, tape.calls[:-1])
        return same
    last, recorder = tape.calls[-1]
    known = recorder.alive | {id(first): tape.inputs[0]}
    try:
        with _Replay(tape.calls, known) as replay:
            result = function(first, *tape.inputs[1:])
        return next(replay.calls)[1] is recorder and _key(result, known) == last
    except (Exception, Unfit):
        return False


def calls_id(function: Callable[..., Any], tape: Tape) -> bool:
    """Whether the user's code may call `id`, which no tensor can see. This slows the thread."""
    if sys.getprofile() is not None:  # a profiler already holds the hook
        return True
    callers = []

    def on_call(frame: Any, event: str, callee: Any) -> None:
        if callee is id:
            callers.append(frame.f_code.co_filename)

    sys.setprofile(on_call)
    try:
        _replay(function, tape.inputs, tape.calls[:-1])
    finally:
        sys.setprofile(None)
    return not all(file.startswith(OURS_AND_TORCHS) for file in callers)


def _rng_states() -> list[Any]:
    return [random.getstate(), np.random.get_state(legacy=False)]


def _advanced(before: list[Any], after: list[Any]) -> set[int]:
    return {index for index in (0, 1) if pickle.dumps(before[index]) != pickle.dumps(after[index])}


def _refuse_draws(before: list[Any], function: Any, inputs: Any, calls: Any) -> None:
    """If `function` has drawn from Python's or numpy's global RNG, rewind that and raise `Unfit`.

    Another thread may have drawn instead, and must not be rewound. A replay computes nothing, so
    it keeps the GIL too steadily for another thread to get into every one.
    """
    now, drawn = _rng_states(), {0, 1}
    if not _advanced(before, now):
        return
    for _ in range(5):
        _replay(function, inputs, calls)
        earlier, now = now, _rng_states()
        if not (drawn := drawn & _advanced(earlier, now)):
            return
    for index in drawn:
        (random.setstate, np.random.set_state)[index](before[index])
    raise Unfit(DRAWS) from None


def _replay(function: Any, inputs: Any, calls: Any) -> None:
    with contextlib.suppress(Exception, Unfit), _Replay(calls, None):
        function(*inputs)


def _key(value: Any, known: dict[int, Tensor]) -> Any:
    """Equal only for what cannot have changed in between."""
    if isinstance(value, list | tuple):
        return [id(known[id(item)]) if id(item) in known else _key(item, known) for item in value]
    return repr(value) if isinstance(value, _IMMUTABLE) else object()


class _Replay(TorchFunctionMode):
    records_rule = True

    def __init__(self, calls: Sequence[tuple[Any, Any]], known: dict[int, Tensor] | None) -> None:
        self.calls, self._known = iter(calls), known  # with no `known`, nothing is compared

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, result = next(self.calls)
        if self._known and call != (func, _key((*args, *(kwargs or {}).items()), self._known)):
            raise Unfit("has changed.")
        return result


@functools.cache
def _traits(op: Any) -> tuple[str, bool, bool, bool]:
    """Its name, whether it draws, whether it writes, and whether its numbers are mere operands."""
    name, info = name_of(op), op_info(op)
    return name, info.is_random, bool(info.written), not (op.is_view or name in REDUCTIONS)


class _RuleRecorder(dispatch.TorchDispatchMode):
    in_users_code = False  # whose numbers become constants, and which may not see shapes
    in_call = False  # of a Python function of torch's, which `_QueryRecorder` has seen

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.nodes: list[Any] = []
        self.constants: list[tuple[str, torch.dtype]] = []
        self.tokens: dict[float, Ref] = {}  # numbers that stand for a tensor, as in `alpha=lr`
        self.refs = {id(t): Ref(position, t.dtype, t.shape) for position, t in enumerate(inputs)}
        self.alive = {id(tensor): tensor for tensor in inputs}  # so that no id is used twice

    def knows(self, value: Any) -> bool:
        return any(id(tensor) in self.refs for tensor in tensors_in(value))

    def frozen(self, value: Any, as_constant: bool = False) -> Any:
        ref = self.tokens.pop(value, None) if type(value) is float else self.refs.get(id(value))
        if ref is not None:
            return ref
        if isinstance(value, Tensor):
            if value.numel() != 1 or not value.is_cpu or value.is_complex():
                raise Unfit("reads a tensor that it was not given, other than a number on the CPU.")
            number, dtype, shape = value.item() * 1, value.dtype, value.shape
        elif as_constant and type(value) in (int, float):
            number, dtype, shape = value, torch.int64 if type(value) is int else torch.float64, None
        else:
            return tuple(map(self.frozen, value)) if isinstance(value, list | tuple) else value
        self.constants.append((repr(number), dtype))
        return Ref(-len(self.constants), dtype, shape)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, draws, writes, as_constant) = kwargs or {}, _traits(op)
        if draws:
            raise Unfit(f"draws random numbers with {name}.")
        if writes and not all(id(t) in self.refs for t in tensors_in(kwargs.get("out", args[0]))):
            raise Unfit("modifies a tensor that it was not given.")
        is_foreign = args and id(args[0]) not in self.refs and not self.knows((args, kwargs))
        if is_foreign and list(tensors_in(args)):
            return op(*args, **kwargs)  # it only prepares a constant
        if not self.in_call:
            raise Unfit("runs compiled code, whose branches cannot be seen.")
        if name == "_local_scalar_dense":
            token = 0.6180339887 + len(self.tokens) / 64
            self.tokens[token] = self.refs[id(args[0])]._replace(shape=None)
            return token if args[0].is_floating_point() else 1
        is_special = name == "pow" and not isinstance(args[1], Tensor) and args[1] in POWERS
        as_constant = as_constant and self.in_users_code and not is_special
        given = tuple([self.frozen(value, as_constant) for value in args])
        named = tuple([(key, self.frozen(value, as_constant)) for key, value in kwargs.items()])
        result, ref = op(*args, **kwargs), None
        for tensor in (result,) if isinstance(result, Tensor) else tensors_in(result):
            ref = self.refs.setdefault(id(tensor), Ref(len(self.alive), tensor.dtype, tensor.shape))
            self.alive[id(tensor)] = tensor
        self.nodes.append((op, given, named, ref if isinstance(result, Tensor) else None))
        return result


class _QueryRecorder(TorchFunctionMode):
    """Sees what Python asks of a tensor. `numel()` and `item()` give tensors that are recorded."""

    records_rule = True

    def __init__(self, recorder: _RuleRecorder) -> None:
        self._recorder, self.calls = recorder, list[Any]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = func, _key((*args, *(kwargs or {}).items()), self._recorder.alive)
        self._recorder.in_call = True
        self.calls.append((call, result := self._answer(func, args, kwargs or {})))
        self._recorder.in_call = False
        return result

    def _answer(self, func: Any, args: Any, kwargs: Any) -> Any:
        recorder = self._recorder
        if func is Tensor.item and recorder.knows(args) and args[0].is_floating_point():
            return args[0].to(torch.float64, copy=True).view(())
        result = func(*args, **kwargs)
        if recorder.tokens:
            remedy = "read no value, and write `n ** 0.5` for `math.sqrt(n)`"
            by_size = func is Tensor.__bool__ and any(node[0] is COUNT for node in recorder.nodes)
            raise Unfit(f"converts a tensor or a size. Use `torch.where`, {remedy}.", not by_size)
        if id(result) in recorder.refs or not recorder.knows((args, kwargs)):
            return result
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        is_known = name in _SAME_FOR_A_DUMMY or name == "__setitem__" or recorder.knows(result)
        if is_known or (args[0].is_meta and not isinstance(result, Tensor)):  # of the real shape
            return result
        if name == COUNT and result > 1:
            count = args[0].new_ones((), dtype=torch.float64)
            recorder.nodes[-1] = COUNT, (), (), recorder.refs[id(count)]
            return count
        if recorder.in_users_code:
            what = "branches on the size, or uses it," if name == "__len__" else "looks at shapes"
            raise Unfit(f"{what} by `{name}`. Do that in `rule_for`.", name == "__len__")
        return result
