"""What plain torch gives for a sample on the CPU, and how far rounding may move that."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.compat_tests.operations.samples import Sample
from samestep.utils.ops import op_info

_CPU = torch.device("cpu")
_PERTURBATIONS = 3


def results_and_gradients(
    sample: Sample, tensors: list[Tensor], cotangents: list[Tensor], device: torch.device
) -> list[Tensor]:
    """The sample's results, and then a gradient for each tensor that requires one."""
    results = sample.call(tensors, device)
    pairs = zip(results, cotangents, strict=False)
    terms = [(_as_real(out) * weight).sum() for out, weight in pairs if out.requires_grad]
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    grads: Any = [None] * len(wanted)
    if terms and wanted:
        grads = torch.autograd.grad(sum(terms[1:], terms[0]), wanted, allow_unused=True)
    found = [torch.zeros_like(t) if g is None else g for t, g in zip(wanted, grads, strict=True)]
    # Cerebras would rebuild a mere view of a changed tensor after the trace, and then refuse it.
    return [tensor.detach().clone() for tensor in (*results, *found)]


def _as_real(result: Tensor) -> Tensor:
    return result.real + result.imag if result.is_complex() else result.float()


class _Survey(TorchDispatchMode):
    is_random = has_dynamic_shape = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state() if op_info(func).is_random else None
        result = func(*args, **kwargs or {})
        self.is_random |= before is not None and not before.equal(torch.get_rng_state())
        if torch.Tag.dynamic_output_shape in func.tags:
            indices = args[1] if op_info(func).name == "index" else None
            masks = (index is not None and index.dtype is torch.bool for index in indices or ())
            self.has_dynamic_shape |= indices is None or any(masks)
        return result


class Reference:
    """Raises whatever torch does for `sample`.

    Attributes:
        cotangents: a random weight for each element of each result, in the loss.
        has_dynamic_shape: a shape depends on values, so no graph can hold the call.
    """

    def __init__(self, sample: Sample, *, uninitialized: bool) -> None:
        self._sample, self._generator = sample, torch.Generator().manual_seed(0)
        with _Survey() as survey:
            results = sample.call(self._copies(), _CPU)
        self.has_dynamic_shape, self._result_count = survey.has_dynamic_shape, len(results)
        self._has_values = not (uninitialized or survey.is_random)
        self.cotangents = [torch.randn(out.shape, generator=self._generator) for out in results]
        self.expected = results_and_gradients(sample, self._copies(), self.cotangents, _CPU)

    def difference(self, actual: list[Tensor], *, numbers: bool = True) -> str | None:
        """How `actual` is wrong, if it is. Without `numbers`, any floats will do for floats."""
        if len(actual) != len(self.expected):
            return f"The call gives {len(actual)} results and gradients, not {len(self.expected)}."
        for index, (got, want) in enumerate(zip(actual, self.expected, strict=True)):
            count = self._result_count
            name = f"Result {index}" if index < count else f"Gradient {index - count}"
            kinds = {t.dtype if numbers else t.is_floating_point() for t in (got, want)}
            if got.shape != want.shape or len(kinds) > 1:
                return (
                    f"{name} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}."
                )
            if not (numbers and self._has_values):
                continue
            if (error := _error(got, want)) > self._allowed(index, error):
                return f"{name} is off by {error:.3g}, where torch's reaches {_largest(want):.3g}."
        return None

    def _copies(self, perturbed: bool = False) -> list[Tensor]:
        def copy(tensor: Tensor) -> Tensor:
            values = tensor.detach().clone(memory_format=torch.contiguous_format)
            values = self._perturbed(values, values.dtype) if perturbed else values
            return values.requires_grad_(tensor.requires_grad)

        return list(map(copy, self._sample.tensors))

    def _perturbed(self, values: Tensor, rounding: torch.dtype) -> Tensor:
        if not rounding.is_floating_point:
            return values
        most = 1 if rounding.itemsize == 2 else 2
        steps = torch.randint(-most, most + 1, values.shape, generator=self._generator)
        return (values * (1 + steps * torch.finfo(rounding).eps)).to(values.dtype)

    def _allowed(self, index: int, error: float) -> float:
        """A few roundings of the largest element, or what as many of the inputs do to it.

        The latter covers ill-conditioned problems, and ties that either side may break.
        """
        want = self.expected[index]
        is_half = any(
            t.dtype in (torch.bfloat16, torch.half) for t in (want, *self._sample.tensors)
        )
        rounding = (2**-5 if is_half else 2**-15) * max(_largest(want), 0.1)
        allowed = rounding if want.is_floating_point() or want.is_complex() else 0.0
        for attempt in range(_PERTURBATIONS + is_half if error > allowed else 0):
            with contextlib.suppress(RuntimeError):  # the inputs have left its domain
                tensors = self._copies(perturbed=attempt < _PERTURBATIONS)
                if attempt == _PERTURBATIONS:  # torch's own kernel may be the imprecise one
                    tensors = [t.float() if t.is_floating_point() else t for t in tensors]
                pairs = zip(self.cotangents, self.expected, strict=False)
                weights = [self._perturbed(weight, result.dtype) for weight, result in pairs]
                moved = results_and_gradients(self._sample, tensors, weights, _CPU)[index]
                if moved.shape == want.shape:
                    safety = 2 if is_half else 4
                    allowed = max(allowed, safety * _largest(_wide(moved) - _wide(want)))
        return allowed


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _largest(tensor: Tensor) -> float:
    finite = _wide(tensor).abs().nan_to_num(0, 0)
    return float(finite.max()) if finite.numel() else 0.0


def _error(got: Tensor, want: Tensor) -> float:
    """The largest difference, which is infinite where only one is NaN."""
    got, want = _wide(got), _wide(want)
    gaps = (got - want).abs()[~((got == want) | (got.isnan() & want.isnan()))]
    return float(gaps.nan_to_num(torch.inf, torch.inf).max()) if gaps.numel() else 0.0
