"""Judges many operators in a process of their own, which is started again if one crashes it."""

from __future__ import annotations

import contextlib
import fnmatch
import gc
import os
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from samestep._errors import SetupError, UsageError
from samestep.backends.numerics import exact_products_from_now_on
from samestep.backends.registry import create_backend
from samestep.compat_tests.operations.judging import VERDICTS, OperatorResult, judge
from samestep.compat_tests.operations.samples import common_operators, operators
from samestep.distributed.launchers import outside_any_job
from samestep.processes.child import Child, Lost, interpreter
from samestep.utils.tempdirs import plain_folder

_START_UP = 300  # seconds


@dataclass
class Census:
    """What a backend does with each operator."""

    backend: str
    seed: int
    evidence: str = "not-run"
    versions: dict[str, str] = field(default_factory=dict)
    results: list[OperatorResult] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not any(result.verdict in ("failing", "wrong") for result in self.results)

    def tally(self) -> dict[str, int]:
        counts = Counter(result.verdict for result in self.results)
        return {verdict: counts[verdict] for verdict in VERDICTS if counts[verdict]}

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"tally": self.tally(), "passed": self.passed}


def take_census(
    backend: str,
    patterns: Sequence[str],
    *,
    seed: int = 0,
    timeout: float = 120,
    on_progress: Callable[[int, int], object] = lambda done, total: None,
) -> Census:
    """Judge the operators that match any of `patterns`: globs, or "common"."""
    census = Census(backend, seed)
    names: list[str] | None = None
    with plain_folder() as folder, Path(folder, "output").open("wb") as log:
        options = {"env": outside_any_job() | {"TMPDIR": folder}, "stdout": log, "stderr": log}
        while names is None or len(census.results) < len(names):
            job = backend, patterns, seed, len(census.results), folder
            child, sample = Child(_work, *job, python=interpreter(None), **options), ""
            try:
                names, census.evidence, census.versions = _greeting(child, backend)
                while len(census.results) < len(names):
                    if isinstance(news := child.receive(timeout), str):
                        sample = news
                        continue
                    census.results.append(news)
                    sample = ""
                    on_progress(len(census.results), len(names))
            except (Lost, TimeoutError) as error:
                assert names is not None
                reason = f"The process {str(error) or f'hung for {timeout:g} s'}."
                name = names[len(census.results)]
                census.results.append(OperatorResult(name, "failing", sample, reason))
            finally:
                child.end()
    return census


def _greeting(child: Child, backend: str) -> tuple[list[str], str, dict[str, str]]:
    try:
        greeting: Any = child.receive(_START_UP)
    except (Lost, TimeoutError) as error:
        how = str(error) or "hung"
        raise SetupError(
            f"The {backend} backend {how} as it started. Run `samestep backends`."
        ) from None
    if isinstance(greeting, Exception):
        raise greeting
    names, evidence, versions = greeting
    return names, evidence, versions


def _work(
    link: Connection, name: str, patterns: Sequence[str], seed: int, done: int, folder: str
) -> None:
    warnings.simplefilter("ignore")
    try:
        backend = create_backend(name)  # first, since `op_db` starts autograd
        names = _matching(patterns)
    except (SetupError, UsageError) as error:
        link.send(error)
        return
    exact_products_from_now_on(backend.device)
    os.chdir(folder)  # a vendor may leave files where it fails
    link.send((names, backend.evidence, backend.versions()))
    gc.freeze()  # spares each fork a collection
    for operator in names[done:]:
        link.send(judge(backend, operator, seed, link.send))
    with contextlib.suppress(EOFError):
        link.recv()  # a vendor can crash as it shuts down, so wait to be ended


def _matching(patterns: Sequence[str]) -> list[str]:
    names: set[str] = set()
    for pattern in patterns:
        if pattern == "common":
            found = list(common_operators() & operators().keys())
        else:
            known = operators()
            found = fnmatch.filter(known, pattern) or fnmatch.filter(known, f"*.{pattern}")
        if not found:
            raise UsageError(
                f"No operator in torch's op_db matches {pattern!r}. Try '*{pattern}*'."
            )
        names.update(found)
    return sorted(names)
