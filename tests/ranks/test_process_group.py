"""How a rank joins and leaves a device's process group, with gloo standing in for its library."""

import sys

import pytest

from tests.ranks.test_launchers import as_text, srun
from tests.support import run

SCRIPT = """
import sys, torch, torch.distributed as dist
from samestep.backends import torch_native

join, leave = dist.init_process_group, dist.destroy_process_group

def init_process_group(library, device_id=None, **_):
    print(library, device_id)
    join("gloo", rank=0, world_size=1, store=dist.HashStore())

dist.init_process_group = init_process_group
dist.destroy_process_group = lambda: (print("left"), leave())
torch_native._library_for = {"cuda": "nccl", "cpu": "gloo"}.get
torch_native.open_store = lambda *_: None
torch_native.join_process_group(torch.device(sys.argv[1]), 5)
"""


@pytest.mark.parametrize(
    ("device", "ending", "status", "said"),
    [
        ("cuda:1", "", 0, "nccl cuda:1 left"),
        ("cuda:1", "raise MemoryError", 1, "nccl cuda:1"),
        ("cuda:1", "sys.exit(3)", 3, "nccl cuda:1"),
        ("cuda:1", "try:\n  raise SystemExit('no data')\nfinally:\n  pass", 1, "nccl cuda:1"),
        ("cpu", "raise MemoryError", 1, "gloo None left"),
    ],
)
def test_it_names_its_gpu_and_waits_for_no_one_after_a_failure(device, ending, status, said):
    job = as_text(srun(5, 8, nodes=2)) | {"GLOO_SOCKET_IFNAME": "lo"}
    done = run(sys.executable, "-c", SCRIPT + ending, device, status=status, env=job)
    assert done.stdout.split() == said.split()
