"""The `xla` backend: torch_xla on whatever `PJRT_DEVICE` selects."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence, Set
from pathlib import Path
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
import torch_xla.runtime as xr
from torch import Tensor, nn

from samestep._errors import SetupError
from samestep.backends.base import Backend, Capabilities, P, R
from samestep.backends.inspector import Inspector
from samestep.backends.saving import serve_save_pretrained
from samestep.backends.xla.numerics import XLARecomputation
from samestep.backends.xla.threads import Turns
from samestep.backends.xla.wiring import wiring_on
from samestep.data import LoaderSource
from samestep.data.batch_tree import to_device
from samestep.distributed.transport import Transfer, Transport
from samestep.loop.bodies import LoopBody
from samestep.quirks.findings import XLA
from samestep.quirks.mends import Mender, suspended
from samestep.quirks.mends.recomputation import BY_DEVICE
from samestep.quirks.rewrites import kernels
from samestep.quirks.rewrites.table import rewrites
from samestep.state.slots import Slot
from samestep.utils import devices
from samestep.utils.trees import tensors_in

_STORE_FOLDER = "SAMESTEP_XLA_NOTES"  # where launched replicas keep what `post_note` is given
_CPU_FLAGS = ("--xla_cpu_use_xnnpack=false", "--xla_cpu_enable_fast_min_max=false")

BY_DEVICE["xla"] = XLARecomputation


class XLATransport(Transport):
    """XLA's own collectives, which are nodes of the graph being recorded.

    That graph must be the same on every replica, so the rank enters it only as data.
    """

    def __init__(self, recorded: list[str], partition: list[list[int]] | None = None) -> None:
        self._recorded, self._partition = recorded, partition
        rank = xr.global_ordinal()
        mine = next(part for part in partition or [list(range(xr.world_size()))] if rank in part)
        self.rank, self.size = mine.index(rank), len(mine)
        self.while_no_note: Callable[[], None] = lambda: None

    def sum(self, tensor: Tensor, name: str) -> Transfer:
        return self._record(name, xm.all_reduce, xm.REDUCE_SUM, tensor)

    def gather(self, tensor: Tensor, name: str) -> Transfer:
        return self._record(name, xm.all_gather, tensor)

    def broadcast(self, tensor: Tensor, source: int, name: str) -> Transfer:
        # XLA's own broadcast multiplies by zero, so a receiver's NaN would reach everyone.
        is_source = torch.tensor([self.rank == source]).to(tensor.device)
        narrow = tensor.dtype not in self.sum_dtypes
        wide = tensor.float() if narrow else tensor
        total = self.sum(torch.where(is_source, wide, torch.zeros_like(wide)), name).output
        return Transfer(total.to(tensor.dtype))

    def sum_scatter(self, tensor: Tensor, name: str) -> Transfer:
        return self._record(name, xm.reduce_scatter, xm.REDUCE_SUM, tensor, 1.0, 0, self.size)

    def subgroup(self, partition: Sequence[Sequence[int]]) -> Transport:
        return XLATransport(self._recorded, [list(part) for part in partition])

    def post_note(self, key: str, note: str) -> None:
        if folder := _store_folder():
            draft = Path(folder, f"{key}.draft")
            draft.write_text(note)
            draft.replace(Path(folder, key))  # so that it appears whole

    def read_note(self, key: str) -> str | None:
        if not (folder := _store_folder()):
            return None
        if not (path := Path(folder, key)).exists():
            self.while_no_note()
        return path.read_text() if path.exists() else None

    def _record(self, name: str, collective: Callable[..., Tensor], *arguments: object) -> Transfer:
        # torch_xla orders collectives by adding zero times one's result to the next one's input,
        # so a single infinity would fill all that follow with NaN. Equal graphs need no such help.
        device = torch_xla._XLAC._xla_get_default_device()  # noqa: SLF001
        torch_xla._XLAC._set_all_reduce_token(device, None)  # noqa: SLF001
        output = collective(*arguments, groups=self._partition, pin_layout=False)
        torch_xla._XLAC._set_all_reduce_token(device, None)  # noqa: SLF001
        self._recorded.append(f"{name} of {output.numel()} elements")
        return Transfer(output)


class XLAInspector(Inspector):
    """XLA's own counters, which all replicas in a process share."""

    def graph_counts(self) -> dict[str, int]:
        # Each "aten::" counter is an operation that fell back to the CPU, or read the host.
        names = [name for name in metrics.counter_names() if name.startswith("aten::")]
        return {
            "compilations": metrics.counter_value("UncachedCompile") or 0,
            "transfers to the host": (metrics.metric_data("TransferFromDeviceTime") or [0])[0],
            **{name: metrics.counter_value(name) for name in names},
        }


