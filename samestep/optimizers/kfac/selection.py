"""Decides which of a model's modules are preconditioned, and says why the others are not."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from samestep.optimizers.kfac.layers import Layer, layer_for
from samestep.state.slots import is_dtensor
from samestep.utils.callers import warn

FACTORS = ("A", "G")


@dataclass(frozen=True, eq=False)
class Block:
    """A preconditioned layer: one block of the curvature, whose gradient is the matrix D."""

    name: str
    layer: Layer
    weight: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int

    @property
    def params(self) -> list[Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    @property
    def sides(self) -> tuple[int, int]:
        """The sizes of the square factors A and G."""
        return self.inputs + (self.bias is not None), self.outputs

    def is_replaced(self) -> bool:
        """Whether the module has another weight now. Pruning keeps it, under another name."""
        return not any(p is self.weight for p in self.layer.module.parameters(recurse=False))

    def read_gradient(self) -> Tensor | None:
        """D in float32, or None if the weight or the bias has no gradient."""
        grads = [param.grad for param in self.params if param.grad is not None]
        if len(grads) < len(self.params):
            return None
        matrix = self.layer.to_matrix(grads[0]).float()
        return matrix if self.bias is None else torch.cat([matrix, grads[1].float()[:, None]], 1)

    def write_gradient(self, matrix: Tensor, proceed: Tensor) -> None:
        """Replace D, unless `proceed` holds False."""
        parts = [self.layer.from_matrix(matrix[:, : self.inputs]), matrix[:, -1]]
        for param, part in zip(self.params, parts, strict=False):
            assert param.grad is not None
            param.grad.copy_(torch.where(proceed, part.to(param.grad.dtype), param.grad))


@dataclass(frozen=True)
class Skipped:
    """A module whose gradients K-FAC leaves as they are."""

    name: str
    class_name: str
    reason: str


def select(model: nn.Module, skip_layers: Iterable[str], max_size: int) -> list[Block | Skipped]:
    """A verdict on each module that has parameters of its own, in the model's order."""
    patterns = _compile(skip_layers)
    attentions = (m for m in model.modules() if isinstance(m, nn.MultiheadAttention))
    bypassed = {child for attention in attentions for child in attention.children()}
    owners: dict[Tensor, str] = {}
    verdicts: list[Block | Skipped] = []
    too_large = []
    for name, module in model.named_modules():
        layer, class_name = layer_for(module), type(module).__name__
        if layer is None and next(module.parameters(recurse=False), None) is None:
            continue
        if match := next((p for p in patterns if p.search(name) or p.search(class_name)), None):
            reason = f"it matches {match.pattern!r} in skip_layers"
        elif layer is None:
            reason = "no factors are registered for its class"
        elif module in bypassed:
            reason = "MultiheadAttention uses its weight without calling it"
        elif not (reason := _obstacle(name, layer, owners) or ""):
            block = _block(name, layer)
            if (size := max(block.inputs, block.outputs)) <= max_size:
                owners |= dict.fromkeys(block.params, name)
                verdicts.append(block)
                continue
            gibibytes = 4 * size**2 / 2**30
            reason = f"a factor of side {size} ({gibibytes:.2g} GiB) is past max_factor_size"
            too_large.append(f"{name or class_name}: {reason}")
        verdicts.append(Skipped(name, class_name, reason))
    if not owners:
        why = [f"{v.name or v.class_name}: {v.reason}" for v in verdicts if isinstance(v, Skipped)]
        raise ValueError(
            f"K-FAC can precondition no layer of this model ({_first_few(why) or 'no parameters'})."
            " K-FAC needs a trainable Linear or Conv2d, or a class given to `register_layer`."
        )
    if too_large:
        warn(
            f"K-FAC skips {_first_few(too_large)}. Raise max_factor_size from {max_size}, or name "
            "such layers in skip_layers to silence this."
        )
    return verdicts


def _obstacle(name: str, layer: Layer, owners: dict[Tensor, str]) -> str | None:
    module = layer.module
    params = dict(module.named_parameters(recurse=False))
    if any(map(nn.parameter.is_lazy, params.values())):
        raise ValueError(f"The lazy module {name!r} has no shapes yet. Call the model once first.")
    if "weight" not in params or (getattr(module, "bias", None) is not None) != ("bias" in params):
        return "its weight or bias is computed from other parameters"
    if next(module.children(), None) is not None:
        return "it has modules inside it"
    if not all(param.requires_grad for param in params.values()):
        return "it is frozen, wholly or in part"
    if is_dtensor(module.weight):
        return "its weight is sharded"
    if not module.weight.is_floating_point() or module.weight.numel() == 0:
        return "its weight is complex or empty"
    if shared := [owners[param] for param in params.values() if param in owners]:
        return f"it shares a parameter with {shared[0]!r}, which is preconditioned"
    return layer.obstacle()


def _block(name: str, layer: Layer) -> Block:
    weight = layer.module.weight
    outputs, inputs = layer.to_matrix(torch.empty(weight.shape, device="meta")).shape
    return Block(name, layer, weight, getattr(layer.module, "bias", None), inputs, outputs)


def _compile(skip_layers: Iterable[str]) -> list[re.Pattern[str]]:
    try:
        return list(map(re.compile, [skip_layers] if isinstance(skip_layers, str) else skip_layers))
    except (re.error, TypeError) as error:
        raise ValueError(
            f"skip_layers must hold regular expressions, not {skip_layers!r} ({error})."
        ) from None


def _first_few(items: list[str], limit: int = 5) -> str:
    return "; ".join(items[:limit]) + (f"; and {len(items) - limit} more" * (len(items) > limit))
