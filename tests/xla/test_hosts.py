"""Our side of a process or a host that has only some of the replicas, as on TPUs."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import samestep as ss
from samestep.backends.xla.threads import Turns
from samestep.utils.rng import put_back
from tests.ranks.bodies import on_ranks
from tests.support import ROOT, importing_from


class SecondHost(ss.Backend):
    """Ranks 2 and 3 of four."""

    def __init__(self, timeout=None):
        super().__init__()
        self.rank, self.world_size = 2 + int(os.environ["RANK"]), 4

    def ranks_on_this_host(self):
        return 2


def place(backend):
    return backend.rank, backend.world_size


def test_a_launch_awaits_only_this_host_s_ranks(tmp_path, monkeypatch):
    (metadata := tmp_path / "pod-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: pod\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[samestep.backends]\npod = {__name__}:SecondHost")
    monkeypatch.syspath_prepend(tmp_path)
    for name, value in importing_from(tmp_path, ROOT).items():
        monkeypatch.setenv(name, value)
    assert ss.launch(place, "pod", 2) == [(2, 4), (3, 4)]


def test_two_of_many_replicas_shuffle_in_turns():
    def replica(rank):
        orders = []
        with turns.running(rank, 10, last=False):
            for _ in range(20):
                orders.append(torch.randperm(50).tolist())
                turns.meet(rank, ["sum"], 10)
        return orders

    with put_back():
        turns = Turns((4, 5))
        alone = [torch.randperm(50).tolist() for _ in range(20)]
        with ThreadPoolExecutor(2) as threads:
            assert list(threads.map(replica, (4, 5))) == [alone, alone]


@on_ranks
def test_threads_that_take_no_turns_are_refused_a_shared_shuffle(backend):
    turns, backend._turns = backend._turns, None  # as under torch_xla.launch
    try:
        with pytest.raises(ss.SetupError, match="share the global random generators"):
            backend.batches(DataLoader(range(4), 2, shuffle=True))
        assert len(backend.batches(DataLoader(range(4), 2, shuffle=True), sharded=True)) == 2
    finally:
        backend._turns = turns
