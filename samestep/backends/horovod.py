"""The `horovod` backend: eager torch on the local rank's GPU, with Horovod's raw collectives.

`hvd.DistributedOptimizer` and `hvd.broadcast_optimizer_state` are of no use here: the
first rebuilds an optimizer without its state, and the second may take a real step.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import io
import itertools
import json
import os
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep.backends.base import Backend
from samestep.backends.torch_native import pin_gpu, require_gpus
from samestep.distributed.deadline import resolve_timeout
from samestep.distributed.launchers import TORCHRUN, LauncherJob, bound_index, current_job
from samestep.distributed.rendezvous import LOOPBACK, from_rank0
from samestep.distributed.transport import Transfer, Transport, as_bytes, sum_scatter_by_all_to_all
from samestep.utils.trees import tensors_in

# Without its extension, Horovod prints why and imports anyway.
with contextlib.redirect_stdout(io.StringIO()) as _complaint:
    import horovod
    import horovod.torch as hvd
if not hasattr(hvd, "init"):
    raise ImportError(_complaint.getvalue().partition("\n")[0])


class HorovodTransport(Transport):
    """A Horovod process set."""

    def __init__(self, process_set: Any) -> None:
        self._set = process_set
        self._in_flight: set[str] = set()
        self.rank, self.size = process_set.rank(), process_set.size()

    def sum(self, tensor: Tensor, name: str) -> Transfer:
        # Always Sum: Horovod's default, Average, truncates integers and overflows fp16.
        return self._start(hvd.allreduce_async_, tensor, tensor, name, op=hvd.Sum)

    def gather(self, tensor: Tensor, name: str) -> Transfer:
        output = tensor.new_empty(self.size * len(tensor))
        return self._start(hvd.allgather_async, as_bytes(tensor), output, name)

    def broadcast(self, tensor: Tensor, source: int, name: str) -> Transfer:
        root = self._set.ranks[source]
        return self._start(hvd.broadcast_async_, as_bytes(tensor), tensor, name, root_rank=root)

    def sum_scatter(self, tensor: Tensor, name: str) -> Transfer:
        if tensor.is_cpu:
            # gloo's own fixes the sockets' send buffers at its message's size. After a small one,
            # every large collective waits for acknowledgements.
            return sum_scatter_by_all_to_all(self, tensor, name)
        if not hvd.nccl_built():
            # Horovod would copy it to the host, and start summing before the copy has ended.
            return super().sum_scatter(tensor, name)
        output = tensor.new_empty(len(tensor) // self.size)
        return self._start(hvd.reducescatter_async, tensor, output, name, op=hvd.Sum)

    def all_to_all(
        self, tensor: Tensor, sent: Sequence[int], received: Sequence[int], name: str
    ) -> Transfer:
        splits = torch.tensor(sent, dtype=torch.int32, device="cpu")
        output = tensor.new_empty(sum(received))
        return self._start(hvd.alltoall_async, tensor, output, name, splits=splits)

    def subgroup(self, partition: Sequence[Sequence[int]]) -> Transport:
        sets = [_process_set(tuple(part)) for part in partition]
        return HorovodTransport(next(ranks for ranks in sets if ranks.included()))

    def post_note(self, key: str, note: str) -> None:
        _ask_rendezvous_server(key, note.encode())

    def read_note(self, key: str) -> str | None:
        return _ask_rendezvous_server(key)

    def _start(
        self, collective: Callable[..., int], tensor: Tensor, output: Tensor, name: str, **kw: Any
    ) -> Transfer:
        # Horovod pairs calls by name, and a name may be in flight only once.
        names = (f"{name}#{copy}" for copy in itertools.count())
        name = next(name for name in names if name not in self._in_flight)
        try:
            handle = collective(tensor, name=name, process_set=self._set, **kw)
        except (hvd.HorovodInternalError, ValueError) as error:  # a rank has left already
            return Transfer(output, functools.partial(_fail, error))
        self._in_flight.add(name)

        def wait(seconds: float) -> bool:
            # Under gloo, Horovod's own wait would never give up on a late rank.
            start = time.monotonic()
            while not hvd.poll(handle):
                waited = time.monotonic() - start
                if waited > seconds:
                    return False
                time.sleep(min(waited / 50, 0.01))
            self._in_flight.discard(name)
            result = next(tensors_in(hvd.synchronize(handle)))  # an all-to-all adds its counts
            if result.data_ptr() != output.data_ptr():
                as_bytes(output).copy_(as_bytes(result))
            return True

        return Transfer(output, wait)


@functools.cache  # Horovod refuses to add the same ranks twice
def _process_set(ranks: tuple[int, ...]) -> Any:
    return hvd.add_process_set(list(ranks))


def _fail(error: Exception, seconds: float) -> bool:
    raise RuntimeError(str(error)) from error


def _ask_rendezvous_server(key: str, value: bytes | None = None) -> str | None:
    """Read or write a key on the server that started the ranks. Under MPI there is none."""
    host = os.environ.get("HOROVOD_GLOO_RENDEZVOUS_ADDR")
    if host is None:
        return None
    url = f"http://{host}:{os.environ['HOROVOD_GLOO_RENDEZVOUS_PORT']}/samestep/{key}"
    request = urllib.request.Request(url, value, method="GET" if value is None else "PUT")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(request, timeout=3) as response:
            return str(response.read().decode())
    except urllib.error.HTTPError:
        return None


class HorovodBackend(Backend):
    """The local rank's GPU, or the CPU on a machine with none."""

    name = "horovod"

    def __init__(self, *, timeout: float | None = None) -> None:
        job = current_job()
        if not hvd.is_initialized():
            # Horovod's own limit, 30 s, would cut ours short.
            limit = max(resolve_timeout(timeout) + 5, 60)
            os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(int(limit)))
            if job and not job.has_rendezvous and job.on_one_machine and not hvd.mpi_built():
                os.environ.update(_as_under_horovodrun(job, limit))
            hvd.init(process_sets="dynamic")
        if job and hvd.size() == 1:
            remedy = "Start them with horovodrun, or select the cpu or cuda backend."
            if job.launcher is not TORCHRUN:
                remedy += " On several machines, mpirun needs a Horovod that was built with --mpi."
            raise job.refusal("Horovod", remedy)
        on_gpu = torch.cuda.is_available()
        index = bound_index(hvd.local_rank(), torch.cuda.device_count())
        device = pin_gpu(index) if on_gpu else torch.device("cpu")
        self.evidence = "hardware" if on_gpu else "vendor-cpu"
        super().__init__(device, HorovodTransport(hvd.global_process_set), timeout=timeout)

    @classmethod
    def versions(cls) -> dict[str, str]:
        return super().versions() | {"horovod": horovod.__version__}

    @classmethod
    def check_ranks(cls, ranks: int) -> None:
        if torch.cuda.is_available():
            require_gpus(ranks)

    @classmethod
    @contextlib.contextmanager
    def rendezvous(cls, ranks: int, folder: Path) -> Iterator[list[dict[str, str]]]:
        with _local_server(ranks) as environments:
            yield environments


_until_exit = contextlib.ExitStack()
atexit.register(_until_exit.close)


def _as_under_horovodrun(job: LauncherJob, timeout: float) -> dict[str, str]:
    """The variables with which a task of mpirun or srun finds the server that rank 0 starts."""
    environments = _until_exit.enter_context(_local_server(job.size)) if job.rank == 0 else None
    return dict(json.loads(from_rank0(job, json.dumps(environments), timeout))[job.rank])


@contextlib.contextmanager
def _local_server(ranks: int) -> Iterator[list[dict[str, str]]]:
    # horovodrun's server would listen on every interface, with no authentication.
    from horovod.runner import gloo_run
    from horovod.runner.common.util import hosts
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    slots = hosts.get_host_assignments(hosts.parse_hosts(f"localhost:{ranks}"), ranks)
    with RendezvousHTTPServer(("127.0.0.1", 0), RendezvousHandler, verbose=False) as server:
        server.init(slots)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        shared = gloo_run.create_run_env_vars("127.0.0.1", [LOOPBACK], str(server.server_port))
        try:
            yield [shared | gloo_run.create_slot_env_vars(slot) for slot in slots]
        finally:
            server.shutdown()
