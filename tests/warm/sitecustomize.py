"""Spares each Python that the tests start the seconds that importing torch takes.

tests/conftest.py puts this folder on PYTHONPATH, so Python runs this file as it starts. It hands
its program, environment and open files to `server.py`, which has torch imported and forks to run
them. This process stays as a stand-in: it passes signals on, and ends as the fork does.
"""

import contextlib
import fcntl
import hashlib
import os
import pickle
import signal
import socket
import sys

HERE = os.path.dirname(os.path.abspath(__file__))
ENVS = os.path.join(os.path.dirname(os.path.dirname(HERE)), ".envs")
# These take effect as Python starts or as torch is imported, so other values need another server.
READ_EARLY = ("PYTHON", "LD_", "OMP_", "MKL_", "CUDA_", "TORCH_LOGS")
READ_LATE = ("PYTHONPATH",)


def hand_over(folder):
    files = [int(n) for n in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{n}")]
    *python, program = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    server = connect(folder, [flag for flag in python[1:] if flag not in ("-c", "-m", "-u")])
    process = files, dict(os.environ), os.getcwd(), "-u" in python
    request = pickle.dumps((process, (program, sys.argv, sys.path)))
    socket.send_fds(server, [len(request).to_bytes(4, "big")], files)
    server.sendall(request)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, frame: server.send(bytes([number])))
    status = int(server.recv(8) or 1)
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to remove
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def connect(folder, flags):
    """A connection to the server for this kind of process, which is started if there is none."""
    early = [(k, v) for k, v in os.environ.items() if k.startswith(READ_EARLY)]
    early = sorted(item for item in early if item[0] not in READ_LATE)
    kind = sys.prefix, flags, early, os.readlink("/proc/self/ns/net")
    address = os.path.join(folder, hashlib.sha256(repr(kind).encode()).hexdigest()[:12])
    with open(os.path.join(folder, "lock"), "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if "--multiprocessing-fork" in sys.argv:
            # Ranks take turns at two servers, so that they differ in hash seed as real ones do.
            os.write(lock.fileno(), b".")
            address += "+" * (os.path.getsize(lock.name) % 2)
        server = socket.socket(socket.AF_UNIX)
        if not os.path.exists(address):
            start_server(address, flags)
        server.connect(address)
    return server


def start_server(address, flags):
    import subprocess

    with socket.socket(socket.AF_UNIX) as listener, open(f"{address}.log", "w") as log:
        listener.bind(address)
        listener.listen()
        subprocess.Popen(
            [sys.executable, *flags, os.path.join(HERE, "server.py"), str(listener.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=HERE,
            env=os.environ | {"WARM_STARTS": "", "PYTHONPATH": ""},
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )


if (
    os.path.isdir(os.environ.get("WARM_STARTS", ""))
    and os.path.dirname(sys.prefix) == ENVS
    and sys.argv[0] not in ("", "-")
    and os.environ.get("PYTHONHASHSEED", "0") == "0"  # the one that `samestep run` gives its ranks
):
    hand_over(os.environ["WARM_STARTS"])
