"""Applies the mends in one thread, for as long as a block lasts."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from samestep.quirks.findings import Finding
from samestep.quirks.mends import inference, narrow
from samestep.quirks.mends.detours import Handler, diverted, unseen
from samestep.quirks.mends.experts import rows
from samestep.quirks.mends.experts.routing import ROUTERS, Routing
from samestep.quirks.mends.experts.rowwise import Call
from samestep.quirks.mends.recomputation import DETOURS, Resumable
from samestep.quirks.mends.table import MENDS, Mend
from samestep.utils.hooks import UnsavedHook
from samestep.utils.trees import map_tensors, tensors_in


class _ThreadMends(threading.local):
    def __init__(self) -> None:
        self.mender: Mender | None = None
        self.is_suspended = False
        self.forwards: list[tuple[nn.Module, contextlib.ExitStack]] = []


_thread = _ThreadMends()
_signature = functools.cache(inspect.signature)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Apply no mend, as in an optimizer's update, which must be the same outside a step."""
    outer, _thread.is_suspended = _thread.is_suspended, True
    try:
        yield
    finally:
        _thread.is_suspended = outer


def is_suspended() -> bool:
    return _thread.is_suspended


class Mender:
    """The mends for some vendors.

    Args:
        own: an adapter's rewrites, by call, in place of the table's.

    Attributes:
        used: the names of those that have rewritten a call.
        device_type: the backend's, unless that is the CPU.
        report: is told why a mend must read the host, which a backend may then refuse.
    """

    def __init__(self, *vendors: str, own: Mapping[str, Callable[..., Any]] | None = None) -> None:
        self.used: set[str] = set()
        self.device_type = ""
        self.report: Callable[[Finding], None] = lambda finding: None
        self._vendors, self._own = vendors, own or {}
        self._by_call: dict[str, list[Mend]] = {}
        for mend in MENDS:
            for call in mend.calls if set(mend.vendors) & set(vendors) else ():
                rewrite = self._own.get(call, mend.rewrite)
                self._by_call.setdefault(call, []).append(mend._replace(rewrite=rewrite))
        self._paths = [call for call in self._by_call if ":" in call]

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Mender, own=self._own), self._vendors

    def __deepcopy__(self, memo: object) -> Mender:
        return self  # a copied model still reports to its backend

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Rewrite what this thread calls in the block."""
        if _thread.mender is not None:
            yield
            return
        routing, handled = Routing(self.report), sys.exc_info()[1]
        try:
            with _MendingMode(self, self._paths, routing).resumed():
                yield
        finally:
            outliving = narrow.outliving(self.device_type or "cpu")
        if sys.exc_info()[1] is handled:  # a hook or a loop ends the block even after an error
            routing.finish()
            for finding in outliving:
                self.report(finding)

    def follow(self, model: nn.Module) -> None:
        """Be active in `model`'s forward pass, for loops that mark no step."""
        begin, end = UnsavedHook(self.begin_forward), UnsavedHook(self.end_forward)
        hooked = end in model._forward_hooks.values()  # noqa: SLF001
        if not hooked and not isinstance(model, torch.jit.ScriptModule):
            model.register_forward_pre_hook(begin, prepend=True)
            model.register_forward_hook(end, always_call=True)

    # Released pickles name these two.

    def begin_forward(self, module: nn.Module, args: object) -> None:
        if not torch.compiler.is_dynamo_compiling() and _thread.mender is None:
            _thread.forwards.append((module, block := contextlib.ExitStack()))
            block.enter_context(self.active())

    def end_forward(self, module: nn.Module, args: object, output: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        if _thread.forwards and _thread.forwards[-1][0] is module:
            _thread.forwards.pop()[1].close()

    def knows(self, call: str) -> bool:
        return call in self._by_call and not _thread.is_suspended

    def rewrite(self, call: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of the first mend that takes this call, or `NotImplemented`."""
        for mend in self._by_call[call] if self.knows(call) else ():
            try:
                _signature(mend.rewrite).bind(*args, **kwargs)
            except TypeError:  # another overload, such as one with `out=`
                continue
            if (result := mend.rewrite(*args, **kwargs)) is not NotImplemented:
                self.used.add(mend.name)
                return result
        return NotImplemented


class _MendingMode(Resumable):
    """Matches functions by name, since Cerebras replaces many of them with wrappers."""

    def __init__(self, mender: Mender, paths: Sequence[str], routing: Routing) -> None:
        super().__init__()
        self._mender, self._paths, self._routing = mender, paths, routing
        self.device_type = mender.device_type
        self._detours = DETOURS | rows.DETOURS | {path: _handler(path) for path in paths}

    def as_it_is(self) -> _MendingMode:
        return _MendingMode(self._mender, self._paths, self._routing.resumed())

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        outer, _thread.mender = _thread.mender, self._mender
        try:
            with diverted(self._detours), self:
                yield
        finally:
            _thread.mender = outer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        call, routing = getattr(func, "__name__", ""), self._routing
        if torch.is_inference_mode_enabled() and inference.must_leave(call, args, kwargs):
            with torch.inference_mode(False), torch.no_grad():
                return self.__torch_function__(func, types, args, kwargs)
        is_followed = not (routing.is_busy or _thread.is_suspended)
        if routing.device and is_followed and routing.is_concerned(call, (args, kwargs)):
            name = getattr(func.__self__, "__name__", "") if call == "__get__" else call
            if (result := self._routed(Call(name, func, args, kwargs))) is not NotImplemented:
                return result
        if getattr(func, "__module__", None) == "torch.nn.functional":
            call = f"F.{call}"
        result = (
            self._mended(call, func, args, kwargs) if self._mender.knows(call) else NotImplemented
        )
        result = func(*args, **kwargs) if result is NotImplemented else result
        if call in ROUTERS and is_followed:
            routing.note_router(call, (args, kwargs), result)
        return result

    def _mended(self, call: str, func: Any, args: Any, kwargs: Any) -> Any:
        result = None
        try:
            with self:  # what a rewrite calls may need a mend too
                result = self._mender.rewrite(call, args, kwargs)
        finally:
            if result is not NotImplemented:
                _raise_as_torch_would(func, args, kwargs)
        return result

    def _routed(self, call: Call) -> Any:
        self._routing.is_busy = True
        try:
            with self:
                return self._routing.run(call)
        finally:
            self._routing.is_busy = False
            if self._routing.has_padded:
                self._mender.used.add("experts")


def _raise_as_torch_would(func: Any, args: Any, kwargs: Any) -> None:
    """On the CPU, also make the original call on copies, so that it raises torch's own errors."""
    with unseen(), torch.no_grad():
        if {tensor.device.type for tensor in tensors_in((args, kwargs))} == {"cpu"}:
            args, kwargs = map_tensors(torch.clone, (args, kwargs))
            with torch.random.fork_rng(devices=[], device_type="cpu"):
                func(*args, **kwargs)


@functools.cache
def _handler(path: str) -> Handler:
    def handle(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = _thread.mender.rewrite(path, args, kwargs) if _thread.mender else NotImplemented
        return original(*args, **kwargs) if result is NotImplemented else result

    return handle
