"""The `xla:spmd` backend: one rank, whose graphs XLA partitions over all devices."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch_xla
import torch_xla.runtime as xr
from torch import Tensor

from samestep._errors import SetupError
from samestep.backends.base import Capabilities
from samestep.backends.xla import layouts
from samestep.backends.xla.backend import XLABackend, on_cpu
from samestep.backends.xla.layouts import MeshLayout, layout_of
from samestep.data import Batches, LoaderSource, Split
from samestep.data.batch_tree import tensor_nodes
from samestep.utils.callers import warn

_CPU_DEVICES = "4"  # XLA's default of one would partition nothing
_ONE_PROCESS = "xla:spmd is one process that drives all devices"


def _split_by_rows(batch: Any) -> Any:
    tensors = [node.value for node in tensor_nodes(batch)]
    for tensor in filter(layouts.is_new, tensors):
        layouts.by_rows(tensor.shape).mark(tensor)
    if tensors and len(tensors[0]) % (devices := layouts.device_count()):
        warn(
            f"A batch's size is not a multiple of {devices}, so some of the {devices} devices "
            "repeat each other's rows. The result is the same. To spare the work and the memory, "
            "choose such a size, and drop a shorter last batch."
        )
    return batch


class SPMDBackend(XLABackend):
    """All XLA devices as one. Each takes its rows of a batch, and XLA adds the collectives.

    Left alone, XLA lays out whatever a graph writes as suits that graph. So the weights and the
    state that one writes are pinned to their layouts just before it runs.

    Attributes:
        mesh: all devices along the axis "data", for torch_xla's `mark_sharding`.
    """

    name = "xla:spmd"
    capabilities = Capabilities(eager=False, ranks=False)
    _partitions = True

    def __init__(self, *, timeout: float | None = None) -> None:
        self._pins: dict[Tensor, MeshLayout] = {}
        super().__init__(timeout=timeout)
        self.capabilities = dataclasses.replace(self.capabilities, ranks=False)
        self.mesh = layouts.mesh()

    @property
    def device_name(self) -> str:
        return f"{super().device_name} ×{self.mesh.size()}"

    @classmethod
    def check_ranks(cls, ranks: int) -> None:
        if ranks > 1:
            raise SetupError(
                f"{_ONE_PROCESS}, so it has one rank, not {ranks}. On a CPU, set "
                f"CPU_NUM_DEVICES={ranks} for that many devices. For replicas, select xla."
            )

    @classmethod
    def start_ranks(cls, serve: Callable[[], None], ranks: int) -> None:
        serve()

    def batches(
        self,
        make_loader: LoaderSource,
        steps: int | None = None,
        *,
        sharded: bool = False,
        split: Split | None = None,
    ) -> Batches:
        batches = super().batches(make_loader, steps, sharded=sharded, split=split)
        return batches.through(lambda moved: (_split_by_rows(batch) for batch in moved))

    def assign(self, tensor: Tensor, value: Tensor) -> None:
        layout = self._pins[tensor] = self._layout_to_keep(tensor)
        if tensor.ndim and value.device != tensor.device:
            value = layout.upload(value.to(tensor.dtype).expand(tensor.shape), self.device)
        super().assign(tensor, value)

    def place_state(self, optimizer: Any, params: Iterable[Tensor]) -> None:
        for param in params:
            for tensor, layout in self._state_layouts(optimizer, param):
                if layout == layout_of(tensor):
                    continue
                if layouts.is_new(tensor):
                    layout.mark(tensor)
                else:
                    self._pins[tensor] = layout

    def run_update(self, optimizer: Any, update: Callable[[], None]) -> None:
        def update_and_pin() -> None:
            params = [param for group in optimizer.param_groups for param in group["params"]]
            trained = {p: self._layout_to_keep(p) for p in params if p.grad is not None}
            self._pins |= trained
            update()
            for param in trained:
                self._pins.update(self._state_layouts(optimizer, param))

        super().run_update(optimizer, update_and_pin)

    @classmethod
    def _start_runtime(cls) -> None:
        vendor = torch_xla._XLAC  # noqa: SLF001
        started = vendor._xla_runtime_is_initialized()  # noqa: SLF001
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 or (started and xr.world_size() > 1):
            raise SetupError(
                f"{_ONE_PROCESS}, and this is one of several launched ranks. Start the script "
                "without a launcher, or select xla."
            )
        if not xr.is_spmd():
            if vendor._xla_get_spmd_config_is_locked():  # noqa: SLF001
                raise SetupError(
                    "This process has already used XLA without SPMD, and cannot switch. Select "
                    "xla:spmd before anything else uses XLA, or run it in a process of its own."
                )
            xr.use_spmd()
        if on_cpu() and not started:
            os.environ.setdefault("CPU_NUM_DEVICES", _CPU_DEVICES)
        if xr.process_count() > 1:
            raise SetupError(
                f"{_ONE_PROCESS}, but these belong to {xr.process_count()} hosts, which would "
                "each shuffle and save on their own. On a pod, select xla."
            )

    def upload_early(self, batch: Any) -> Any:
        return _split_by_rows(super().upload_early(batch))

    def _layout_to_keep(self, tensor: Tensor) -> MeshLayout:
        return self._pins.get(tensor) or layout_of(tensor)

    def _state_layouts(self, optimizer: Any, param: Tensor) -> Iterator[tuple[Tensor, MeshLayout]]:
        own = self._layout_to_keep(param)
        for tensor in optimizer.state.get(param, {}).values():
            if isinstance(tensor, Tensor) and tensor.device == param.device:
                layout = own if tensor.shape == param.shape else layouts.whole()
                if optimizer.step_config.shard_state and layout.has_copies:
                    layout = layouts.spread(tensor.shape)
                yield tensor, layout

    def _run_graph(self) -> None:
        pins, self._pins = self._pins, {}
        for tensor, layout in pins.items():
            layout.pin(tensor)
        # XLA gives every device the whole of a graph's only result, unless its shape divides.
        _second_result = self.zeros([1]) if pins else None
        super()._run_graph()
