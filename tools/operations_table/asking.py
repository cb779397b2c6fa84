"""Gives probes to a vendor, in its own environment, and stores them with their verdicts."""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import pickle
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from samestep.backends.base import Backend
from samestep.backends.numerics import exact_products_from_now_on
from samestep.backends.registry import create_backend
from samestep.compat_tests.operations import judging
from samestep.quirks.findings import CEREBRAS, XLA
from tools.operations_table.probes import EXAMPLES, Probe, probes_of

BACKENDS = {XLA: "xla", CEREBRAS: "cerebras:validate"}
_HOPELESS = 4  # probes that fail before any has passed


class Answer(NamedTuple):
    """`verdict` is "ok" or one of the census's. `probe` is what `torch.save` made of it."""

    probe: bytes
    verdict: str
    about: str

    def load(self) -> Probe:
        return Probe(*torch.load(io.BytesIO(self.probe), weights_only=False))


def start(vendor: str) -> Backend:
    backend = create_backend(BACKENDS[vendor])
    exact_products_from_now_on(backend.device)
    if vendor == CEREBRAS:  # or each fork would pack samestep for the workers anew
        importlib.import_module("samestep.backends.cerebras.feeding")._archive()  # noqa: SLF001
    return backend


def ask_all(backend: Backend, names: list[str], seed: int, folder: Path) -> None:
    """Write a file for each operator that has none. After a crash, a second call goes on."""
    for name in names:
        if not (path := folder / f"{name}.answers").exists():
            gc.freeze()  # spares each fork a collection
            answers = ask(backend, name, seed, path.with_suffix(".log"))
            path.write_bytes(pickle.dumps(list(map(tuple, answers))))
            path.with_suffix(".log").unlink(missing_ok=True)


def stored(path: Path) -> list[Answer]:
    return [Answer(*answer) for answer in pickle.loads(path.read_bytes())]


def ask(backend: Backend, name: str, seed: int, log: Path) -> list[Answer]:
    """`log` lists the attempts that began and never ended, since those crashed the process."""
    crashed = set(log.read_text().splitlines()) if log.exists() else set()
    answers: list[Answer] = []

    def may_try(key: str) -> bool:
        log.write_text("\n".join([*crashed, key]))
        return key not in crashed

    def attempt(cases: list[tuple[Probe, judging.Case]]) -> tuple[str, str]:
        if not may_try(repr([f"{probe.source} {probe.name}{case[0]}" for probe, case in cases])):
            return "failing", "The process crashed."
        return judging.attempt(backend, [case for _, case in cases])

    def settle(cases: list[tuple[Probe, judging.Case]]) -> None:
        """Together if they all pass, and otherwise by halves."""
        is_hopeless = len(answers) >= _HOPELESS and all(a.verdict != "ok" for a in answers)
        if not cases or (is_hopeless and name != EXAMPLES):
            return
        verdict, reason = attempt(cases)
        verdict = "ok" if verdict in ("right", "lowers") else verdict
        if verdict != "ok" and len(cases) > 1:
            first = [[case] for case in cases[:3]] if not answers else []  # all may be hopeless
            rest = cases[len(first) :]
            for part in (*first, rest[: len(rest) // 2], rest[len(rest) // 2 :]):
                settle(part)
            return
        for probe, (sample, reference) in cases:
            is_dynamic = reference.has_dynamic_shape and verdict in ("slow", "failing")
            about = f"{probe.source} {probe.name}{sample}: {reason}"
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
                torch.save(tuple(probe), file := io.BytesIO())
                answers.append(Answer(file.getvalue(), "dynamic" if is_dynamic else verdict, about))
            if verdict != "ok" and any(tensor.requires_grad for tensor in sample.tensors):
                plain = probe.mapped(Tensor.detach)  # as an optimizer would call it
                case = judging.case_of(plain.sample(sample.invariant), name)
                settle([(plain, case)] if case else [])

    cases = []
    with contextlib.suppress(Exception):  # some entries cannot make samples on a CPU
        for probe, sample in probes_of(name, seed):
            lacks = not backend.capabilities.float64 and _has_float64(sample.tensors)
            is_safe = may_try(f"{probe.source} {sample}")  # some forms crash torch itself
            if is_safe and not lacks and (case := judging.case_of(sample, name)):
                cases.append((probe, case))
    settle(cases)
    return answers


def _has_float64(tensors: list[Tensor]) -> bool:
    return any(tensor.dtype is torch.float64 for tensor in tensors)
