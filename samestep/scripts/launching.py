"""Runs a job in new processes: the rehearsal, and then each rank. None is left behind."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import pickle
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch

from samestep._errors import SetupError, UsageError
from samestep.backends.registry import backend_class, get_backend
from samestep.distributed import launchers
from samestep.distributed.objects import broadcast_json
from samestep.distributed.rendezvous import LOOPBACK
from samestep.quirks.findings import Finding, distinct
from samestep.scripts.execution import execute
from samestep.scripts.files import remove_empty_folders
from samestep.scripts.interpreter import SignalExit, require_script
from samestep.scripts.job import Rehearsal, ScriptJob, ScriptResult
from samestep.scripts.ranks import STORE
from samestep.scripts.signals import POSTED, SignalPost
from samestep.utils.tempdirs import plain_folder

_GRACE = 5.0  # seconds for the other ranks to end by themselves, once one has failed
_PARTED = (
    "samestep run: one rank ended the script while another went on. Decide nothing by a training "
    "metric, which each has of its own examples, but by `loss.item()` or a loop without gradients."
)
_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def run_script(job: ScriptJob, *, here: bool = False) -> ScriptResult:
    """Run a job to its end.

    Args:
        here: one rank may run in this process, which then stays patched.

    Raises:
        SetupError, UsageError: the script could not be started.
    """
    require_script(job)
    if (started := launchers.current_job()) is not None:
        return _join_launcher(job, started.size)
    if job.ranks == 1 and here:
        return execute(job)
    with plain_folder() as name:
        folder = Path(name)
        if job.ranks == 1:
            return _run_ranks(job, None, [{}], folder)
        backend = _class_for_ranks(job)
        backend.check_ranks(job.ranks)
        if isinstance(rehearsal := _rehearse(job, folder), ScriptResult):
            return rehearsal
        shared = _same_hashes() | {launchers.IGNORE_LAUNCHER: "1"}
        shared |= {STORE: str(folder / "script-store"), "GLOO_SOCKET_IFNAME": LOOPBACK}
        shared |= {} if rehearsal.own_group else {POSTED: str(folder / "signal")}
        with backend.rendezvous(job.ranks, folder) as environments:
            return _run_ranks(job, rehearsal, [shared | own for own in environments], folder)


def _class_for_ranks(job: ScriptJob) -> Any:
    backend = backend_class(job.backend)
    if not backend.capabilities.eager:
        backend.check_ranks(job.ranks)
        raise SetupError(
            f"The {job.backend} backend runs a script as one rank, since only an eager backend's "
            "ranks can share its batches. Leave out --ranks. xla:spmd then uses all XLA devices."
        )
    return backend


def _same_hashes() -> dict[str, str]:
    """So that a set, such as a vocabulary, has one order in all processes."""
    return {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}


def _join_launcher(job: ScriptJob, ranks: int) -> ScriptResult:
    """Be one of the ranks of torchrun, horovodrun, mpirun or srun. The first rehearses."""
    if job.ranks not in (1, ranks):
        raise SetupError(
            f"{job.ranks} ranks were asked for, inside a launcher that has started {ranks}. "
            "Set the number in one place."
        )
    _class_for_ranks(job := dataclasses.replace(job, ranks=ranks))
    backend, sent = get_backend(job.backend), ""
    if backend.rank == 0:
        with plain_folder() as folder:
            sent = pickle.dumps(_rehearse(job, Path(folder))).hex()
    rehearsal = pickle.loads(bytes.fromhex(broadcast_json(backend, sent, "rehearsal")))
    result = rehearsal if isinstance(rehearsal, ScriptResult) else execute(job, rehearsal)
    return dataclasses.replace(result, findings=[]) if backend.rank else result


def _rehearse(job: ScriptJob, folder: Path) -> Rehearsal | ScriptResult:
    """Run the script on one rank up to its first updates, or else say how it ended."""
    rehearsal, log = Rehearsal(secrets.randbits(31)), folder / "rehearsal.log"
    ranked = {name for name in os.environ if name.startswith("HOROVOD_")} | {"RANK", "LOCAL_RANK"}
    env = {name: value for name, value in launchers.outside_any_job().items() if name not in ranked}
    request = folder / "rehearsal"
    request.write_bytes(pickle.dumps((job, rehearsal, True)))
    with log.open("wb") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        status = _supervise([(request, {"env": env | _same_hashes(), **streams})])[0]
    if isinstance(answer := _answer(request, status), Rehearsal):
        remove_empty_folders(answer.folders)
        return answer
    sys.stderr.write(log.read_text(errors="replace"))
    if answer.status == 0:
        reason = (
            "The script ran to its end on one rank without a step of any `torch.optim.Optimizer`, "
            "so more ranks would only repeat its work."
        )
        where = os.path.abspath(job.argv[0]), 0
        answer.findings = [Finding("ranks", *where, reason, "Leave out --ranks.", (job.backend,))]
        answer.status = 1
    return answer


def _run_ranks(
    job: ScriptJob,
    rehearsal: Rehearsal | None,
    environments: list[dict[str, str]],
    folder: Path,
) -> ScriptResult:
    requests = [folder / f"rank-{rank}" for rank in range(job.ranks)]
    with contextlib.ExitStack() as logs:
        starts = []
        for rank, (request, environment) in enumerate(zip(requests, environments, strict=True)):
            request.write_bytes(pickle.dumps((job, rehearsal, False)))
            options: dict[str, Any] = {"env": os.environ | environment}
            if rehearsal is not None:
                options["stdin"] = subprocess.DEVNULL
                if rank and not rehearsal.own_group:
                    options["stderr"] = logs.enter_context(request.with_suffix(".log").open("wb"))
            starts.append((request, options))
        statuses = _supervise(starts)
    results: dict[int, Any] = {rank: _answer(requests[rank], statuses[rank]) for rank in statuses}
    failures = [rank for rank, result in results.items() if result.status]
    # A failed collective is mostly caused by another rank's end.
    failures.sort(key=lambda rank: str(results[rank].error).startswith("CollectiveError"))
    culprit = next(iter(failures), 0)
    log = requests[culprit].with_suffix(".log")
    ends = {(results[rank].status, results[rank].error) for rank in (0, culprit)}
    if len(ends) > 1 and log.exists() and not results[culprit].findings:
        tail = log.read_text(errors="replace")[-8000:]
        print(f"samestep run: rank {culprit} failed first.\n{tail}", file=sys.stderr)
    if failures and len(failures) < job.ranks and "CollectiveError" in str(results[culprit].error):
        print(_PARTED, file=sys.stderr)
    findings = results[0].findings or results[culprit].findings
    return dataclasses.replace(results[culprit], findings=distinct(findings))


def _answer(request: Path, status: int) -> Any:
    """What a process left for us. Its status counts most, since it may have crashed later."""
    path = request.with_suffix(".answer")
    answer = pickle.loads(path.read_bytes()) if path.exists() else ScriptResult(status)
    if isinstance(answer, Exception):
        raise answer
    return (
        dataclasses.replace(answer, status=status) if isinstance(answer, ScriptResult) else answer
    )


def _supervise(starts: list[tuple[Path, Any]]) -> dict[int, int]:
    """Serve each request in a process group of its own. Gives the statuses, as they came."""
    lifeline, held = os.pipe()
    processes: list[subprocess.Popen[bytes]] = []
    statuses: dict[int, int] = {}
    try:
        with _catching_signals(post := SignalPost(starts[0][1]["env"].get(POSTED))):
            for request, options in starts:
                code = f"from {__name__} import serve; serve({str(request)!r}, {lifeline})"
                options |= {"pass_fds": [lifeline], "start_new_session": True}
                processes.append(subprocess.Popen([sys.executable, "-c", code], **options))
            deadline = float("inf")
            while len(statuses) < len(processes) and time.monotonic() < deadline:
                time.sleep(0.02)
                for number, process in itertools.product(post.overdue(), processes):
                    process.send_signal(number)
                for rank, process in enumerate(processes):
                    if (status := process.poll()) is not None:
                        statuses.setdefault(rank, status)
                if any(statuses.values()):
                    deadline = min(deadline, time.monotonic() + _GRACE)
    finally:
        for rank, process in enumerate(processes):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            statuses.setdefault(rank, process.wait())
        os.close(lifeline)
        os.close(held)
    return statuses


@contextlib.contextmanager
def _catching_signals(post: SignalPost) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in _FORWARDED if is_main]
    handlers = [signal.signal(number, lambda n, frame: post.add(n)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, handlers, strict=True):
            signal.signal(number, handler)


def serve(path: str, lifeline: int) -> NoReturn:
    """The entry point of each process that `_supervise` starts."""

    def end_with_launcher() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    def reply(answer: object) -> None:
        Path(path).with_suffix(".answer").write_bytes(pickle.dumps(answer))

    def finish() -> NoReturn:
        reply(rehearsal)
        os._exit(0)  # not even the script's `finally` blocks may run

    threading.Thread(target=end_with_launcher, daemon=True).start()
    job, rehearsal, is_rehearsal = pickle.loads(Path(path).read_bytes())
    if job.ranks > 1 and not is_rehearsal and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // job.ranks))
    ending = SignalExit()
    try:
        reply(result := execute(job, rehearsal, finish if is_rehearsal else None))
    except (SetupError, UsageError) as error:
        reply(error)
        sys.exit(2)
    sys.exit(ending.code_for(result.status))
