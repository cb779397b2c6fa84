"""Runs a script, as `samestep run` does."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from samestep.compat_tests.comparing.instruments import Instruments, InstrumentsFor, seed_all
from samestep.compat_tests.comparing.journal import Journal
from samestep.compat_tests.comparing.results import RunRecord
from samestep.scripts.execution import execute
from samestep.scripts.job import ScriptJob
from samestep.scripts.patching import Patch, install
from samestep.scripts.state import Refused, ScriptRun
from samestep.scripts.table import ALWAYS
from samestep.utils.modes import unseen

_WRITERS = ("torch:save", "safetensors.torch:save_file", "safetensors.torch:save_model")


class _ScriptWatch:
    """A step of a script lasts until an optimizer has made an update."""

    def __init__(self, job: ScriptJob, instruments_for: InstrumentsFor) -> None:
        self._job, self._instruments_for = job, instruments_for
        self._depth, self._is_over = 0, False  # of optimizers that wrap others

    @contextlib.contextmanager
    def __call__(self, run: ScriptRun) -> Iterator[None]:
        self._run, backend = run, run.backend
        self.instruments: Instruments = self._instruments_for(
            backend, os.path.abspath(self._job.argv[0])
        )
        self._observer = self.instruments.observer
        self._journal = Journal(self._observer.folder)
        self._journal.start()
        install(run, [Patch("", ALWAYS, "", dict.fromkeys(_WRITERS, self._write))])
        if self.instruments.record.has_numbers:
            self._install(run)
        seed_all()
        with self.instruments.active():
            yield
            self._conclude()

    def _install(self, run: ScriptRun) -> None:
        prepare = run.backend.prepare

        def prepare_observed(model: nn.Module, **options: Any) -> nn.Module:
            with self._observer.moving(model):
                return prepare(model, **options)

        vars(run.backend)["prepare"] = prepare_observed
        run.before_update.append(self._before_update)
        run.after_update.append(self._after_update)
        nn.modules.module.register_module_forward_pre_hook(self._before_forward)
        if auditor := self.instruments.auditor:
            auditor.is_paused = lambda: run.inside and not self._depth
        install(run, [Patch("", ALWAYS, "", {"torch:Tensor.backward": self._backward})])

    def _before_forward(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and self._observer.is_a_model(module):
            for number, tensor in enumerate(args):
                if isinstance(tensor, Tensor) and tensor.grad_fn is None:
                    self._observer.keep(
                        f"input {number} of {type(module).__name__}", tensor, "data"
                    )

    def _backward(
        self, run: ScriptRun, original: Any, loss: Tensor, /, *args: Any, **kw: Any
    ) -> Any:
        if not run.inside:
            self._observer.keep("loss", loss, "loss")
        return original(loss, *args, **kw)

    def _write(self, run: ScriptRun, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A run must neither replace the user's trained model, nor resume from an earlier run's."""
        destination = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
        is_a_file = isinstance(getattr(destination, "name", destination), str | os.PathLike)
        if run.updates and is_a_file and not run.inside:
            self._end()
        self._journal.note(destination)  # which native code will open
        return original(*args, **kwargs)

    def _before_update(self, optimizer: Any) -> None:
        if not self._depth:
            name = f"{type(optimizer).__name__}.step"
            self.instruments.record.update_places.append((name, self._observer.locator.here()))
            self._observer.keep_gradients([optimizer])
            self.instruments.set_updating(True)
        self._depth += 1

    def _after_update(self, optimizer: Any) -> None:
        self._depth -= 1
        self._journal.has_trained = True
        if self._is_over:
            raise Refused
        if not self._depth:
            self.instruments.set_updating(False)
            with unseen():
                self.instruments.end_step(self._observer.take_held(), [optimizer])
            if self._observer.step > self.instruments.request.steps:
                self._end()

    def _conclude(self) -> None:
        if not self._is_over:
            self._is_over = True
            self.instruments.conclude(lambda function: function)

    def _end(self) -> NoReturn:
        self._conclude()
        raise Refused


def run_script(job: ScriptJob, instruments_for: InstrumentsFor) -> RunRecord:
    result = execute(job, watch=(watch := _ScriptWatch(job, instruments_for)))
    record = watch.instruments.record
    record.findings = result.findings
    if result.status and not result.findings:
        record.error = result.error or f"The script exited with status {result.status}."
    return record
