"""Bytes and seconds for one optimizer step on ResNet-50's shapes, between two hosts.

The hosts are two network namespaces of this machine, joined by a link held to 1 Gbit/s, and
each is started by its own torchrun. It needs root and iproute2.
"""

from __future__ import annotations

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import samestep as ss
from benchmarks import shapes

LINK = "wire"
ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # reserved for examples, and known only to the two hosts
SGD = {"lr": 1e-3, "momentum": 0.9, "weight_decay": 1e-4}
CONTENDERS = {
    "dense SGD": (ss.SGD, {}),
    "dense SGD, fp16": (ss.SGD, {"fp16_exchange": True}),
    "majority vote": (ss.SignSGD, {"majority_vote": True}),
    "DGC at 0.001": (ss.DGCSGD, {"fp16_values": True, "int32_indices": True}),
}


@contextlib.contextmanager
def two_hosts() -> Iterator[list[str]]:
    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    hosts = [f"samestep-{os.getpid()}-{side}" for side in "ab"]
    with contextlib.ExitStack() as cleanup:
        for host in hosts:
            run(f"ip netns add {host}")
            cleanup.callback(run, f"ip netns delete {host}")
        run(f"ip link add {LINK} netns {hosts[0]} type veth peer name {LINK} netns {hosts[1]}")
        for host, address in zip(hosts, ADDRESSES, strict=True):
            run(f"ip -n {host} address add {address}/30 dev {LINK}")
            run(f"ip -n {host} link set lo up")
            run(f"ip -n {host} link set {LINK} up")
            run(f"tc -n {host} qdisc add dev {LINK} root tbf rate 1gbit burst 256kb latency 50ms")
        yield hosts


def bytes_transmitted() -> int:
    return int(Path(f"/sys/class/net/{LINK}/statistics/tx_bytes").read_text())


def measure(backend: ss.Backend) -> None:
    optimizers = {
        name: make(
            shapes.make_parameters(shapes.resnet50(), seed=backend.rank),
            backend=backend,
            **SGD,
            **more,
        )
        for name, (make, more) in CONTENDERS.items()
    }
    samples: dict[str, list[tuple[float, int, int]]] = {name: [] for name in optimizers}
    for _ in range(8):
        for name, optimizer in optimizers.items():
            backend.barrier()
            before = time.perf_counter(), bytes_transmitted(), backend.bytes_sent
            optimizer.step()
            backend.barrier()
            after = time.perf_counter(), bytes_transmitted(), backend.bytes_sent
            samples[name].append((after[0] - before[0], after[1] - before[1], after[2] - before[2]))
    if backend.rank == 0:
        medians = {
            name: [*map(statistics.median, zip(*rows[1:], strict=True))]
            for name, rows in samples.items()
        }
        dense = medians["dense SGD"]
        for name, (seconds, wire, counted) in medians.items():
            print(
                f"{name:16} {wire:>12,} bytes on the wire ({dense[1] / wire:5.1f} times fewer), "
                f"{counted:>12,} counted, {seconds * 1e3:6.1f} ms "
                f"({dense[0] / seconds:4.1f} times faster)"
            )


def main() -> None:
    if "RANK" in os.environ:
        ss.launch(measure)
        return
    env = os.environ | {"GLOO_SOCKET_IFNAME": LINK, "OMP_NUM_THREADS": "1"}
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        f"--master-addr={ADDRESSES[0]}",
    ]
    with two_hosts() as hosts:
        nodes = [
            subprocess.Popen(
                [
                    "ip",
                    "netns",
                    "exec",
                    host,
                    *torchrun,
                    f"--node-rank={rank}",
                    "-m",
                    "benchmarks.network",
                ],
                env=env,
            )
            for rank, host in enumerate(hosts)
        ]
        sys.exit(max(abs(node.wait()) for node in nodes))


if __name__ == "__main__":
    main()
