"""Replicas that start as threads of a forked process, as a notebook's do."""

import sys

from tests.support import run

FORKED_REPLICAS = """
import threading, time
import torch, torch_xla
from samestep.backends.registry import create_backend

backward, running, overlaps = torch.autograd.backward, set(), []

def slow_backward(*args, **kwargs):
    running.add(threading.get_ident())
    time.sleep(1)
    overlaps.append(len(running) > 1)
    backward(*args, **kwargs)
    running.remove(threading.get_ident())

def replica(index):
    create_backend("xla")
    print(f"{any(overlaps)} ", end="", flush=True)

torch.autograd.backward = slow_backward
torch_xla.launch(replica, start_method="fork")
"""


def test_their_first_backward_passes_do_not_overlap():
    """An overlap hangs torch too rarely for a test to wait for that."""
    done = run(sys.executable, "-c", FORKED_REPLICAS, env={"CPU_NUM_DEVICES": "2"})
    assert done.stdout.split() == ["False", "False"]
