"""Ranks that die, freeze, come late or run out of batches. Nothing hangs, and nothing is left."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.processes import child
from tests.support import ROOT, importing_from


def note_pid(backend, folder):
    (folder / f"{backend.rank}.part").write_text(str(os.getpid()))
    (folder / f"{backend.rank}.part").rename(folder / f"{backend.rank}.pid")


def survivors(folder, patience):
    def is_running(pid):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it may end in mid-read
            return ") Z" not in Path(f"/proc/{pid}/stat").read_text()

    pids = [file.read_text() for file in folder.glob("*.pid")]
    assert pids
    deadline = time.monotonic() + patience
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(is_running, pids))


def train_with(backend, fault, folder):
    note_pid(backend, folder)
    model = backend.prepare(nn.Linear(2, 1))
    optimizer = ss.SGD(model.parameters(), lr=0.1, backend=backend)
    for step in range(3):
        if step == 2:
            ss.get_backend(timeout=3)  # only now, since a busy machine starts ranks unevenly
        if step == 2 and backend.rank == 1:
            if fault == "runs out of batches":
                return
            if fault == "is late":
                time.sleep(600)
            time.sleep(0.5)  # lets the others finish the last step
            os.kill(os.getpid(), signal.SIGKILL if fault == "dies" else signal.SIGSTOP)
        model(torch.ones(2)).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("name", ["cpu", "horovod"])
@pytest.mark.parametrize(
    ("fault", "ranks"), [("dies", 3), ("freezes", 2), ("is late", 3), ("runs out of batches", 2)]
)
def test_the_others_name_the_collective_and_the_rank(name, fault, ranks, tmp_path):
    with pytest.raises(
        ss.CollectiveError, match=r"all_reduce\(gradients.*rank 1 never arrived"
    ) as raised:
        ss.launch(train_with, name, ranks, args=(fault, tmp_path))
    assert str(raised.value).count("never arrived") == 1
    assert ("SIGKILL" in str(raised.value)) == (fault == "dies")
    assert not survivors(tmp_path, patience=20)  # a warm rank ends just after its stand-in


def one_fails_and_one_freezes(backend, folder):
    note_pid(backend, folder)
    subprocess.run(["sh", "-c", 'sleep 600 & printf $! > "$0"', folder / f"of-{backend.rank}.pid"])
    backend.barrier()
    if backend.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    raise KeyError("only here")


def test_ranks_are_gone_when_launch_returns_and_what_they_started_follows(tmp_path, cold):
    with pytest.raises(KeyError, match="only here"):
        ss.launch(one_fails_and_one_freezes, "cpu", 2, args=(tmp_path,))
    ranks = {(tmp_path / f"{rank}.pid").read_text() for rank in range(2)}
    assert not ranks & set(survivors(tmp_path, patience=0))
    assert not survivors(tmp_path, patience=20)


def part_ways(backend):
    backend.barrier()
    ss.get_backend(timeout=3)
    backend.barrier(name="epoch") if backend.rank else backend.all_reduce(
        torch.ones(1), name="loss"
    )


@pytest.mark.parametrize("name", ["cpu", "horovod"])
def test_ranks_in_different_collectives_say_so(name):
    with pytest.raises(
        ss.CollectiveError, match=r"is in (barrier\(epoch\)|all_reduce\(loss\)) instead"
    ):
        ss.launch(part_ways, name, ranks=2)


def idle(backend, folder):
    note_pid(backend, folder)
    time.sleep(600)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_ranks_end_with_their_launcher(ending, tmp_path):
    script = (
        "import pathlib, signal, sys, samestep; from tests.ranks.test_failures import idle\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "samestep.launch(idle, 'horovod', 2, (pathlib.Path(sys.argv[1]),))"
    )
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as launcher:
        while len(list(tmp_path.glob("*.pid"))) < 2:
            assert launcher.poll() is None
            time.sleep(0.1)
        launcher.send_signal(ending)
    assert not survivors(tmp_path, patience=20)


def test_a_hung_wrapper_script_ends_with_all_that_it_started(tmp_path):
    (wrapper := tmp_path / "python").write_text('#!/bin/sh\nsleep 600 & printf $! > "$0.pid"; wait')
    wrapper.chmod(0o755)
    with pytest.raises(child.Lost, match="had not finished after 1 s"):
        child.call(str(wrapper), 1, print)
    assert not survivors(tmp_path, patience=20)


class Idle(ss.Backend):
    def __init__(self, timeout):
        super().__init__()
        idle(self, Path(os.environ["NOTES"]))


def test_conform_leaves_nothing_behind_after_sigterm(tmp_path):
    (tmp_path / "idle-1.dist-info").mkdir()
    (tmp_path / "idle-1.dist-info" / "entry_points.txt").write_text(
        f"[samestep.backends]\nidle = {__name__}:Idle"
    )
    (tmp_path / "idle-1.dist-info" / "METADATA").write_text("Name: idle\nVersion: 1\n")
    command = [sys.executable, "-m", "samestep", "conform", "--backend", "idle"]
    settings = {"NOTES": str(tmp_path), "TMPDIR": str(tmp_path)} | importing_from(tmp_path, ROOT)
    with subprocess.Popen(command, env=os.environ | settings) as conform:
        while not list(tmp_path.glob("*.pid")):
            assert conform.poll() is None
            time.sleep(0.1)
        conform.terminate()
    assert conform.returncode == 128 + signal.SIGTERM
    assert not survivors(tmp_path, patience=20)
    assert not list(tmp_path.glob("samestep-*"))


def unused_twins(backend):
    twins = nn.ParameterDict({name: torch.zeros(2, 2) for name in "abcdef"})
    optimizer = ss.DGCSGD(
        backend.prepare(twins).named_parameters(), 1, compress_ratio=4, backend=backend
    )
    for name in {"a", "c", "e"} if backend.rank else {"c", "d"}:  # in this process's hash order
        twins[name].grad = torch.full((2, 2), -2.0 * ord(name))
    optimizer.step()
    return hash("a"), {name: twin.sum().item() for name, twin in twins.items()}


@pytest.mark.parametrize("name", ["cpu", "horovod"])
def test_top_k_with_unused_twins_and_different_hash_seeds(name, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    (first_hash, first), (second_hash, second) = ss.launch(unused_twins, name, ranks=2)
    assert first_hash != second_hash
    assert first == second == {"a": 97, "b": 0, "c": 198, "d": 100, "e": 101, "f": 0}
