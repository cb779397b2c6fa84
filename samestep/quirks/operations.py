"""What each vendor does with each operation. The facts are in operations.tsv."""

from __future__ import annotations

import csv
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from samestep.quirks.findings import CEREBRAS, XLA, Finding, Kind
from samestep.quirks.rewrites.indexing import has_mask
from samestep.quirks.rewrites.scattering import fills_rows
from samestep.utils.callers import Site
from samestep.utils.ops import op_info

#: Operations that give Python a value, and how to name them by the call that led there.
READS = {
    "_local_scalar_dense": {
        "": "A tensor given where a number is expected, such as `alpha=`,",
        "item": "`.item()`",
        "__bool__": "Testing a tensor, as `if`, `and`, `min` or `max` does,",
        "__float__": "Making a tensor a float, as `float` and `math` do,",
        "__int__": "Making a tensor an int",
        "__index__": "Using a tensor as a Python index",
    },
    "equal": {"": "`torch.equal`"},
    "allclose": {"": "`torch.allclose`"},
}
STAY_A_TENSOR = (
    "Keep it a tensor: `torch.where` for `if`, `torch.sqrt` for `math.sqrt`, `x * t` "
    "for `alpha=t`. To log it, pass it to `backend.on_host`."
)

_VERDICTS = {
    (XLA, "cpu"): "XLA runs it on the CPU, which stops the graph",
    (XLA, "error"): "XLA raises an error",
    (XLA, "wrong"): "XLA gives a wrong result, without an error",
    (CEREBRAS, "error"): "Cerebras refuses it",
    (CEREBRAS, "frozen"): "Cerebras makes it an input that nothing feeds",
}
_SUBJECTS = {
    "data": "`.data`",
    "dtype": "The dtype",
    "host tensor": "A host tensor",
    "lift_fresh": "`torch.tensor`",
    "random": "A random draw",
}
_USUAL_DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int64, torch.bool}


@dataclass(frozen=True)
class Row:
    """One operation, or one way of calling it.

    Attributes:
        key: aten's name without a trailing underscore, then any variant after a colon.
        xla: "ok", "static" (its numbers are built into the graph), "cpu", "error" or "wrong".
        cerebras: "ok", "error" or "frozen".
        example: an expression that the tests give to the vendors themselves.
    """

    key: str
    kind: Kind
    xla: str
    cerebras: str
    example: str
    instead: str

    @functools.cached_property
    def troubled(self) -> dict[str, str]:
        """What goes wrong, for each vendor where something does."""
        verdicts = [(XLA, self.xla), (CEREBRAS, self.cerebras)]
        return {pair[0]: _VERDICTS[pair] for pair in verdicts if pair in _VERDICTS}

    def finding(self, site: Site) -> Finding:
        name, _, variant = self.key.partition(":")
        subject = _SUBJECTS.get(name, f"`{name}`") + (f" ({variant})" if variant else "")
        if self.kind == "dynamic-shape":
            subject += " has a shape that depends on values"
        reason = f"{subject}: {', and '.join(self.troubled.values())}."
        fix = self.instead or "Write it with other operations, or move it out of the step."
        return Finding(self.kind, *site, reason, fix, tuple(self.troubled))


@functools.cache
def table() -> dict[str, Row]:
    """Every row, by its key."""
    lines = (files(__package__) / "operations.tsv").read_text("utf-8").splitlines()
    rows: Any = csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE, restval="")
    return {row["key"]: Row(**row) for row in rows}


@functools.cache
def plain_name(op: Any) -> str:
    """One name for an operation and its in-place and foreach forms."""
    name: str = op.overloadpacket.__name__.removeprefix("_foreach_")
    if name.startswith("__"):  # such as __rshift__ and __irshift__
        return name.strip("_").removeprefix("i")
    return name.removesuffix("_")


@functools.cache
def data_arguments(op: Any) -> dict[str, bool]:
    """For each argument in order, whether a Python number there is an input of XLA's graph."""
    row = table().get(plain_name(op))
    static = row is not None and row.xla == "static"
    return {
        name: not static and any(word in str(argument.type) for word in ("number", "Tensor"))
        for name, argument in op_info(op).arguments.items()
    }


def keys_of(name: str, arguments: Mapping[str, Any], tensors: Sequence[Tensor]) -> Iterator[str]:
    """The rows that apply to one call."""
    if "_backward" in name:  # the row of its forward operation covers it
        return
    variants = (f"{name}:{variant}" for variant in _variants(name, arguments, tensors))
    yield next((key for key in variants if key in table()), name)
    if arguments.get("generator") is not None:
        yield "random:with a generator"
    made = None if name == "empty" else arguments.get("dtype")  # batch norm makes bytes, unused
    for dtype in {made, *(tensor.dtype for tensor in tensors)} - _USUAL_DTYPES - {None}:
        yield f"dtype:{str(dtype).removeprefix('torch.')}"


def _variants(name: str, arguments: Mapping[str, Any], tensors: Sequence[Tensor]) -> Iterator[str]:
    if has_mask(_indices(arguments)):
        values = arguments.get("values")
        if values is None or not fills_rows(tensors[0], _indices(arguments), values):
            yield "by a mask"
    past_a_slice = any(index is None for index in _indices(arguments))
    if arguments.get("accumulate"):  # the gradient of a look-up
        yield "adding, past a slice" if past_a_slice else "adding"
    if past_a_slice and sum(index is not None for index in _indices(arguments)) > 1:
        yield "by several tensors, past a slice"
    if arguments.get("groups", 1) != 1:
        yield "grouped"
    if arguments.get("ceil_mode"):
        yield "with ceil_mode"
    if arguments.get("stable"):
        yield "stable"
    if (order := arguments.get("ord", arguments.get("p"))) not in (2, None):
        yield f"order {order}"
        yield "other orders"
    if name == "addmm" and (arguments.get("alpha", 1), arguments.get("beta", 1)) != (1, 1):
        yield "with alpha or beta"
    if "decimals" in arguments:
        yield "to decimals"
    if isinstance(arguments.get("mean"), Tensor):
        yield "around a tensor"
    if name == "lift_fresh" and tensors[0].ndim:
        yield "of a list"
    if name == "view" and "dtype" in arguments:
        yield "as a dtype"
    if tensors and tensors[0].dtype is torch.bool:
        yield "of bools"
    if isinstance(arguments.get("other"), int | float):
        yield "with a number"


def _indices(arguments: Mapping[str, Any]) -> Sequence[Tensor | None]:
    indices = arguments.get("indices")
    return indices if isinstance(indices, list | tuple) else ()


def host_tensor_key(tensor: Tensor, uploading: bool) -> str:
    """The row for a host tensor that an operation on the device is given."""
    if tensor.ndim == 0:
        return "host tensor:0-dim, moved in a step" if uploading else "host tensor:0-dim"
    return "host tensor:moved in a step" if uploading else "host tensor:mixed in"
