"""Names the module and the line that a call comes from."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Iterable

from torch import nn

from samestep.compat_tests.checking.jobs import CheckedJob
from samestep.compat_tests.comparing.results import Place
from samestep.compat_tests.workloads.job import Job
from samestep.scripts.state import INSTALLED
from samestep.utils.callers import OURS_AND_TORCHS, can_be_at_fault

_CALL = nn.Module._call_impl.__code__  # noqa: SLF001
_LOOPS = tuple(inspect.getfile(cls) for cls in (Job, CheckedJob))


class Locator:
    """Knows the models' names.

    Attributes:
        fallback: the place of a call that no line of the user's leads to.
    """

    def __init__(self, backend: object, job_file: str | None) -> None:
        self.fallback = Place()
        self._names: dict[int, str] = {}
        # A backend's own hooks and patches run inside the model, and are not the user's lines.
        classes = (cls for cls in type(backend).__mro__ if cls.__module__ != "builtins")
        self._hidden = {inspect.getfile(cls) for cls in classes} - {job_file} | set(_LOOPS)

    def add(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        self._names |= {id(module): name or type(module).__name__ for name, module in modules}

    def here(self) -> Place:
        module = innermost = own = None
        for frame, line in traceback.walk_stack(sys._getframe()):  # noqa: SLF001
            file = frame.f_code.co_filename
            if frame.f_code.co_name == "play" and file.startswith(OURS_AND_TORCHS):
                break  # beyond it is samestep's own command
            if frame.f_code is _CALL and module is None:
                called = frame.f_locals["self"]
                module = self._names.get(id(called), type(called).__name__)
            elif own is None and self._may_be_named(file):
                innermost = innermost or (file, line)
                if INSTALLED not in file and not file.startswith(OURS_AND_TORCHS):
                    own = file, line
            if own and module:
                break
        if innermost is None:
            return self.fallback._replace(module=module)
        within = "{}:{}".format(*innermost) if own and own != innermost else None
        return Place(module, *(own or innermost), within)

    def _may_be_named(self, file: str) -> bool:
        return can_be_at_fault(file) and file not in self._hidden and not file.startswith("<")
