"""Finds a backend by name. No vendor is imported until its backend is selected."""

from __future__ import annotations

import argparse
import os
import threading
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import torch

from samestep._errors import SetupError, UsageError
from samestep.backends.base import Backend
from samestep.distributed.launchers import current_job
from samestep.utils import devices
from samestep.utils.callers import warn

_ENTRY_POINTS = "samestep.backends"
_BUILT_IN = {
    "cpu": "samestep.backends.torch_native:CPUBackend",
    "accelerator": "samestep.backends.torch_native:AcceleratorBackend",
    "cuda": "samestep.backends.torch_native:CUDABackend",
    "strict": "samestep.backends.strict:StrictBackend",
    "horovod": "samestep.backends.horovod:HorovodBackend",
    "xla": "samestep.backends.xla.backend:XLABackend",
    "xla:spmd": "samestep.backends.xla.spmd:SPMDBackend",
    "cerebras": "samestep.backends.cerebras.backend:CerebrasBackend",
    "cerebras:cpu": "samestep.backends.cerebras.backend:CerebrasCPUBackend",
    "cerebras:validate": "samestep.backends.cerebras.backend:CerebrasValidateBackend",
}
_FIXES = {
    "horovod": "Build it for this torch with `python -m samestep.build_horovod`, or select "
    "cpu or cuda, which use torch.distributed.",
    "xla": "Install matching versions with `pip install torch==2.9.0 torch-xla==2.9.0`, "
    "or select strict, which applies XLA's rules on the CPU.",
    "cerebras": "In an environment of its own, since it pins torch, run "
    "`pip install cerebras-pytorch==2.10.0`. Or select strict, which applies its rules on the CPU.",
}

_shared: dict[str, tuple[Backend, dict[str, Any]]] = {}
_warned_about: set[str | None] = set()  # accelerators that the default left unused
_this_thread = threading.local()  # XLA's replicas are threads, each with a backend of its own


def _entries() -> dict[str, EntryPoint]:
    ours = {name: EntryPoint(name, target, _ENTRY_POINTS) for name, target in _BUILT_IN.items()}
    return ours | {e.name: e for e in entry_points(group=_ENTRY_POINTS) if e.name not in ours}


def backend_names() -> list[str]:
    """Every name that `get_backend` knows, usable here or not."""
    return list(_entries())


def resolve_name(name: str | None) -> str:
    """`name`, else `$SAMESTEP_BACKEND`, else cuda if there is a GPU, else cpu."""
    if name is None:
        name = os.environ.get("SAMESTEP_BACKEND") or _default_name()
    if name not in _BUILT_IN and name not in backend_names():
        raise UsageError(f"Unknown backend {name!r}. Choose from: {', '.join(backend_names())}.")
    return name


def _default_name() -> str:
    if torch.cuda.is_available():
        return "cuda"
    device_type = devices.accelerator_type()
    if device_type not in (None, *devices.RECORDING, *_warned_about):
        _warned_about.add(device_type)
        warn(
            "No backend was named, so samestep runs on the CPU, although torch has a device of "
            f"type {device_type}. Select the accelerator backend to use it, or cpu to silence this."
        )
    return "cpu"


def fix_for(name: str) -> str:
    """What to do about a backend whose package is missing or broken."""
    general = f"Reinstall the package that has {_entries()[name].value}."
    return _FIXES.get(name.partition(":")[0], general)


def import_path(name: str) -> tuple[str, str]:
    """The module and the attribute that a backend is registered as."""
    entry = _entries()[name]
    return entry.module, entry.attr


def backend_class(name: str) -> type[Backend]:
    """Import the adapter for `name`, or raise a `SetupError` that says how to fix it."""
    entry = _entries()[resolve_name(name)]
    try:
        loaded = entry.load()
    except Exception as error:  # a broken install can raise anything
        cause = f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"
        message = f"The {name} backend cannot be loaded ({cause}). {fix_for(name)}"
        raise SetupError(message) from error
    if not (isinstance(loaded, type) and issubclass(loaded, Backend)):
        raise SetupError(
            f"The {name} backend's entry point, {entry.value}, is not a samestep.Backend."
        )
    return loaded


def get_backend(
    name: str | None = None, *, timeout: float | None = None, **options: Any
) -> Backend:
    """The backend called `name`. It is never swapped for another.

    Args:
        name: None means `$SAMESTEP_BACKEND`, else "cuda" if there is a GPU, else "cpu".
        timeout: the deadline of each collective, in seconds. The default is
            `$SAMESTEP_TIMEOUT`, else 600.
        options: for the vendor, such as Cerebras's `cluster_config`.

    Raises:
        SetupError: it cannot be used here. The message says what would fix that.
    """
    name = resolve_name(name)
    running = getattr(_this_thread, "backends", {}).get(name) or _shared.get(name)
    if running is None:
        backend = create_backend(name, timeout=timeout, **options)
        # Only one rank running eagerly has nothing that a second caller must share.
        if backend.world_size > 1 or not backend.capabilities.eager:
            _shared[name] = backend, options
        return backend
    backend, first_options = running
    if options and options != first_options:
        raise SetupError(
            f"The {name} backend is already running. Give its options when first selecting it."
        )
    if timeout is not None:
        backend.timeout = timeout
    return backend


def create_backend(name: str, **options: Any) -> Backend:
    """A new backend, whatever is already running."""
    cls, job = backend_class(name), None if _has_joined() else current_job()
    if job is not None and not cls.capabilities.ranks:
        raise job.refusal(f"the {name} backend", "That backend runs as one rank, so start it once.")
    backend = cls(**options)
    if job is not None and backend.world_size == 1:
        raise job.refusal(f"the {name} backend", "Start them with samestep.launch.")
    backend.name = name
    return backend


def _has_joined() -> bool:
    """Whether the ranks are connected already, so that a further backend is alone on purpose."""
    in_torch = torch.distributed.is_available() and torch.distributed.is_initialized()
    return in_torch or any(backend.world_size > 1 for backend, _ in list(_shared.values()))


def start_launched_rank(name: str, *, timeout: float | None = None, **options: Any) -> Backend:
    """Make this thread's backend, which `get_backend` will then return."""
    backend = create_backend(name, timeout=timeout, **options)
    _this_thread.backends = {name: (backend, options)}
    _shared.setdefault(name, (backend, options))
    return backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--backend` to `parser`. Pass its value to `get_backend` or `launch`."""
    parser.add_argument(
        "--backend",
        choices=backend_names(),
        metavar="NAME",
        help="one of %(choices)s (default: $SAMESTEP_BACKEND, else cuda if there is one, else cpu)",
    )
