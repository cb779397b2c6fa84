"""The work of each part. A trial returns what it found, with a `reason` if something failed."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

import samestep as ss
from benchmarks import porting
from benchmarks.sizes import sized
from examples import relay as legs
from samestep.backends.registry import backend_class, resolve_name
from samestep.compat_tests.runner import reports
from samestep.compat_tests.runner.conformance import run_suite
from samestep.engine.fusion import native
from tools.first_run.parts import FAILED, NOT_RUN, RESULT

Found = dict[str, Any]

_FAMILIES = sized(["gpt2", "llama", "t5", "bert", "vit", "resnet"], ["gpt2"])
_PORTS = sized(["RAdam", "NAdam", "Adadelta"], ["Adadelta"])
_RELAY_TOLERANCE = 1e-4


class NotRun(Exception):
    """This machine or backend lacks what the trial needs."""


def machine(name: str) -> Found:
    backend = ss.get_backend(name)
    found = {
        "backend": name,
        "device": backend.device_name,
        "evidence": backend.evidence,
        "versions": {"samestep": ss.__version__} | backend.versions(),
        "capabilities": dataclasses.asdict(backend.capabilities),
    }
    query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
    if backend.device.type == "cuda":
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            found["cards"] = subprocess.check_output(query, text=True, timeout=20).splitlines()
    return found


def suite(name: str) -> Found:
    return _conform(name, keywords=sized("", "tensors or (reference and lars)"))


def on_ranks(name: str) -> Found:
    ranks = int(os.environ["FIRST_RUN_RANKS"])
    try:
        backend_class(name).check_ranks(ranks)
    except ss.SetupError as error:
        raise NotRun(str(error)) from None
    exchanges = "collectives or runner or replicas or gradients or compression or kfac"
    return _conform(name, ranks, keywords=sized(exchanges, "runner"))


def fused(name: str) -> Found:
    _require_compiler(name)
    optimizers = sized(["sgd", "adamw"], ["lion"])
    return _conform(name, optimizers=optimizers, keywords="trajectories or reload", fused=True)


def _conform(name: str, ranks: int = 1, **selection: Any) -> Found:
    def show(done: int, total: int) -> None:
        if done % 50 == 0:  # which is all that remains if the time runs out
            print(f"{done} of {total} checks")

    # A check that hangs must leave time for the others. Only compiling takes long.
    patience = float(os.environ["FIRST_RUN_LIMIT"]) / (1 if selection.get("fused") else 4)
    results = run_suite(name, ranks, timeout=patience, on_progress=show, **selection)
    found = results.as_json()
    found["tests"] = [test for test in found["tests"] if test["status"] != "pass"]
    tally = {"summary" if results.passed else "reason": reports.tally(results)}
    return {"selection": selection, "conform": found} | tally


def port(name: str) -> Found:
    verdicts = {kind: porting.verdict(getattr(torch.optim, kind), name) for kind in _PORTS}
    return _judged(verdicts, porting.PASSED)


def models(name: str) -> Found:
    from benchmarks import models  # it needs transformers

    torch.backends.cudnn.allow_tf32 = False  # they are compared with float32 on the CPU
    backend = ss.get_backend(name)
    return _judged({family: models.verdict(backend, family) for family in _FAMILIES}, models.OK)


def _judged(verdicts: dict[str, str], good: str) -> Found:
    if bad := [f"{name}: {text}" for name, text in verdicts.items() if not text.startswith(good)]:
        return {"cases": list(verdicts), "reason": "\n".join(bad)}
    return {"cases": list(verdicts), "summary": ", ".join(verdicts)}


def relay(name: str) -> Found:
    """From the CPU to the device and back, through checkpoints, beside a run that stays."""
    backend, cpu = ss.get_backend(name), ss.get_backend("cpu")
    if not backend.capabilities.numbers:
        raise NotRun("The backend computes nothing.")
    gaps = {}
    for optimizer in legs.OPTIMIZERS:
        relayed, unbroken = Path(optimizer), Path(f"{optimizer}-unbroken")
        for runner in (cpu, backend, cpu):
            legs.train(runner, optimizer, relayed, legs.STEPS)
        legs.train(cpu, optimizer, unbroken, 3 * legs.STEPS)
        gaps[optimizer] = (legs.weights_in(relayed) - legs.weights_in(unbroken)).abs().max().item()
    close = all(gap <= _RELAY_TOLERANCE for gap in gaps.values())
    text = ", ".join(f"{optimizer} ends {gap:.1e} away" for optimizer, gap in gaps.items())
    return {"summary" if close else "reason": text}


def speed(name: str, section: str) -> Found:
    """Figures for the report. A missed target is no failure."""
    capabilities = backend_class(name).capabilities
    if not capabilities.numbers:
        raise NotRun("The backend computes nothing.")
    if not capabilities.retrace:
        raise NotRun("The baseline, torch.optim, cannot run in a step that is traced once.")
    if section == "fused":
        _require_compiler(name)
    if emulated := ss.get_backend(name).evidence == "emulated":
        os.environ["BENCHMARK_SMOKE"] = "1"  # in full, it outlasts the whole run
    sys.argv[1:] = ["--backend", name, "--only", section, "--no-memory", "--json", "rows.json"]
    runpy.run_module("benchmarks.speed", run_name="__main__")
    rows = json.loads(Path("rows.json").read_text())
    if emulated:
        return {"summary": f"{len(rows)} tiny cases ran. An emulation's times mean nothing."}
    return {"rows": rows, "summary": f"{len(rows)} figures"}


def _require_compiler(name: str) -> None:
    if not backend_class(name).capabilities.eager:
        raise NotRun("This backend does not use the fused path.")
    try:
        native.compiler()
    except ss.SetupError:
        raise NotRun("There is no C compiler.") from None


def main(trial: str, *arguments: str) -> None:
    try:
        found = globals()[trial](resolve_name(None), *arguments)
        found |= {"status": FAILED} if "reason" in found else {}
    except NotRun as lack:
        found = {"status": NOT_RUN, "reason": str(lack)}
    except ss.SetupError as error:
        found = {"status": FAILED, "reason": str(error)}
    Path(RESULT).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
