"""Under `samestep run` a script starts and ends as it does under `python`."""

import json
import signal
import subprocess
import sys

import pytest

from tests.scripts.support import samestep_run, write
from tests.support import run, samestep

SURROUNDINGS = """
import atexit, pickle, sys, neighbour
class Thing: ...
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Thing())))))
print(__name__, __file__, __package__, __spec__ and __spec__.name, sys.argv, sys.path[0])
print(sorted(name for name in globals() if not name.startswith("__")), sys.stdin.read())
"""
ENDINGS = {
    "status": "raise SystemExit(3)",
    "message": "import sys; sys.exit('no data')",
    "error": "import torch\ndef fail(): torch.zeros(-1)\nfail()",
    "syntax": "def (",
    "interrupt": "import atexit; atexit.register(print, 'tidied'); raise KeyboardInterrupt",
    "signal": "import signal; signal.raise_signal(signal.SIGTERM)",
}


def both(folder, *argv, flags=()):
    def ended(*command):
        done = subprocess.run(
            [sys.executable, *command], cwd=folder, input="typed", capture_output=True, text=True
        )
        return done.returncode, done.stdout, done.stderr

    return ended("-m", "samestep", "run", *flags, *argv), ended("-E", *argv)


@pytest.mark.parametrize("target", [["package/main.py"], ["-m", "package.main"]], ids=str)
def test_a_script_has_the_same_surroundings(target, tmp_path):
    (package := tmp_path / "package").mkdir()
    write(package, SURROUNDINGS, "", "main.py")
    write(package if len(target) == 1 else tmp_path, "", "", "neighbour.py")
    ours, theirs = both(tmp_path, *target, "--r", "--json", "--", "-m", "--backend=none", "-h")
    assert ours == theirs and theirs[0] == 0


@pytest.mark.parametrize("ending", ENDINGS)
def test_it_ends_in_the_same_way(ending, tmp_path):
    write(tmp_path, ENDINGS[ending], "")
    ours, theirs = both(tmp_path, "script.py")
    assert ours == theirs and theirs[0] != 0


def test_json_is_all_that_is_printed(tmp_path):
    source = "import atexit; atexit.register(print, 'late'); print('early'); 1 / 0"
    done = samestep_run(write(tmp_path, source, ""), "--json", "--backend", "cpu", status=1)
    result = json.loads(done.stdout)
    assert (result["status"], result["error"]) == (1, "ZeroDivisionError: division by zero")
    assert "early" in done.stderr and "late" in done.stderr


def test_a_signal_reaches_the_script_in_its_own_process(tmp_path):
    source = """
    import signal, sys, time
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    print("ready", flush=True)
    time.sleep(100)
    """
    command = [sys.executable, "-m", "samestep", "run", "--json", write(tmp_path, source, "")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stderr.readline() == b"ready\n"
        process.send_signal(signal.SIGTERM)
        assert json.load(process.stdout)["status"] == process.wait(60) == 7


def test_spawned_workers_can_import_the_script(tmp_path):
    source = """
    import torch
    offset = torch.ones(1).cuda()
    class Numbers(torch.utils.data.Dataset):
        def __len__(self): return 4
        def __getitem__(self, index): return index + offset.item()
    if __name__ == "__main__":
        for start in ("fork", "spawn"):
            options = dict(num_workers=1, multiprocessing_context=start)
            print(next(iter(torch.utils.data.DataLoader(Numbers(), 4, **options))).tolist())
    """
    assert samestep_run(write(tmp_path, source, "")).stdout == "[1.0, 2.0, 3.0, 4.0]\n" * 2


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["missing.py"], "There is no file missing.py"),
        (["-m", "missing"], "There is no module missing"),
        (["--backend", "strict", "--ranks", "2", __file__], "runs a script as one rank"),
    ],
)
def test_what_cannot_start_has_status_2(argv, message):
    assert message in samestep("run", *argv, status=2).stderr


def test_importing_samestep_patches_nothing():
    source = """if True:
    import os, sys, numpy.random, torch
    owners = [os, numpy.random, torch, torch.Tensor, torch.cuda, torch.autograd, torch.distributed,
        torch.nn.Module, torch.optim.Optimizer, torch.utils.data.DataLoader, torch.nn.functional]
    before = [(type(o), dict(vars(o))) for o in owners], dict(os.environ), [*sys.meta_path]
    import samestep.cli, samestep.scripts.table
    for owner, (kind, members) in zip(owners, before[0]):
        assert type(owner) is kind and all(vars(owner)[k] is v for k, v in members.items()), owner
    assert (dict(os.environ), sys.meta_path) == before[1:]
    """
    run(sys.executable, "-c", source)