class _Seeds:
    """XLA's RNG state, which is one number for each device."""

    def manual_seed(self, seed: int) -> None:
        xm.set_rng_state(seed, str(torch_xla.device()))

    def get_state(self) -> Tensor:
        seed = xm.get_rng_state(str(torch_xla.device()))
        return torch.tensor(list(seed.to_bytes(8, "little")), dtype=torch.uint8)

    def set_state(self, state: Tensor) -> None:
        self.manual_seed(int.from_bytes(state.tolist(), "little"))


_turns_lock = threading.Lock()
_autograd_lock = threading.Lock()
_spmd_modes: set[bool] = set()  # whether the backends of this process partition their graphs
_turns = functools.cache(Turns)  # one for all the replicas of this process


def _ranks_of_this_process() -> tuple[int, ...]:
    """A launched process has a thread for each of its devices."""
    ordinal = torch_xla._XLAC._xla_get_device_ordinal  # noqa: SLF001
    return tuple(ordinal(device) for device in xm.get_xla_supported_devices())


def _ranks_of_this_host() -> int:
    return 1 if xr.world_size() == 1 else int(xr.local_device_count())


def _store_folder() -> str | None:
    """None on a pod, whose other hosts cannot see it."""
    return os.environ.get(_STORE_FOLDER) if _ranks_of_this_host() == xr.world_size() else None


def on_cpu() -> bool:
    return bool(xr.device_type() == "CPU")


def _set_cpu_flags() -> bool:
    """Turn off two shortcuts of XLA's CPU runtime, and say if that came before it started.

    XNNPACK's larger matmuls reuse their first run's weights, and a fast `maximum` drops a NaN.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    missing = [flag for flag in _CPU_FLAGS if flag.removesuffix("=false") not in flags]
    if not on_cpu() or not missing:
        return True
    os.environ["XLA_FLAGS"] = " ".join([flags, *missing])
    return _CPU_FLAGS[0] not in missing or not torch_xla._XLAC._xla_runtime_is_initialized()  # noqa: SLF001


_SEES_NEW_WEIGHTS = _set_cpu_flags()  # on import, since launching starts the runtime too


def _skips_autograd(args: Any) -> bool:
    """In inference mode, a call of XLA's tensors never meets the kernels of "AutogradXLA"."""
    return torch.is_inference_mode_enabled() and any(map(devices.is_recorded, tensors_in(args)))


def _serve_replica(serve: Callable[[], None], index: int) -> None:
    serve()


