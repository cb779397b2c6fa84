"""The three Cerebras backends: a wafer cluster, the vendor's CPU mode, and offline lowering.

The vendor traces a step once and replays it, so whatever Python decided stays decided.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import cerebras.pytorch as cstorch
import torch
from cerebras.appliance.cluster.config import CSCONFIG_PATH
from cerebras.pytorch.lib import cerebras_pytorch_lib
from cerebras.pytorch.utils.step_closures import StepClosureContext
from torch import Tensor, nn

from samestep._errors import SetupError
from samestep._migrations import nothing
from samestep.backends.base import Backend, Capabilities, P, R
from samestep.backends.cerebras import feeding
from samestep.backends.cerebras.body import WaferBody
from samestep.backends.cerebras.execution import Execution, plain_copy
from samestep.backends.cerebras.ir import read_lowering
from samestep.backends.cerebras.mends import (
    REWRITES,
    assignable_device,
    register_rewrites,
    restore_methods,
    unsave_hooks,
)
from samestep.backends.cerebras.proxy import OptimizerProxy
from samestep.backends.cerebras.reading import HostReader
from samestep.backends.cerebras.watching import TraceWatch
from samestep.backends.inspector import Inspector, Lowering
from samestep.backends.replay.body import marked_step, unwatched
from samestep.backends.saving import serve_save_pretrained
from samestep.data import Batches, LoaderSource, Position, ReadPlan, Split
from samestep.data.batches import check_steps
from samestep.loop.batching import read_plan
from samestep.loop.bodies import LoopBody, current_body
from samestep.quirks import wafer
from samestep.quirks.findings import CEREBRAS, Finding, PortabilityError, distinct
from samestep.quirks.host_tensors import frozen_input
from samestep.quirks.mends import Mender, suspended
from samestep.quirks.rewrites import kernels
from samestep.quirks.wafer_loops import read_before_the_end
from samestep.state.slots import Slot
from samestep.utils.callers import calling_site
from samestep.utils.tempdirs import plain_folder
from samestep.utils.trees import tensors_in


class _CerebrasMode(Backend):
    """The base of the three modes."""

    capabilities = Capabilities(
        ranks=False, eager=False, retrace=False, decompositions=False, float64=False
    )

    def __init__(
        self,
        backend_type: str,
        *,
        timeout: float | None = None,
        checkpoint_steps: int | None = None,
        half_dtype: str = "bfloat16",
        **vendor_options: Any,
    ) -> None:
        self.check_ranks(int(os.environ.get("WORLD_SIZE", os.environ.get("HOROVOD_SIZE", 1))))
        if cstorch.current_backend(raise_exception=False, raise_warning=False) is not None:
            raise SetupError(
                "Cerebras allows one backend in a process, and this process has one. "
                f"Run {self.name} in a process of its own."
            )
        if self.evidence != "hardware" and "artifact_dir" not in vendor_options:
            self._scratch = plain_folder()  # the vendor puts its path in a shell command, unquoted
            vendor_options["artifact_dir"] = self._scratch.name
        self._vendor = cstorch.backend(backend_type, **vendor_options)
        if self._vendor.is_csx:  # its default, float16, would need a loss scaler
            cstorch.amp.set_half_dtype(half_dtype)
            register_rewrites()
            config = self._vendor.device.config
            config.enabled = not config.drop_data  # or `tensor.to(device)` would drop its values
        super().__init__(self._vendor.torch_device, timeout=timeout)
        self._checkpoint_steps = checkpoint_steps
        self._stand_ins: WeakKeyDictionary[Any, OptimizerProxy] = WeakKeyDictionary()
        self._executor: Any = None
        self._run = wafer.ReplayedLoop()
        self._execution: Execution | None = None  # only on the wafer's device
        self._modules: WeakSet[nn.Module] = WeakSet()
        self._watch: TraceWatch | None = None
        self._lost: WeakKeyDictionary[nn.Module, Finding] = WeakKeyDictionary()  # and why
        self._traced_callbacks: list[Callable[[], None]] | None = None
        self._mender = Mender(CEREBRAS, own=REWRITES)
        self._mender.device_type = self.device.type
        self._mender.report = lambda finding: self._refuse([finding])
        self._reader = HostReader(self) if self._vendor.is_csx else None

    @property
    def mends_used(self) -> Set[str]:  # type: ignore[override]
        return self._mender.used | kernels.used

    @classmethod
    def versions(cls) -> dict[str, str]:
        return super().versions() | {"cerebras-pytorch": cstorch.__version__}

    @classmethod
    def check_ranks(cls, ranks: int) -> None:
        if ranks > 1:
            raise SetupError(
                f"To a program, a Cerebras cluster is one rank, not {ranks}. Ask for one, and "
                "for more wafers with `cluster_config=ClusterConfig(num_csx=...)`."
            )

    def vendor_optimizer(self, optimizer: torch.optim.Optimizer) -> Any:
        """`optimizer` as the `cstorch.optim.Optimizer` that `cstorch.sparse` demands."""
        return self._stand_ins[optimizer]

    def scalars(self, values: Sequence[float], dtype: torch.dtype) -> list[Tensor]:
        # Constants of the graph. An uploaded tensor would be an input that nothing feeds.
        return [torch.full((), value, dtype=dtype, device=self.device) for value in values]

    def to_host(self, tensor: Tensor) -> Tensor:
        if tensor.device.type == "cpu":
            return tensor.detach()
        if self._execution is not None and StepClosureContext.step_closure_stack:
            self._require_checkpoint_step()
        elif (body := self._wafer_body()) is not None and not body.is_paused:
            return tensor.cpu().detach()  # a read like any other
        elif self._execution is not None:
            self._refuse(self._unreadable(tensor) or [read_before_the_end(calling_site())])
        self._require_weights()
        # The vendor crashes on reading what it has dropped, or has only recorded so far.
        if self._vendor.device.config.drop_data:
            raise SetupError(f"{self.name} keeps no values. Select cerebras:cpu to read them.")
        if self._executor is None and not cerebras_pytorch_lib.has_backend_data(tensor):
            self._vendor._impl.initial_mark_step()  # noqa: SLF001
        return plain_copy(self._vendor.to_cpu(tensor))

    def allocate(self, slot: Slot, param: Tensor) -> Tensor:
        if isinstance(slot.initial, str):
            return super().allocate(slot, param)
        shape = param.shape if slot.shape is None else slot.shape
        return self.full(shape, slot.initial, slot.dtype_beside(param))

    def assign(self, tensor: Tensor, value: Tensor) -> None:
        super().assign(tensor, value.to(tensor.dtype).to(self.device))

    def initializing(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self._vendor.is_tracing else self._vendor.device

    def step(self, function: Callable[P, R]) -> Callable[P, R]:
        callbacks: list[Callable[[], None]] = []

        def traced(*args: P.args, **kwargs: P.kwargs) -> Any:
            call = functools.partial(self._mender.active()(function), *args, **kwargs)
            callbacks.clear()
            self._traced_callbacks = callbacks
            try:
                with self._run.stepping(function, self._stand_ins):
                    return self._watch.marked_step(call, (args, kwargs)) if self._watch else call()
            finally:
                self._traced_callbacks = None

        # The vendor gives a later step the results of a function's last call.
        traces = functools.cache(lambda call: cstorch.trace(traced))

        @functools.wraps(function)
        def run_step(*args: P.args, **kwargs: P.kwargs) -> R:
            body, execution = self._wafer_body(), self._execution
            if self._traced_callbacks is not None or (body is not None and not body.is_marked):
                return function(*args, **kwargs)  # as part of the step that is open
            if self._executor is not None:
                self._refuse(self._run.untraced(function))
            if execution and self._watch:
                self._watch.require_same_constants()
                execution.calls[traced] += 1
            trace = traces(execution.calls[traced] if execution else 1)
            with marked_step(self, function, (args, kwargs)) as results:
                result: R = trace(*args, **kwargs)
                results.append(result)
                if execution is not None:
                    execution.send_results(result)
                for callback in callbacks:
                    callback()
            return result

        return run_step

    def mending(self) -> contextlib.AbstractContextManager[object]:
        return self._mender.active()

    def loop_body(self, length: Callable[[], int | None]) -> LoopBody:
        if self._execution is None or self._watch is None:
            return super().loop_body(length)
        shared = self.mending, self._modules, self._stand_ins, length
        body = WaferBody(self._execution, self._watch, self._step_optimizer, *shared)
        body.computes = self.capabilities.numbers
        return body

    def _wafer_body(self) -> WaferBody | None:
        body = current_body(self)
        return body if isinstance(body, WaferBody) else None

    def _refuse(self, findings: list[Finding]) -> None:
        if findings and self._vendor.is_csx:  # the CPU mode replays nothing, and so is right
            raise PortabilityError(findings)

    def _require_weights(self) -> None:
        self._refuse(distinct(self._lost.values()))

    def _unreadable(self, values: object) -> list[Finding]:
        if (execution := self._execution) is None:
            return []
        asked = set(map(id, tensors_in(values))) - execution.results.keys()
        if execution.number and not asked.isdisjoint(map(id, tensors_in(execution.batch))):
            return [wafer.batch_read(calling_site())]
        carried = wafer.carried_by(self._modules, self._stand_ins)
        if asked and not asked.isdisjoint(map(id, carried)):
            return [wafer.state_read(calling_site())]
        return []

    def batches(
        self,
        make_loader: LoaderSource,
        steps: int | None = None,
        *,
        sharded: bool = False,
        split: Split | None = None,
    ) -> Batches:
        check_steps(steps)
        position, plan = Position(make_loader), read_plan(self, make_loader, sharded, split)
        batches = self._execute(make_loader, steps, position, plan, sharded)
        return Batches(self, position, batches, steps)

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        # The tracer always casts, to `half_dtype`, and torch knows no autocast for its device.
        return contextlib.nullcontext() if self._vendor.is_csx else super().autocast()

    def on_host(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        def call(args: Any, kwargs: Any) -> None:  # the vendor inspects it, so no builtin will do
            function(*args, **kwargs)

        body, execution = self._wafer_body(), self._execution
        if body and execution and (execution.has_run or not (body.is_marked or body.is_paused)):
            body.on_host(functools.partial(function, *args, **kwargs))
        elif self._executor is not None and (execution or not self._is_in_a_plain_body()):
            with unwatched(self), torch.inference_mode(False), torch.no_grad():
                self._refuse(self._unreadable((args, kwargs)))
                cstorch.step_closure(call)(args, kwargs)
        elif self.capabilities.numbers:
            super().on_host(function, *args, **kwargs)

    def _is_in_a_plain_body(self) -> bool:
        return (body := current_body(self)) is not None and not body.is_marked

    def _execute(
        self,
        source: LoaderSource,
        steps: int | None,
        position: Position,
        plan: ReadPlan,
        sharded: bool,
    ) -> Iterator[Any]:
        if steps is not None and steps <= position.done:
            return
        if self._executor is not None:
            raise PortabilityError([wafer.nested_run(calling_site())])
        if self._vendor.is_csx:
            gc.collect()  # the vendor would carry the state of optimizers that are no longer used
            self._require_weights()
            feed = feeding.Feed(source, steps, position, plan, sharded)
            cluster = self._vendor.cluster_config
            feed.check_workers(cluster.num_csx, cluster.num_workers_per_csx)
            feed.check_shapes(read=not self.capabilities.numbers)  # else the workers will
            loader, left = feed.loader(), feed.left
        else:
            loader, left = feeding.for_this_process(source, steps, position, plan)
        if not self.capabilities.numbers:
            left = 1  # spares the vendor's warning that it will trace only one
        elif left is None:
            raise SetupError("Cerebras must know the number of steps beforehand. Pass `steps=`.")
        elif left == 0:
            return
        # A wafer hands its state over only at steps named beforehand, so name the last at least.
        every = self._checkpoint_steps or left
        self._executor = cstorch.utils.data.DataExecutor(
            loader, num_steps=left, checkpoint_steps=every
        )
        self._run, site = wafer.ReplayedLoop(), calling_site()
        if self._vendor.is_csx:
            self._execution = Execution(self._executor, self._lowered)
            self._watch = TraceWatch(self._execution, self._modules, self._stand_ins)
        run: Any = self._execution.batches(position) if self._execution else iter(self._executor)
        try:
            with contextlib.closing(run):
                for batch in run:
                    yield batch
                    self._refuse(self._run.end_iteration())
                    if self._watch is not None:
                        self._watch.require_same_constants()
        finally:
            if self._execution is not None and self._execution.is_cut_short:
                self._lost.update(dict.fromkeys(self._modules, wafer.cut_short(site)))
            self._executor = self._execution = self._watch = None
            unsave_hooks(self._modules)

    def _lowered(self) -> None:
        """Called once the first step of a run has been lowered."""

    def mend_model(self, model: nn.Module) -> contextlib.AbstractContextManager[object]:
        return assignable_device(model)

    def move_model(self, model: nn.Module) -> None:
        cstorch.compile(model, self._vendor)
        # That returns a bare function, which only names the active model and calls it.
        # `state.StateFinder` names it instead, and users keep their Module.
        self._modules.update(model.modules())
        restore_methods(model)
        unsave_hooks(model.modules())
        serve_save_pretrained(model)

    def adopt(self, optimizer: Any) -> None:
        super().adopt(optimizer)
        if optimizer in self._stand_ins:
            self._stand_ins[optimizer].preinitialize()
        else:
            self._stand_ins[optimizer] = OptimizerProxy(optimizer)

    def run_update(self, optimizer: Any, update: Callable[[], None]) -> None:
        body, self._run.updated = self._wafer_body(), True
        if body is not None and not body.is_paused:
            body.update(optimizer, update)
        elif self._vendor.is_csx and (self._traced_callbacks is None or self._executor is None):
            raise SetupError("On Cerebras, call optimizer.step() in a loop over backend.batches().")
        else:
            self._step_optimizer(optimizer, update)

    def _step_optimizer(self, optimizer: Any, update: Callable[[], None]) -> None:
        with suspended():
            self._stand_ins[optimizer].step(update)

    def after_step(self, callback: Callable[[], None]) -> None:
        if self._traced_callbacks is None:
            with unwatched(self):
                callback()
        else:
            self._traced_callbacks.append(callback)

    def when_state_is_readable(self, callback: Callable[[], None]) -> None:
        def on_a_checkpoint_step() -> None:
            self._require_checkpoint_step()
            callback()

        if (body := self._wafer_body()) is not None and not body.is_paused:
            body.before_state_is_read()
        if self._executor is None:
            callback()
        elif StepClosureContext.step_closure_stack:  # `on_host` has waited for the step already
            on_a_checkpoint_step()
        elif self._vendor.is_csx or self._traced_callbacks is not None:
            self.on_host(on_a_checkpoint_step)
        else:  # the vendor would drop a closure if the loop were left early
            callback()

    def _require_checkpoint_step(self) -> None:
        if self._vendor.is_csx and not self._vendor._impl.run_context.is_checkpoint_step:  # noqa: SLF001
            raise SetupError(
                "A wafer hands over its state only at the last step, and at every Nth with "
                "get_backend(..., checkpoint_steps=N). Save at one of those."
            )

    def trace_id(self) -> object:
        return self._executor


_announce_model = nothing  # a hook that released pickles name


def configuration_file() -> Path:
    """Where the vendor looks for a cluster's address."""
    return Path(os.environ.get("CSCONFIG_PATH") or CSCONFIG_PATH)


