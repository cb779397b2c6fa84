"""K-FAC's layers: each supported module, seen as a matrix that maps input rows to output rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ELEMENTS_PER_THREAD = 1 << 20  # a piece of patches stays in the cache while it is multiplied
_ELEMENTS_ON_A_DEVICE = 1 << 26  # an accelerator wants few, large kernels


class Layer:
    """A module that computes `x @ weight.T + bias`. Subclasses describe other layouts.

    Attributes:
        module: it has a `weight`, and may have a `bias`.
    """

    def __init__(self, module: Any) -> None:
        self.module = module

    def obstacle(self) -> str | None:
        """Why this module cannot be preconditioned, if it cannot."""
        return None

    def to_matrix(self, weight: Tensor) -> Tensor:
        """The weight, or its gradient, with one row for each output."""
        return weight.flatten(1)

    def from_matrix(self, matrix: Tensor) -> Tensor:
        """Undo `to_matrix`."""
        return matrix.reshape(self.module.weight.shape)

    def input_rows(self, inputs: Tensor) -> Tensor:
        """X without its column of ones: each vector that the matrix is applied to, as a row."""
        return inputs.reshape(-1, inputs.shape[-1])

    def output_rows(self, grad: Tensor) -> Tensor:
        """Y: the gradient of the module's output, with one row for each row of X."""
        return grad.reshape(-1, grad.shape[-1])

    def positions(self, output: Tensor) -> int:
        """S, which scales both factors: a convolution's output positions, and otherwise 1."""
        return 1


class TransposedLayer(Layer):
    """A module that computes `x @ weight + bias`, as transformers' `Conv1D` does."""

    def to_matrix(self, weight: Tensor) -> Tensor:
        return weight.T

    def from_matrix(self, matrix: Tensor) -> Tensor:
        return matrix.T


class Conv2dLayer(Layer):
    """A convolution, whose rows are patches: Grosse and Martens, "A Kronecker-factored
    approximate Fisher matrix for convolution layers" (2016).
    """

    def obstacle(self) -> str | None:
        groups = self.module.groups
        return f"it is a grouped convolution (groups={groups})" if groups > 1 else None

    def input_rows(self, inputs: Tensor) -> Tensor:
        conv, images = self.module, self._padded(_batched(inputs))
        # `unfold` would send XLA to the CPU. One slice for each tap of the kernel does the same.
        rows, columns = map(_taps, images.shape[2:], conv.kernel_size, conv.stride, conv.dilation)
        channels_first = images.transpose(0, 1)
        taps = [channels_first[:, :, row, column] for row in rows for column in columns]
        return torch.stack(taps, dim=1).reshape(conv.in_channels * len(taps), -1).T

    def output_rows(self, grad: Tensor) -> Tensor:
        return _batched(grad).transpose(0, 1).reshape(self.module.out_channels, -1).T

    def positions(self, output: Tensor) -> int:
        return output.shape[-2] * output.shape[-1]

    def input_pieces(self, inputs: Tensor, numel: int) -> Iterator[Tensor]:
        conv = self.module
        for windows in map(self._padded, _split(_batched(inputs), numel)):
            for axis, (kernel, stride, dilation) in enumerate(
                zip(conv.kernel_size, conv.stride, conv.dilation, strict=True), start=2
            ):
                windows = windows.unfold(axis, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
            # A view so far, of (batch, channel, row, column, kernel row, kernel column).
            yield windows.permute(1, 4, 5, 0, 2, 3).reshape(conv.weight.shape[1:].numel(), -1).T

    def _padded(self, images: Tensor) -> Tensor:
        conv = self.module
        padding = conv._reversed_padding_repeated_twice  # noqa: SLF001
        mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
        return F.pad(images, padding, mode) if any(padding) else images


def input_pieces(layer: Layer, inputs: Tensor, numel: int) -> Iterable[Tensor]:
    """`input_rows` for eager backends, in pieces, so that all `numel` never exist at once."""
    if isinstance(layer, Conv2dLayer):
        return layer.input_pieces(inputs, numel)
    return [layer.input_rows(inputs)]


def output_pieces(layer: Layer, grad: Tensor) -> Iterable[Tensor]:
    """The same for `output_rows`."""
    parts = _split(_batched(grad), grad.numel()) if isinstance(layer, Conv2dLayer) else [grad]
    return map(layer.output_rows, parts)


def _split(images: Tensor, numel: int) -> tuple[Tensor, ...]:
    """Cut a batch whose rows will have `numel` elements in all."""
    on_cpu = images.device.type == "cpu"
    limit = _ELEMENTS_PER_THREAD * torch.get_num_threads() if on_cpu else _ELEMENTS_ON_A_DEVICE
    return images.chunk(math.ceil(numel / limit))


def _batched(images: Tensor) -> Tensor:
    return images if images.ndim == 4 else images[None]


def _taps(size: int, kernel: int, stride: int, dilation: int) -> list[slice]:
    """Along one axis, the inputs that each element of the kernel meets."""
    span = size - dilation * (kernel - 1)
    return [slice(tap * dilation, tap * dilation + span, stride) for tap in range(kernel)]


_LAYER_CLASSES: dict[type | str, type[Layer]] = {
    nn.Linear: Layer,
    nn.Conv2d: Conv2dLayer,
    "transformers.pytorch_utils.Conv1D": TransposedLayer,
}


def register_layer(module_class: type[nn.Module] | str, layer: type[Layer]) -> None:
    """Have every `KFAC` built from now on precondition a class of module, and its subclasses.

    Args:
        module_class: the class, or its path as "package.module.Class", which imports nothing.
        layer: how to read such a module.
    """
    is_class = isinstance(module_class, type) and issubclass(module_class, nn.Module)
    if not (is_class or isinstance(module_class, str)):
        raise ValueError(f"Give a class of module or its dotted path, not {module_class!r}.")
    if not (isinstance(layer, type) and issubclass(layer, Layer)):
        raise ValueError(f"layer must be samestep.optimizers.kfac.Layer or a subclass: {layer!r}.")
    _LAYER_CLASSES[module_class] = layer


def layer_for(module: nn.Module) -> Layer | None:
    """The `Layer` for `module`'s nearest registered base class, if it has one."""
    for cls in type(module).__mro__:
        path = f"{cls.__module__}.{cls.__qualname__}"
        if layer := _LAYER_CLASSES.get(cls) or _LAYER_CLASSES.get(path):
            return layer(module)
    return None
