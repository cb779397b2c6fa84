"""From C source to a library: its threads, its cache, and what happens without a compiler."""

import ctypes
import os
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import samestep as ss
from samestep.engine.fusion import cache, native

# Each item waits until all have begun, or until its patience ends.
MEETING = """
#include <unistd.h>
static int arrived, met, wanted;
static void wait_for_all(void *patience, int64_t item) {
    __atomic_fetch_add(&arrived, 1, __ATOMIC_SEQ_CST);
    for (int i = 0; i < *(int *)patience && *(volatile int *)&arrived < wanted; i++) usleep(1000);
    if (*(volatile int *)&arrived == wanted) __atomic_fetch_add(&met, 1, __ATOMIC_SEQ_CST);
}
int meet(int threads, int count, int patience) {
    arrived = met = 0, wanted = count;
    parallel_for(threads, count, wait_for_all, &patience);
    return met;
}
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return cache.folder()


def test_loops_run_on_torchs_threads_and_a_fork_does_not_wait_for_them(set_threads):
    library = native.build(MEETING)
    set_threads(1)
    assert library.meet(native.threads(), 3, 5) == 1
    set_threads(3)
    assert library.meet(native.threads(), 3, 20_000) == 3
    maps = Path("/proc/self/maps").read_text().split()
    ours = ctypes.c_void_p.in_dll(library, "start_team").value
    runtime = next(path for path in maps if path.startswith(f"{torch.__path__[0]}/lib/libgomp"))
    assert ours == ctypes.cast(ctypes.CDLL(runtime).GOMP_parallel, ctypes.c_void_p).value
    if (child := os.fork()) == 0:
        signal.alarm(20)
        os._exit(library.meet(native.threads(), 3, 5))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_the_cache_is_private_and_goes_by_the_key(folder):
    assert cache.cached("a", lambda: b"first") == cache.cached("a", pytest.fail) == b"first"
    assert cache.cached("b", lambda: b"other") == b"other"
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda file: os.truncate(file, 34),
        lambda file: os.truncate(file, 0),
        lambda file: file.chmod(0o666),
        lambda file: file.parent.chmod(0o777),
    ],
)
def test_a_file_that_is_damaged_or_open_to_others_is_not_used(folder, spoil):
    cache.cached("a", lambda: b"first")
    spoil(*folder.iterdir())
    assert cache.cached("a", lambda: b"again") == b"again"


def test_another_users_cache_is_not_used(folder, monkeypatch):
    cache.cached("a", lambda: b"first")
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert cache.cached("a", lambda: b"again") == b"again"


def test_builds_may_race_and_a_home_may_be_unwritable(folder, monkeypatch):
    with ThreadPoolExecutor(3) as pool:
        built = list(pool.map(native.build, ["int seven(void) { return 7; }"] * 3))
    assert [library.seven() for library in built] == [7] * 3
    (file,) = folder.iterdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert native.build("int eight(void) { return 8; }").eight() == 8


def test_another_processor_gets_another_build(folder, monkeypatch):
    native.build("")
    monkeypatch.setattr(native, "_processor", lambda: "")
    native.build("")
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize(
    ("compiler", "said"), [("absent", "absent, from CXX or CC, is not there"), ("false", "Set CXX")]
)
def test_without_a_working_compiler_it_says_so_once_or_raises(compiler, said, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(native, "_libraries", {})
    monkeypatch.setattr(native, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [native.load(source, False) for source in ("int a;", "int b;")] == [None, None]
    assert [said in str(warning.message) for warning in caught] == [True]
    with pytest.raises(ss.SetupError, match=said):
        native.load("int a;", required=True)