class CerebrasBackend(_CerebrasMode):
    """A wafer cluster. Options such as `cluster_config` go to `cstorch.backend("CSX")`."""

    name = "cerebras"

    def __init__(self, **options: Any) -> None:
        named = options.get("cluster_config") or os.getenv("CEREBRAS_WAFER_SCALE_CLUSTER_DEFAULTS")
        if not (named or configuration_file().exists()):
            raise SetupError(
                f"No Cerebras cluster is configured: {configuration_file()} is missing. Run on the "
                "cluster's user node, name its file in $CSCONFIG_PATH, or pass `cluster_config=`. "
                "Without a cluster, select cerebras:cpu for numbers or cerebras:validate for "
                "lowering."
            )
        super().__init__("CSX", **options)

    @property
    def device_name(self) -> str:
        return f"Cerebras cluster of {self._vendor.cluster_config.num_csx}"


class CerebrasCPUBackend(_CerebrasMode):
    """The vendor's runner on the CPU: it gives numbers, and checks nothing about tracing."""

    name = "cerebras:cpu"
    evidence = "vendor-cpu"
    device_name = "Cerebras CPU mode"

    def __init__(self, **options: Any) -> None:
        super().__init__("CPU", **options)


class CerebrasValidateBackend(_CerebrasMode):
    """The vendor's tracer and lowering, offline: one step is lowered, and nothing is computed."""

    name = "cerebras:validate"
    evidence = "lowered"
    device_name = "Cerebras tracer, offline"
    capabilities = replace(_CerebrasMode.capabilities, numbers=False)
    inspector: Inspector

    def __init__(self, **options: Any) -> None:
        # The wrapper that the package puts on PATH drops the lowering tool's exit code.
        tools = Path(cstorch.__file__).parent / "lib"
        os.environ["PATH"] = f"{tools}{os.pathsep}{os.environ.get('PATH', '')}"
        super().__init__("CSX", validate_only=True, **options)
        self.inspector = Inspector()
        self.lowerings: list[Lowering] = []  # those of all its loops

    @property
    def lowering(self) -> Lowering | None:
        """What the last run of `batches` lowered."""
        return self.inspector.lowering

    def _lowered(self) -> None:
        lowering = read_lowering(self._executor.artifact_dir / "cirh.mlir")
        self.inspector.lowering = lowering
        self.lowerings.append(lowering)
        if lowering.frozen:
            captures = self._watch and self._watch.captures
            self._refuse(distinct(map(frozen_input, captures or [calling_site()])))
