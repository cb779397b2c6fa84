"""Compiles a rule, once, into a kernel for flat tensors of any length.

The rule is traced and handed straight to Inductor. Going through Dynamo would check
guards on every call, which costs more than the update of a mid-sized tensor.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor, fx

from samestep._errors import SetupError
from samestep.engine.fusion.tracing import Signature, example_inputs, repeat, simplest, trace
from samestep.state.slots import REMAINDER

_INDUCTOR_OPTIONS = {
    "size_asserts": True,  # without them, torch 2.16 forgets to read the length
    "compile_threads": 1,  # no pool of processes for one small kernel
    "cpp.dynamic_threads": True,  # follow torch.set_num_threads
}
# Parameters a call. After a large tensor has emptied the caches, a call costs about 40 µs.
_BATCH = 8


class Kernel:
    """A compiled rule."""

    def __init__(
        self, signature: Signature, prepare: fx.GraphModule, update: fx.GraphModule
    ) -> None:
        self._signature, self._prepare, self._graph = signature, prepare.forward, update
        self._one = _compile(repeat(update, signature, 1))
        self._many: Callable[..., object] | None = None

    def __call__(self, members: Sequence[Sequence[Tensor]], scalars: Sequence[Tensor]) -> None:
        """Update each member's vectors in place."""
        prepared = self._prepare(*scalars)
        # A rule that takes norms reads a tensor twice, and alone it finds it still in cache.
        batched = len(members) // _BATCH * _BATCH if self._signature.rule.elementwise else 0
        for start in range(0, batched, _BATCH):
            self._many = self._many or _compile(repeat(self._graph, self._signature, _BATCH))
            self._many(*chain.from_iterable(members[start : start + _BATCH]), *prepared)
        for vectors in members[batched:]:
            self._one(*vectors, *prepared)
        if REMAINDER.name in self._signature.slot_names:  # see `trace`
            place = self._signature.slot_names.index(REMAINDER.name)
            for weight, _, *slots in members:
                slots[place].sub_(weight)


_kernels: dict[Signature, Kernel | str] = {}  # or why there is none
_broken_devices: dict[str, str] = {}


def kernel_for(signature: Signature, required: bool) -> Kernel | None:
    """The compiled rule. If there can be none: an error if `required`, else one warning."""
    found = _kernels.get(signature) or _broken_devices.get(signature.device.type)
    if found is None:
        found = _kernels[signature] = _build(signature)
        if isinstance(found, str) and not required:
            warnings.warn(f"{found} It runs eagerly instead, which is slower.", stacklevel=2)
    if isinstance(found, Kernel):
        return found
    if required:
        raise SetupError(f"{found} Or leave out fused=True.")
    return None


def _build(signature: Signature) -> Kernel | str:
    name = getattr(signature.rule.function, "__qualname__", "The rule")
    try:
        graphs = trace(signature)
    except Exception as error:  # running it eagerly will show a real fault for what it is
        return f"{name} cannot be fused ({_brief(error)}). `samestep check` finds such faults."
    try:
        return Kernel(signature, *graphs)
    except Exception as error:
        reason = f"{name} could not be compiled ({_brief(error)})."
    if _compiler_works(signature.device):
        return f"{reason} Write the failing operation another way, or try another torch."
    device = signature.device.type
    tool = "a C++ compiler (or name one in CXX)" if device == "cpu" else "Triton"
    _broken_devices[device] = f"{reason} Install {tool}."
    return _broken_devices[device]


def _compiler_works(device: torch.device) -> bool:
    try:
        _compile(simplest(device))
    except Exception:
        return False
    return True


def _compile(graph: fx.GraphModule) -> Callable[..., object]:
    import torch._inductor

    inputs = example_inputs(graph)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Inductor's remarks on its own internals
        compiled: Callable[..., object] = torch._inductor.compile(graph, inputs, _INDUCTOR_OPTIONS)  # noqa: SLF001
    # Faulty generated code should fail here, and not halfway through a user's weights.
    compiled(*(torch.ones((2,) * t.ndim, dtype=t.dtype, device=t.device) for t in inputs))
    return compiled


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