class XLABackend(Backend):
    """A TPU, or any other PJRT device. Each step is recorded, compiled once and run."""

    name = "xla"
    capabilities = Capabilities(eager=False)
    inspector = XLAInspector()
    _partitions = False

    def __init__(self, *, timeout: float | None = None) -> None:
        self._require_one_mode()
        self._start_runtime()
        _spmd_modes.add(self._partitions)
        device = torch_xla.device()
        self._recorded: list[str] = []
        transport = XLATransport(self._recorded)
        transport.while_no_note = self._let_others_run
        super().__init__(device, transport, timeout=timeout)
        if self.world_size == 1 and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise SetupError(
                "torchrun started these ranks, so XLA would train each one alone. "
                "Start them with samestep.launch or torch_xla.launch."
            )
        if self.world_size == 1 and xr.process_count() > 1 and not xr.is_spmd():
            raise SetupError(
                f"This process is one of a pod's {xr.process_count()}, and would train alone. "
                "On every host, start the replicas with samestep.launch or torch_xla.launch."
            )
        self.evidence = "vendor-cpu" if on_cpu() else "hardware"
        self.capabilities = Capabilities(eager=False, float64=on_cpu())
        self._depth = 0
        self._host_calls: list[Callable[[], None]] = []
        self._turns: Turns | None = None
        kernels.register(rewrites(XLA), "AutogradXLA")
        kernels.register(rewrites(XLA), "Functionalize", _skips_autograd)
        kernels.register_on_device(rewrites(XLA), "XLA")
        self._mender = Mender(XLA)
        self._mender.device_type = device.type
        # In a forked process, torch rebuilds autograd's engine here. Two threads at once can hang.
        with _autograd_lock:
            devices.let_autograd_reach(device)

    @property
    def mends_used(self) -> Set[str]:  # type: ignore[override]
        return self._mender.used | kernels.used

    @property
    def device_name(self) -> str:
        return f"XLA {xr.device_type()}"

    @classmethod
    def versions(cls) -> dict[str, str]:
        return super().versions() | {"torch_xla": torch_xla.__version__}

    def tensor(self, data: Any, dtype: torch.dtype | None = None) -> Tensor:
        host = torch.as_tensor(data, dtype=dtype)
        if host.ndim:
            return super().tensor(host)
        # Uploaded as it is, a 0-dim tensor's value would become part of the next graph.
        return super().tensor(host.reshape(1)).sum(dtype=host.dtype)

    @property
    def allows_lazy_state(self) -> bool:
        # A `LazyFill` cannot be marked for a mesh.
        return type(self).place_state is Backend.place_state

    def allocate(self, slot: Slot, param: Tensor) -> Tensor:
        if isinstance(slot.initial, str):
            return super().allocate(slot, param)
        shape = param.shape if slot.shape is None else slot.shape
        return self.tensor(torch.full(shape, slot.initial, dtype=slot.dtype_beside(param)))

    def assign(self, tensor: Tensor, value: Tensor) -> None:
        on_device = value.device == tensor.device
        super().assign(tensor, value if on_device else self.tensor(value, tensor.dtype))

    def initializing(self) -> contextlib.AbstractContextManager[object]:
        return self.graph()

    def step(self, function: Callable[P, R]) -> Callable[P, R]:
        return super().step(self._recording()(function))

    @contextlib.contextmanager
    def _recording(self, depth: int = 1) -> Iterator[None]:
        wiring = wiring_on(self.device) if self._depth == depth else contextlib.nullcontext()
        with wiring, self._mender.active():
            yield

    def mending(self) -> contextlib.AbstractContextManager[object]:
        return self._mender.active()

    def loop_body(self, length: Callable[[], int | None]) -> LoopBody:
        return LoopBody(functools.partial(self._recording, depth=0), self._run_the_rest)

    def _run_the_rest(self) -> None:
        """An update runs the graph so far, so that reads can follow it."""
        if not self._depth and (self._recorded or wiring_on(self.device).has_calls):
            self._run_graph()

    def to_host(self, tensor: Tensor) -> Tensor:
        if self._recorded and self._depth == 0:  # reading a collective that has not run aborts
            self._run_graph()
        return super().to_host(tensor)

    def on_host(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        if self._depth:
            self._host_calls.append(functools.partial(super().on_host, function, *args, **kwargs))
        else:
            super().on_host(function, *args, **kwargs)

    @contextlib.contextmanager
    def graph(self, *, run: bool = True) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        except BaseException:
            self._host_calls.clear()
            raise
        finally:
            self._depth -= 1
        if run and self._depth == 0:
            self._run_graph()
            while self._host_calls:
                self._host_calls.pop(0)()

    @classmethod
    @contextlib.contextmanager
    def rendezvous(cls, ranks: int, folder: Path) -> Iterator[list[dict[str, str]]]:
        if xr.is_spmd() and not cls._partitions:
            raise SetupError(
                "This process is in XLA's SPMD mode, from which torch_xla starts no replicas. "
                "Launch them from another process, or select xla:spmd and launch nothing."
            )
        # One process, from which torch_xla starts the replicas.
        as_threads = {
            "CPU_NUM_DEVICES": str(ranks),
            "XLA_THREAD_POOL_SIZE": str(max(8, 4 * ranks)),
            "XLA_ENABLE_PARAM_ALIASING": "0",
        }
        yield [{_STORE_FOLDER: str(folder)} | (as_threads if on_cpu() and ranks > 1 else {})]

    @classmethod
    def start_ranks(cls, serve: Callable[[], None], ranks: int) -> None:
        torch_xla.launch(functools.partial(_serve_replica, serve), debug_single_process=ranks == 1)

    def ranks_on_this_host(self) -> int:
        return _ranks_of_this_host()

    @contextlib.contextmanager
    def running(self, *, last: bool) -> Iterator[None]:
        if not self._shares_its_process():
            yield
            return
        with _turns_lock:
            self._turns = _turns(_ranks_of_this_process())
        with self._turns.running(self.rank, self.timeout, last=last):
            yield

    @contextlib.contextmanager
    def around_collective(self) -> Iterator[None]:
        if self._depth == 0:
            self._run_graph()  # what came before may differ between replicas
        with self.graph():
            yield

    def mend_model(self, model: nn.Module) -> contextlib.AbstractContextManager[object]:
        if not _SEES_NEW_WEIGHTS:
            raise SetupError(
                "XLA's CPU runtime started before the backend was selected, and may multiply by "
                "outdated weights. Select it first, or set XLA_FLAGS=--xla_cpu_use_xnnpack=false."
            )
        self._mender.follow(model)
        serve_save_pretrained(model)
        return super().mend_model(model)

    def move_model(self, model: nn.Module) -> None:
        with self.graph(), torch.no_grad():
            super().move_model(model)
            # As a constant or in XLA's cache of scalars, each would give step 1 its own graph.
            for tensor in (*model.parameters(), *model.buffers()):
                if tensor.ndim == 0:
                    tensor.copy_(tensor.reshape(1).sum(dtype=tensor.dtype))

    def device_generator(self) -> _Seeds:
        return _Seeds()

    def run_update(self, optimizer: Any, update: Callable[[], None]) -> None:
        with suspended(), wiring_on(self.device).updating(optimizer):
            super().run_update(optimizer, update)

    @classmethod
    def _require_one_mode(cls) -> None:
        if _spmd_modes - {cls._partitions}:
            raise SetupError(
                "xla and xla:spmd cannot share a process, since XLA's SPMD mode holds for all of "
                "it. Select only one of them, or run the other in a process of its own."
            )

    @classmethod
    def _start_runtime(cls) -> None:
        """Whatever must come before the first use of a device."""

    def _shares_its_process(self) -> bool:
        return self.world_size > 1 and len(_ranks_of_this_process()) > 1

    def check_shared_loader(self, make_loader: LoaderSource) -> None:
        may_draw = not isinstance(make_loader, list | tuple)
        if may_draw and self._turns is None and self._shares_its_process():
            raise SetupError(
                "XLA's replicas here are threads that share the global random generators, so they "
                "cannot shuffle alike. Start them with samestep.launch, under which they take "
                "turns, or give each its own rows and pass sharded=True."
            )

    def upload_early(self, batch: Any) -> Any:
        return to_device(batch, self.device)

    def _let_others_run(self) -> None:
        if self._turns is not None:
            self._turns.let_others_run(self.rank, self.timeout)

    def _run_graph(self) -> None:
        collectives = self._recorded.copy()
        self._recorded.clear()
        turns = self._turns if collectives else None
        wiring = wiring_on(self.device)
        if turns is not None:
            if on_cpu() and wiring.has_calls:  # whose runtime aborts unless they share one program
                collectives.append(f"calls with the hash {wiring.digest % 2**32:08x}")
            turns.meet(self.rank, collectives, self.timeout)
        with wiring.marked():
            torch_xla.sync()
        if turns is not None:
            turns.meet(self.rank, collectives, self.timeout)
