"""Has each torch call of a step judged on its own inputs, and then its part of `backward()`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import pickle
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.backends.replay.calls import TorchCall
from samestep.compat_tests.comparing.observer import Observer
from samestep.compat_tests.comparing.referee import JudgedCall, Referee, Ruling, path_of
from samestep.compat_tests.comparing.repro import save_call
from samestep.compat_tests.comparing.results import Culprit, Phase, Place
from samestep.quirks.mends.recomputation import Resumable
from samestep.utils.modes import staying_active, unseen
from samestep.utils.torch_internals import in_backward, version_of
from samestep.utils.trees import tensors_in

# Their results depend on memory and not on values, or they compute nothing.
_UNCOMPUTED = re.compile(
    "empty|as_strided|resize|^set_|detach|requires_grad|hook|storage|deepcopy|record_"
)
_SUMS = (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor)
_MOST_REPETITIONS = 2


class Auditor:
    """Calls `finish` once the record has a culprit.

    Attributes:
        is_paused: the calls are the library's own.
    """

    def __init__(
        self,
        observer: Observer,
        referee: Referee,
        steps: frozenset[int],
        finish: Callable[[], NoReturn],
    ) -> None:
        self._observer, self._referee, self._steps, self._finish = observer, referee, steps, finish
        self._pid = os.getpid()
        self._repetitions: Counter[object] = Counter()
        self._is_waiting = False  # the referee has a call, and not yet its results
        self._open: _CallGradients | None = None
        self.is_paused: Callable[[], bool] = lambda: False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with _Again(self), _AuditMode(self):
            yield

    @property
    def is_on(self) -> bool:
        is_ours = os.getpid() == self._pid  # and not a loader's worker's
        is_free = is_ours and not (self._is_waiting or self.is_paused())
        return self._observer.step in self._steps and is_free

    # The forward pass

    def on_call(self, made: TorchCall) -> Any:
        if self._observer.phase == "update" and self._is_repetition(made):
            return made.run()
        with unseen():
            if (call := self._describe(made)) is not None:
                edges = {} if call.is_unordered else _edges_of(made.tensors)
                changes = made.is_in_place or made.kwargs.get("inplace") or made.name[:3] == "__i"
                first = made.tensors[0] if changes and edges else None
                saved = call.mapped(lambda t: t.detach().clone() if t is first else t.detach())
        if call is None:
            return made.run()
        torch.clear_autocast_cache()  # or two calls would share a node of the backward pass
        first_node = torch.autograd._get_sequence_nr()  # noqa: SLF001
        result, ruling = self.ruling_on(call, made.run)
        if ruling is not None:
            phase: Phase = "backward" if in_backward() and not edges else self._observer.phase
            self.accuse(made.function, ruling, phase, self._place(made.tensors))
        if edges:
            outputs = list(tensors_in(made.args[:1] if result is None else result))
            with unseen():
                gradients = _CallGradients(
                    self, made.function, saved, self._observer.locator.here()
                )
                gradients.hook(edges, outputs, first_node)
        return result

    def _is_repetition(self, made: TorchCall) -> bool:
        """An optimizer makes the same calls for each of its many parameters."""
        with unseen():
            shapes = [(tensor.shape, tensor.dtype) for tensor in made.tensors[:1]]
        is_small = all(shape.numel() < 2**16 for shape, _ in shapes)
        if is_small and self._observer.backend.capabilities.eager:  # and so cheap to judge
            return False
        place = None if made.is_question else self._observer.locator.here()
        key = self._observer.step, made.name, place, *shapes
        self._repetitions[key] += 1
        return self._repetitions[key] > _MOST_REPETITIONS

    def _is_on_device(self, made: TorchCall) -> bool:
        device, inputs = self._observer.backend.device.type, made.tensors
        if any(t.is_meta or torch._C._functorch.is_functorch_wrapped_tensor(t) for t in inputs):  # noqa: SLF001
            return False
        asked = made.kwargs.get("device")
        return any(t.device.type == device for t in inputs) or str(asked).startswith(device)

    def _describe(self, made: TorchCall) -> JudgedCall | None:
        device = self._observer.backend.device.type
        is_idle = made.is_question or made.is_read or made.name.startswith(".")
        if is_idle or _UNCOMPUTED.search(made.name) or not self._is_on_device(made):
            return None
        if any(tensor.layout is not torch.strided for tensor in made.tensors):
            self._observer.record.unjudged.add(f"{made.name} of a sparse tensor")
            return None

        def on_host(value: Any) -> Any:
            names_device = isinstance(value, torch.device | str) and str(value).startswith(device)
            return torch.device("cpu") if names_device else value

        casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        kwargs = {key: on_host(value) for key, value in made.kwargs.items()}
        autocast = torch.get_autocast_dtype(device) if casts else None
        return JudgedCall(path_of(made.function), tuple(map(on_host, made.args)), kwargs, autocast)

    def _place(self, inputs: Any) -> Place:
        place = self._observer.locator.here()
        with unseen():
            return place._replace(module=place.module or self._observer.owner_among(inputs))

    def ruling_on(self, call: JudgedCall, run: Callable[[], Any]) -> tuple[Any, Ruling | None]:
        """Send the call, and then what `run` makes of it, which is also returned."""
        referee, observer = self._referee, self._observer
        try:
            pickle.dumps(call.mapped(lambda tensor: None))
        except (pickle.PicklingError, AttributeError, TypeError):
            observer.record.unjudged.add(call.path)
            return run(), None
        with unseen():
            referee.send((sys.path, call.mapped(observer.read)))
        self._is_waiting = True
        try:
            result = run()
        except BaseException:
            if not isinstance(referee.receive(), str):
                referee.send(None)
            raise
        finally:
            self._is_waiting = False
        with unseen():
            results = list(tensors_in(result))
            if isinstance(answer := referee.receive(), str):
                observer.record.unjudged |= {call.path} if results else set()
                observer.record.has_other_draws |= answer == "random"
                return result, None
            results += [call.tensors[index] for index in answer if call.cotangents is None]
            referee.send([observer.read(tensor).to_dense() for tensor in results])
            observer.record.judged += 1
            return result, referee.receive()

    def accuse(self, func: Any, ruling: Ruling, phase: Phase, place: Place) -> NoReturn:
        observer, operation = self._observer, func.__name__
        has_parts = observer.backend.capabilities.eager and "torch.ops." not in ruling.call.path
        if has_parts and (inner := self._operator(func, ruling.call)):
            operation += f" ({inner})"
        about = observer.backend.name, operation, phase, observer.step
        error = min(ruling.error, sys.float_info.max)  # which JSON can hold
        observer.record.culprit = Culprit("operation", *about, error, ruling.allowed, *place)
        with unseen():
            observer.record.repro = save_call(ruling, observer.backend, observer.folder)
        self._finish()

    def _operator(self, func: Any, call: JudgedCall) -> str:
        """Make the call again, to see which of its ATen operators is wrong."""
        device, wrong = self._observer.backend.device, []

        def note(op: Any, ruling: Ruling) -> None:
            if call.cotangents is None or not torch.is_grad_enabled():
                wrong.append(str(op.overloadpacket))

        self._steps = frozenset()
        with unseen():
            again = call.mapped(lambda tensor: tensor.to(device, copy=True))
        autocast = torch.autocast(device.type, call.autocast, enabled=call.autocast is not None)
        with (
            contextlib.suppress(Exception),
            torch.enable_grad(),
            autocast,
            _OperatorAudit(self, note),
        ):
            again.run(func)  # the verdict stands without it
        return next(iter(wrong), "")

    # The backward pass

    def backward(self, run: Callable[[], Any]) -> Any:
        """Autograd also adds gradients up, between the nodes. Only an eager backend shows that."""
        is_eager = self._observer.backend.capabilities.eager
        with _OperatorAudit(self, self._on_sum, _SUMS) if is_eager else contextlib.nullcontext():
            result = run()
        self.turn_to(None)
        return result

    def _on_sum(self, func: Any, ruling: Ruling) -> None:
        place = self._observer.locator.here() if self._open is None else self._open.place
        self.accuse(func.overloadpacket, ruling, "backward", place)

    def turn_to(self, gradients: _CallGradients | None) -> None:
        """Autograd runs one call's nodes in a row, so the last call's are done."""
        if gradients is not self._open:
            done, self._open = self._open, gradients
            if done is not None:
                done.judge()


def _edges_of(inputs: list[Tensor]) -> dict[Any, int]:
    """Where the inputs' gradients go, each with its input's index."""
    pairs = enumerate(inputs if torch.is_grad_enabled() else ())
    return {get_gradient_edge(t)[:2]: index for index, t in pairs if t.requires_grad}


class _CallGradients:
    """Gathers what enters and leaves the autograd nodes that one call has made."""

    def __init__(self, auditor: Auditor, func: Any, call: JudgedCall, place: Place) -> None:
        self._auditor, self._func, self._call, self.place = auditor, func, call, place
        self._versions = list(map(version_of, call.tensors))
        self._cotangents: dict[int, Tensor] = {}
        self._gradients: dict[int, Tensor] = {}

    def hook(self, edges: dict[Any, int], outputs: list[Tensor], first_node: int) -> None:
        def is_new(node: Any) -> bool:
            is_leaf = node is None or hasattr(node, "variable")
            return not is_leaf and node._sequence_nr() >= first_node  # noqa: SLF001

        pairs = ((t.grad_fn, t.output_nr, index) for index, t in enumerate(outputs))
        ends: dict[Any, int] = {
            (node, number): index for node, number, index in pairs if is_new(node)
        }
        ends = {end: index for end, index in ends.items() if end not in edges}
        nodes: set[Any] = {node for node, _ in ends}
        waiting, exits = list(nodes), []
        while waiting:
            for position, edge in enumerate((node := waiting.pop()).next_functions):
                if edge in ends or "CopySlices" in node.name():
                    return  # one result feeds another, or a view was changed: no edge is its own
                if edge in edges:
                    exits.append((node, position, edges[edge]))
                elif is_new(edge[0]) and edge[0] not in nodes:
                    nodes.add(edge[0])
                    waiting.append(edge[0])
        for (node, number), index in ends.items():
            node.register_prehook(functools.partial(self._enter, number, index))
        for node, position, index in exits:
            node.register_hook(functools.partial(self._leave, position, index))

    def _enter(self, number: int, index: int, cotangents: Any) -> None:
        self._auditor.turn_to(self)
        if cotangents[number] is not None:
            self._cotangents[index] = cotangents[number]

    def _leave(self, position: int, index: int, gradients: Any, _: Any) -> None:
        self._auditor.turn_to(self)
        if (gradient := gradients[position]) is not None:
            with unseen(), torch.no_grad():
                earlier = self._gradients.get(index)
                self._gradients[index] = gradient if earlier is None else earlier + gradient

    def judge(self) -> None:
        cotangents, self._cotangents = self._cotangents, {}
        found, self._gradients = self._gradients, {}
        with unseen():
            are_same = self._versions == list(map(version_of, self._call.tensors))
        if not (cotangents and found and are_same and self._auditor.is_on):
            return
        call = dataclasses.replace(self._call, cotangents=cotangents, wanted=tuple(found))
        if ruling := self._auditor.ruling_on(call, lambda: list(found.values()))[1]:
            self._auditor.accuse(self._func, ruling, "backward", self.place)


class _AuditMode(TorchFunctionMode):
    def __init__(self, auditor: Auditor) -> None:
        super().__init__()
        self._auditor = auditor

    @torch._disable_dynamo  # noqa: SLF001
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # In a backward pass, an operator comes from a dispatch mode, and is part of some call.
        if not self._auditor.is_on or (isinstance(func, OpOverload) and in_backward()):
            return func(*args, **kwargs or {})
        if func not in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            return self._auditor.on_call(TorchCall.of(func, args, kwargs or {}))
        # It stays active for the calls of custom gradients.
        return self._auditor.backward(lambda: staying_active(self, func, args, kwargs or {}))


class _Again(Resumable):
    """Brings the audit into recomputations. XLA's updates would skip one that is `Resumable`."""

    def __init__(self, auditor: Auditor) -> None:
        super().__init__()
        self._auditor = auditor

    def resumed(self) -> contextlib.AbstractContextManager[object]:
        return _AuditMode(self._auditor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


class _OperatorAudit(TorchDispatchMode):
    """Judges ATen operators: all of them, or while the audit is on `only` some."""

    def __init__(
        self, auditor: Auditor, on_fault: Callable[[Any, Ruling], None], only: Any = ()
    ) -> None:
        super().__init__()
        self._auditor, self._on_fault, self._only = auditor, on_fault, only

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = functools.partial(func, *args, **kwargs or {})
        is_skipped = self._only and not (func in self._only and self._auditor.is_on)
        if is_skipped or _UNCOMPUTED.search(func.__name__):
            return run()
        if any(tensor.layout is not torch.strided for tensor in tensors_in(args)):
            return run()
        on_host = {key: value for key, value in run.keywords.items() if key != "device"}
        result, ruling = self._auditor.ruling_on(
            JudgedCall(f"torch.ops.{func}", args, on_host), run
        )
        if ruling is not None:
            self._on_fault(func, ruling)
        return result
