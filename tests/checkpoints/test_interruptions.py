"""A save that is killed, or cannot write, leaves the old checkpoint or the new one, whole."""

import errno
import multiprocessing
import os
import resource
import shutil
import signal
import sys

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.state import folder, shards
from samestep.state.reading import Checkpoint


def objects(value):
    model = nn.Linear(40, 40)
    optimizer = ss.SGD(model.parameters(), lr=value, momentum=0.9)
    for param, state in optimizer.state.items():
        param.data.fill_(value)
        state["momentum_buffer"].fill_(value)
    return {"model": model, "optimizer": optimizer}


def found_at(path):
    """The one value that everything at `path` has, or None if nothing is there."""
    if not path.exists():
        return None
    Checkpoint(path).verify()
    ss.load(path, **(live := objects(0)))
    optimizer = live["optimizer"]
    tensors = [t for p, state in optimizer.state.items() for t in (p, state["momentum_buffer"])]
    values = torch.cat([tensor.flatten() for tensor in tensors]).unique().tolist()
    assert values == [optimizer.param_groups[0]["lr"]]
    return values[0]


def start(function, *args):
    process = multiprocessing.get_context("fork").Process(target=function, args=args)
    process.start()
    return process


def exit_code(process):
    process.join(120)
    process.kill()
    return process.exitcode


def save_tracing(path, kill_at=None):
    """Save, and return how many lines of the code that touches the disk were run."""
    lines, new = 0, objects(2)

    def trace(frame, event, argument):
        nonlocal lines
        code = frame.f_code
        if code.co_filename != folder.__file__ and code is not shards.write.__code__:
            return None
        if code is folder.is_our_file.__code__:  # how often it runs depends on the random names
            return None
        lines += event == "line"
        if lines == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        ss.save(path, **new)
    finally:
        sys.settrace(before)
    return lines


@pytest.mark.parametrize("old", [1, None], ids=["over a checkpoint", "the first"])
def test_a_save_killed_at_50_points(tmp_path, monkeypatch, old):
    monkeypatch.setattr(shards, "SHARD_BYTES", 8000)
    path = tmp_path / "run"

    def reset():
        shutil.rmtree(path, ignore_errors=True)
        if old:
            ss.save(path, **objects(old))

    reset()
    lines, files = save_tracing(path), len(list(path.iterdir()))
    points = {1 + (lines - 1) * point // 49 for point in range(50)}
    assert len(points) == 50 and files > 2
    outcomes = []
    for point in sorted(points):
        reset()
        assert exit_code(start(save_tracing, path, point)) == -signal.SIGKILL
        outcomes.append(found_at(path))
        ss.save(path, **objects(3))  # and the next save clears up
        assert (list(tmp_path.iterdir()), len(list(path.iterdir()))) == ([path], files)
    assert set(outcomes) == {old, 2}
    assert outcomes == sorted(outcomes, key=lambda value: value == 2)


def save_within(path, limit):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    with pytest.raises(ss.CheckpointError, match=f"Saving {path} failed"):
        ss.save(path, **objects(2), notes={"text": "x" * 20_000})


@pytest.mark.parametrize("old", [1, None])
@pytest.mark.parametrize("limit", [0, 300, 9000, 18_000], ids="{} bytes".format)
def test_a_kernel_that_refuses_further_bytes(tmp_path, limit, old):
    path = tmp_path / "run"
    if old:
        ss.save(path, **objects(old))
    before = sorted(tmp_path.rglob("*"))
    assert exit_code(start(save_within, path, limit)) == 0
    assert (found_at(path), sorted(tmp_path.rglob("*"))) == (old, before)


@pytest.mark.parametrize(("call", "expected"), [(1, 1), (2, 1), (3, 1), (4, 2)])
def test_a_disk_that_is_found_full_only_when_flushed(tmp_path, monkeypatch, call, expected):
    ss.save(tmp_path, **objects(1))
    calls = iter(range(1, 9))

    def fsync(descriptor):
        if next(calls) == call:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(ss.CheckpointError, match="No space left"):
        ss.save(tmp_path, **objects(2))
    assert found_at(tmp_path) == expected


def save_often(path, value):
    for _ in range(10):
        ss.save(path, **objects(value))


def test_processes_that_save_to_one_path_take_turns(tmp_path):
    processes = [start(save_often, tmp_path / "run", value) for value in (1, 2, 3)]
    assert [exit_code(process) for process in processes] == [0, 0, 0]
    assert found_at(tmp_path / "run") in (1, 2, 3)
    assert len(list(tmp_path.rglob("*"))) == 3
