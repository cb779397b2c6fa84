"""The parameter shapes of well-known models, without the models."""

from __future__ import annotations

import torch
from torch import nn

from benchmarks.sizes import sized

Shapes = list[tuple[int, ...]]


def resnet50() -> Shapes:
    """161 tensors and 25.6M elements."""

    def conv_and_norm(outputs: int, inputs: int, kernel: int) -> Shapes:
        return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]

    shapes, inputs = conv_and_norm(64, 3, 7), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            shapes += conv_and_norm(width, inputs, 1) + conv_and_norm(width, width, 3)
            shapes += conv_and_norm(4 * width, width, 1)
            shapes += conv_and_norm(4 * width, inputs, 1) if block == 0 else []
            inputs = 4 * width
    return sized([*shapes, (1000, 2048), (1000,)], shapes[:9])


def gpt2_small() -> Shapes:
    """148 tensors and 124M elements."""
    norm: Shapes = [(768,), (768,)]
    attention: Shapes = [(768, 2304), (2304,), (768, 768), (768,)]
    mlp: Shapes = [(768, 3072), (3072,), (3072, 768), (768,)]
    shapes = [(50257, 768), (1024, 768), *12 * (norm + attention + norm + mlp), *norm]
    return sized(shapes, [(64, 768), *norm])


def small_tensors(count: int = 500) -> Shapes:
    """32x32 weights and their biases."""
    return [(32, 32), (32,)] * sized(count // 2, 2)


def make_parameters(
    shapes: Shapes,
    device: torch.device | str = "cpu",
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
) -> list[nn.Parameter]:
    """Parameters that each have a gradient in memory of its own, as autograd leaves them."""
    generator = torch.Generator().manual_seed(seed)

    def draw(shape: tuple[int, ...]) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    params = [nn.Parameter(draw(shape)) for shape in shapes]
    for param, shape in zip(params, shapes, strict=True):
        param.grad = draw(shape)
    return params
