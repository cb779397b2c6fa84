"""The `cpu` and `cuda` backends: eager torch, with torch.distributed between ranks."""

from __future__ import annotations

import atexit
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import unquote_to_bytes

import torch
import torch.distributed as dist
from torch import Tensor

from samestep._errors import SetupError
from samestep.backends.base import Backend
from samestep.distributed.deadline import resolve_timeout
from samestep.distributed.transport import Transfer, Transport, as_bytes


class TorchTransport(Transport):
    """A torch.distributed process group."""

    def __init__(
        self, group: dist.ProcessGroup | None, device: torch.device, timeout: float
    ) -> None:
        self._group, self._device, self._timeout = group, device, timeout
        self._nccl = device.type == "cuda" and "nccl" in dist.get_backend(group)
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def sum(self, tensor: Tensor, name: str) -> Transfer:
        return self._transfer(tensor, dist.all_reduce(tensor, group=self._group, async_op=True))

    def gather(self, tensor: Tensor, name: str) -> Transfer:
        output = tensor.new_empty(self.size * len(tensor))
        rows = list(as_bytes(output).chunk(self.size))
        return self._transfer(output, dist.all_gather(rows, as_bytes(tensor), self._group, True))

    def broadcast(self, tensor: Tensor, source: int, name: str) -> Transfer:
        if self._group is not None:
            source = dist.get_global_rank(self._group, source)
        return self._transfer(tensor, dist.broadcast(as_bytes(tensor), source, self._group, True))

    def sum_scatter(self, tensor: Tensor, name: str) -> Transfer:
        if not self._nccl:  # gloo has none of its own
            return super().sum_scatter(tensor, name)
        output, parts = tensor.new_empty(len(tensor) // self.size), list(tensor.chunk(self.size))
        work = dist.reduce_scatter(output, parts, group=self._group, async_op=True)
        return self._transfer(output, work)

    def barrier(self, device: torch.device, name: str) -> Transfer:
        if self._nccl:
            return super().barrier(device, name)
        # Unlike a small sum, gloo's own barrier cannot be mistaken for a gradient exchange.
        return self._transfer(torch.empty(0), dist.barrier(self._group, async_op=True))

    def subgroup(self, partition: Sequence[Sequence[int]]) -> Transport:
        parts = [list(part) for part in partition]
        mine, _ = dist.new_subgroups_by_enumeration(parts, _vendor_timeout(self._timeout))
        return TorchTransport(mine, self._device, self._timeout)

    def post_note(self, key: str, note: str) -> None:
        dist.distributed_c10d._get_default_store().set(f"samestep/{key}", note)  # noqa: SLF001

    def read_note(self, key: str) -> str | None:
        store, key = dist.distributed_c10d._get_default_store(), f"samestep/{key}"  # noqa: SLF001
        return store.get(key).decode() if store.check([key]) else None

    def _transfer(self, output: Tensor, work: dist.Work) -> Transfer:
        def wait(seconds: float) -> bool:
            if self._nccl:
                # Orders the streams without stopping the host. NCCL's watchdog keeps the deadline.
                return work.wait()
            try:
                return work.wait(timedelta(seconds=max(seconds, 0.001)))  # 0 would mean forever
            except RuntimeError:
                return work.is_completed() and work.wait()  # raises again if it really failed

        return Transfer(output, wait)


def _vendor_timeout(timeout: float) -> timedelta:
    # A little past ours, whose error says more, and long enough for ranks to start.
    return timedelta(seconds=max(timeout + 5, 60))


def join_process_group(device: torch.device, timeout: float | None) -> Transport | None:
    """The ranks that `torchrun`, `samestep.launch` or the user has set up, if there are any."""
    timeout = resolve_timeout(timeout)
    if not (dist.is_available() and dist.is_initialized()):
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        if ranks == 1:
            if int(os.environ.get("HOROVOD_SIZE", 1)) > 1:
                raise SetupError(
                    "horovodrun started these ranks, so this backend would train each one alone. "
                    "Select the horovod backend, or start them with torchrun."
                )
            return None
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            rank=int(os.environ["RANK"]),
            world_size=ranks,
            timeout=_vendor_timeout(timeout),
            **_meeting_place(ranks, timeout),
        )
        atexit.register(_leave_process_group)
    return TorchTransport(None, device, timeout)


def _meeting_place(ranks: int, timeout: float) -> dict[str, Any]:
    address = os.environ.get("SAMESTEP_RENDEZVOUS", "env://")
    if not address.startswith("file://"):
        return {"init_method": address}
    # Given the URL, torch would not decode it. As bytes, a path need not even be UTF-8.
    path: Any = unquote_to_bytes(address.removeprefix("file://"))
    store = dist.FileStore(path, ranks)
    store.set_timeout(_vendor_timeout(timeout))
    return {"store": store}


def _leave_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def pin_gpu(local_rank: int) -> torch.device:
    """Make the GPU of `local_rank` this process's default, and return it."""
    require_gpus(local_rank + 1)
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def require_gpus(count: int) -> None:
    """Raise a `SetupError` unless torch sees `count` GPUs."""
    found = torch.cuda.device_count()
    if found >= count:
        return
    if torch.version.cuda is None and torch.version.hip is None:
        raise SetupError(
            f"No GPU can be used: torch {torch.__version__} is a CPU-only build. On a machine with "
            "one, run `pip install --force-reinstall torch`. Otherwise select the cpu backend."
        )
    raise SetupError(
        f"Each local rank needs a GPU, {count} in all, but torch sees {found}. Check `nvidia-smi` "
        "and CUDA_VISIBLE_DEVICES, start fewer ranks, or select the cpu backend."
    )


class CPUBackend(Backend):
    """The CPU, with gloo between ranks."""

    name = "cpu"

    def __init__(self, *, timeout: float | None = None) -> None:
        device = torch.device("cpu")
        super().__init__(device, join_process_group(device, timeout), timeout=timeout)


class CUDABackend(Backend):
    """The local rank's GPU, with NCCL between ranks."""

    name = "cuda"

    def __init__(self, *, timeout: float | None = None) -> None:
        device = pin_gpu(int(os.environ.get("LOCAL_RANK", 0)))
        super().__init__(device, join_process_group(device, timeout), timeout=timeout)

    @classmethod
    def versions(cls) -> dict[str, str]:
        return super().versions() | {"cuda": str(torch.version.cuda)}

    @classmethod
    def check_ranks(cls, ranks: int) -> None:
        require_gpus(ranks)
