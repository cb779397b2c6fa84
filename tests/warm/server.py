"""Imports torch once, and forks to run each program that `sitecustomize.py` hands over.

It imports neither samestep nor a vendor, so every program still does that for itself.
"""

import contextlib
import fcntl
import gc
import os
import pickle
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import time
import types

IDLE_LIMIT = 90  # seconds without work, after which it gives its memory back


def preload():
    # multiprocessing blocks these in its resource tracker, which may be what started this server.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})
    gc.disable()
    import torch._dynamo  # noqa: F401

    gc.freeze()  # no fork's collector then walks these objects, or copies their pages
    gc.set_threshold(20_000)  # tracers make objects by the million
    gc.enable()


def next_client(listener):
    """Returns in a new fork for each client, and in the server never."""
    address, last_used = listener.getsockname(), time.monotonic()
    while os.path.exists(address):  # the session removes the folder as it ends
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
        if select.select([listener], [], [], 0.5)[0]:
            client, last_used = listener.accept()[0], time.monotonic()
            if os.fork() == 0:
                return client
            client.close()
        elif time.monotonic() > last_used + IDLE_LIMIT:
            with open(os.path.join(os.path.dirname(address), "lock")) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not select.select([listener], [], [], 0)[0]:
                    os.unlink(address)
    os._exit(0)


def supervise(pid, client):
    """Send the program the stand-in's signals, and the stand-in the program's status."""

    def relay():
        with contextlib.suppress(ConnectionError):
            while number := client.recv(1):
                os.kill(pid, number[0])
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)  # as the stand-in was

    threading.Thread(target=relay, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)  # if it made a group, its parent knows only the stand-in's
    with contextlib.suppress(ConnectionError):
        client.send(str(status).encode())
    os._exit(0)


def take_the_place(received, files, environment, folder, unbuffered):
    """Become the process that the stand-in would have been, with torch imported."""
    spares = [fcntl.fcntl(file, fcntl.F_DUPFD, max(files) + 1) for file in received]
    for file in received:
        os.close(file)
    for spare, file in zip(spares, files, strict=True):
        os.dup2(spare, file)
        os.close(spare)
    if unbuffered:
        sys.stdout.reconfigure(write_through=True, line_buffering=True)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.modules["multiprocessing.process"].ORIGINAL_DIR = folder
    tempfile.tempdir = None
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()


def run(program, argv, path):
    """What Python does with `-c program`, `-m program` or a script."""
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    first = {"-c": "", "-m": os.getcwd()}.get(argv[0], os.path.dirname(os.path.realpath(program)))
    sys.argv[:], sys.path[:] = argv, [first, *path]
    sys.path_importer_cache.clear()
    if argv[0] == "-m":
        runpy._run_module_as_main(program)
    elif argv[0] == "-c":
        exec(program, vars(main))
    else:
        main.__file__ = os.path.abspath(program)
        with open(program, "rb") as script:
            code = compile(script.read(), main.__file__, "exec")
        exec(code, vars(main))


def main():
    preload()
    with socket.socket(fileno=int(sys.argv[1])) as listener:
        client = next_client(listener)
    os.setsid()
    header, received, *_ = socket.recv_fds(client, 4, 250)
    size = int.from_bytes(header, "big")
    process, program = pickle.loads(client.recv(size, socket.MSG_WAITALL))
    if pid := os.fork():
        for file in received:
            os.close(file)
        supervise(pid, client)
    client.close()
    take_the_place(received, *process)
    run(*program)


if __name__ == "__main__":
    main()
