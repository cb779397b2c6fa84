"""Turns the table's entries into a rewrite for each overload, in place and with `out=` too."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.quirks.rewrites import reductions
from samestep.quirks.rewrites.building import Function, pointwise
from samestep.utils.ops import op_info
from samestep.utils.trees import tensors_in

aten = torch.ops.aten


class Rewrite(NamedTuple):
    """One overload's rewrite. Several may share a name, if they cure one fault.

    Attributes:
        function: takes the overload's arguments and gives its result, or `NotImplemented` to
            leave the call to the vendor. Any call that it makes of the same overload is left so.
    """

    name: str
    op: Any
    function: Function

    @property
    def is_below_autograd(self) -> bool:
        """Whether it makes a tensor from none, or is what a device makes of a view.

        A rewrite of the view itself would give a copy, and lose what is written to that.
        """
        types = (str(argument.type) for argument in op_info(self.op).arguments.values())
        return self.op is aten.unfold_copy.default or "Tensor" not in " ".join(types)


def _name(path: str) -> str:
    return path.replace("(_)", "").partition(".")[0]


def overload(path: str) -> Any:
    return getattr(getattr(aten, _name(path)), path.partition(".")[2] or "default")


def given_the_operator(function: Function, paths: str) -> dict[str, Function]:
    return {path: partial(function, overload(path)) for path in paths.split()}


def formulas(module: Any, paths: str, **options: bool) -> dict[str, Function]:
    """The elementwise functions that `module` has under the operators' own names."""
    return {
        path: pointwise(getattr(module, _name(path).removeprefix("special_")), **options)
        for path in paths.split()
    }


def torchs(paths: str) -> dict[str, Function]:
    """torch's own decompositions, of those that end in operators with gradients."""

    def decomposed(op: Any, *args: Any, **kwargs: Any) -> Any:
        from torch._decomp import decomposition_table  # which takes a second

        return decomposition_table[op](*args, **kwargs)

    return given_the_operator(decomposed, paths)


def in_place(function: Function) -> Function:
    def rewrite(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = function(x.clone(), *args, **kwargs)  # autograd may need the old values
        return result if result is NotImplemented else x.copy_(result)

    return rewrite


def _out_forms(op: Any) -> Iterator[Any]:
    """Its overloads with `out=`, which would otherwise reach the vendor's kernel."""

    def inputs(form: Any) -> list[tuple[str, str]]:
        info = op_info(form)
        return [(key, str(arg.type)) for key, arg in info.arguments.items() if key not in info.out]

    given = inputs(op)
    if not (op_info(op).result_count and any("Tensor" in type_name for _, type_name in given)):
        return
    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        if op_info(other).out and op_info(other).result_count and inputs(other) == given:
            yield other


def _into(op: Any, names: tuple[str, ...], /, *args: Any, **kwargs: Any) -> Any:
    outputs = [kwargs.pop(name) for name in names]
    for output, result in zip(outputs, tensors_in(op(*args, **kwargs)), strict=True):
        (output if output.shape == result.shape else output.resize_(result.shape)).copy_(result)
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def or_a_scalar(function: Function) -> Function:
    """For a function that takes a dimension, and so needs its tensor to have one."""

    def rewrite(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (function if x.ndim else partial(reductions.of_a_scalar, function))(
            x, *args, **kwargs
        )

    return rewrite


def listed(table: dict[str, dict[str, Function]]) -> Iterator[Rewrite]:
    for name, functions in table.items():
        for paths, function in functions.items():
            for path in paths.split():
                yield Rewrite(name, overload(path), function)
                for op in _out_forms(overload(path)):
                    yield Rewrite(name, op, partial(_into, overload(path), op_info(op).out))
                if "(_)" in path:
                    yield Rewrite(name, overload(path.replace("(_)", "_")), in_place(function))
