"""`samestep.launch`, and the runner on several ranks."""

import os
import socket
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import samestep as ss
from tests.support import run, use_awkward_tmpdir


def identify(backend, offset):
    assert ss.get_backend() is backend
    return backend.name, backend.rank + offset, backend.all_reduce(torch.tensor([backend.rank + 1]))


def fail_on_rank_one(backend):
    if backend.rank == 1:
        raise KeyError("only here")
    backend.barrier()


def shuffled_shares(backend):
    torch.manual_seed(backend.rank)
    loader = DataLoader(torch.arange(12), batch_size=4, shuffle=True)
    shares = [batch.tolist() for batch in backend.batches(loader, steps=6)]
    with pytest.raises(ValueError, match="batch of 3 cannot be split evenly among 2"):
        next(backend.batches([torch.ones(3)]))
    assert len(next(backend.batches([torch.ones(3)], sharded=True))) == 3
    return shares


@pytest.mark.parametrize("name", ["cpu", "horovod"])
def test_results_come_in_rank_order(name):
    assert ss.launch(identify, name, ranks=2, args=(10,)) == [(name, 10, 3), (name, 11, 3)]


@pytest.mark.parametrize("name", ["cpu", "horovod"])
def test_a_ranks_own_exception_reaches_the_caller(name):
    with pytest.raises(KeyError, match="only here") as raised:
        ss.launch(fail_on_rank_one, name, ranks=2)
    assert "on rank 1" in str(raised.value.__cause__)
    assert "fail_on_rank_one" in str(raised.value.__cause__)


@pytest.mark.parametrize("name", ["cpu", "horovod"])
def test_any_tmpdir_will_do(name, tmp_path, monkeypatch):
    folder = use_awkward_tmpdir(tmp_path, monkeypatch)
    assert ss.launch(identify, name, ranks=2, args=(10,)) == [(name, 10, 3), (name, 11, 3)]
    assert os.listdir(tmp_path) == [folder.parent.name]
    assert not list(folder.glob("samestep-*"))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a file's name must be text")
def test_a_tmpdir_need_not_be_utf_8(tmp_path, monkeypatch):
    (folder := tmp_path / os.fsdecode(b"andr\xe9")).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    assert ss.launch(identify, "cpu", ranks=2, args=(0,)) == [("cpu", 0, 3), ("cpu", 1, 3)]


def test_a_script_without_a_main_guard_is_told_to_add_one(tmp_path):
    (tmp_path / "script.py").write_text("import samestep\nsamestep.launch(print, ranks=2)")
    last_line = run(sys.executable, tmp_path / "script.py", status=1).stderr.splitlines()[-1]
    assert "did not start (exit status 1)" in last_line and "guard" in last_line


def test_ranks_shuffle_alike_and_split_each_batch():
    first, second = ss.launch(shuffled_shares, ranks=2)
    seen = [row for mine, theirs in zip(first, second, strict=True) for row in mine + theirs]
    assert sorted(seen[:12]) == sorted(seen[12:]) == list(range(12))
    assert seen[:12] != seen[12:]


@pytest.mark.parametrize(
    ("function", "ranks", "message"),
    [(lambda backend: 0, 2, "picklable"), (identify, 0, "1 or more")],
)
def test_what_cannot_be_launched_is_refused(function, ranks, message):
    with pytest.raises(ValueError, match=message):
        ss.launch(function, ranks=ranks)


def scatter_off_the_cpu(backend):
    import horovod.torch as hvd

    from samestep.backends.horovod import HorovodTransport

    class Summing(HorovodTransport):
        def sum(self, tensor, name):  # Horovod would refuse this device in either collective
            return super().sum(torch.arange(4.0), name)

    transfer = Summing(hvd.global_process_set).sum_scatter(torch.empty(4, device="meta"), "x")
    assert transfer.wait(60) and not hvd.nccl_built()
    return transfer.output.tolist()


def test_without_nccl_horovod_scatters_a_devices_tensor_by_a_sum(pools):
    assert pools("horovod", 2).run(scatter_off_the_cpu) == [[0, 2], [4, 6]]


def send_buffers_around_a_small_scatter(backend):
    def smallest():
        sizes = []
        for link in Path("/proc/self/fd").iterdir():
            if link.is_socket():
                with socket.socket(fileno=os.dup(int(link.name))) as ours:
                    sizes.append(ours.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF))
        return min(sizes)

    before = smallest()
    backend.reduce_scatter(torch.ones(2))
    return before, smallest()


def test_a_small_scatter_does_not_throttle_horovods_later_collectives():
    for before, after in ss.launch(send_buffers_around_a_small_scatter, "horovod", 2):
        assert after >= before
