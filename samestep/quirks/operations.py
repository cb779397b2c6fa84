"""What each vendor does with each form of each operator.

`python -m tools.operations_table` generates operations.tsv from the real vendors. For a vendor,
an operator has a row for each form that goes wrong, and a row "ok" with the options that passed.
That row says "fragile" if even a call without options has failed, and then lists details too.
"""

from __future__ import annotations

import csv
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.quirks.findings import CEREBRAS, VENDORS, XLA, Finding, Kind
from samestep.quirks.forms import Form, plain_name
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
#: XLA builds the numbers that these are given into its graph.
STATIC = ("pow",)

_PASSES = ("ok", "fragile")
_NAMES = {XLA: "XLA", CEREBRAS: "Cerebras"}
_VERDICTS = {
    "slow": "{} runs it on the CPU, which stops the graph",
    "failing": "{} refuses it",
    "wrong": "{} gives a wrong result, without an error",
    "untried": "{} was never seen to take it",
}
_REWRITE = "Write it with other operations, or move it out of the step."
_CONFIRM = f"{_REWRITE} Or ask the vendor itself, with `samestep compare`."
KEEP_SHAPES = "Keep the shape fixed: mask with `torch.where`, or use `topk` with a fixed k."
_REMEDIES = {
    "_linalg_check_errors": "Use the `_ex` form, which does not check for errors.",
    "linalg": "Use an iteration of matrix products, such as Newton-Schulz.",
    "as_strided": "Use slices and `reshape`.",
    "complex": "Keep real and imaginary parts apart.",
    "one_hot": "Compare with `torch.arange`.",
    "randperm": "Sort random numbers, and take the indices.",
}


class Trouble(NamedTuple):
    """Something that one vendor or both cannot do well.

    Attributes:
        verdicts: by vendor, a key of `_VERDICTS`.
    """

    subject: str
    verdicts: Mapping[str, str]
    fix: str
    kind: Kind = "operation"

    def finding(self, site: Site) -> Finding:
        effects = (_VERDICTS[word].format(_NAMES[vendor]) for vendor, word in self.verdicts.items())
        reason = f"{self.subject}: {', and '.join(effects)}."
        return Finding(self.kind, *site, reason, self.fix, tuple(self.verdicts))


_BOTH_LACK = {XLA: "slow", CEREBRAS: "failing"}
_WAFER_LACKS = {CEREBRAS: "failing"}
#: What holds for any operator. The tests confirm each on the vendors.
GENERAL = {
    "data": Trouble(
        "`.data` of a parameter",
        _WAFER_LACKS,
        "Use `.detach()`, or the tensor itself under `torch.no_grad()`.",
    ),
    "generator": Trouble("A random draw with a generator", _BOTH_LACK, "Leave out the generator."),
    "host tensor": Trouble(
        "A host tensor among the device's",
        {XLA: "failing"},
        "Make it with `device=`, or move it.",
        "host-tensor",
    ),
    "write": Trouble(
        "A write to a view made by `diagonal` or `unfold`", _WAFER_LACKS, "Use `torch.where`."
    ),
    "complex64": Trouble("The dtype complex64", _BOTH_LACK, _REMEDIES["complex"]),
    "complex128": Trouble(
        "The dtype complex128", dict.fromkeys(VENDORS, "failing"), _REMEDIES["complex"]
    ),
    "float64": Trouble("The dtype float64", _WAFER_LACKS, "Compute in float32."),
    "int8": Trouble("The dtype int8", _WAFER_LACKS, "Use int32."),
    "uint8": Trouble("The dtype uint8", _WAFER_LACKS, "Use int32 or bool."),
}


class _Row(NamedTuple):
    verdict: str
    features: frozenset[str]


@functools.cache
def _table() -> dict[tuple[str, str], list[_Row]]:
    """The rows of each operator and vendor."""
    lines = (files(__package__) / "operations.tsv").read_text("utf-8").splitlines()
    table = defaultdict(list)
    for row in csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE, restval=""):
        features = frozenset(filter(None, row["features"].split(", ")))
        table[row["operator"], row["vendor"]].append(_Row(row["verdict"], features))
    return dict(table)


def _verdict(form: Form, vendor: str) -> tuple[str, frozenset[str]]:
    """A verdict, and the features that earn it.

    An untried form is "unconfirmed", not "untried", if forms like it make a fault unlikely.
    """
    rows = _table().get((form.operator, vendor), [])
    faults = (row for row in rows if row.verdict not in _PASSES and row.features <= form.features)
    if fault := next(faults, None):
        return fault
    if (tried := next((row for row in rows if row.verdict in _PASSES), None)) is None:
        return "untried", frozenset()
    is_fragile = tried.verdict == "fragile"
    if options := form.options - tried.features:
        return "untried" if is_fragile else "unconfirmed", options
    details = form.details - tried.features if is_fragile else frozenset()
    return "unconfirmed" if details else "ok", details


def _subject(form: Form, features: frozenset[str]) -> str:
    return f"`{form.operator}`" + (f" ({', '.join(sorted(features))})" if features else "")


@functools.cache
def troubles_of(form: Form) -> list[Trouble]:
    """What the vendors cannot do with `form`, or may not."""
    verdicts: dict[tuple[str, str, Kind], dict[str, str]] = defaultdict(dict)
    for vendor in VENDORS:
        word, features = _verdict(form, vendor)
        subject = _subject(form, features)
        if word == "dynamic":
            subject = f"`{form.operator}` has a shape that depends on values"
            verdicts[subject, KEEP_SHAPES, "dynamic-shape"][vendor] = _BOTH_LACK[vendor]
        elif word in _VERDICTS:
            fix = remedy(form.operator) or (_CONFIRM if word == "untried" else _REWRITE)
            verdicts[subject, fix, "operation"][vendor] = word
    return [Trouble(subject, by, fix, kind) for (subject, fix, kind), by in verdicts.items()]


@functools.cache
def unconfirmed(form: Form, vendor: str) -> str | None:
    """Names `form` if nothing speaks against it, but `vendor` was never given one like it."""
    word, features = _verdict(form, vendor)
    return _subject(form, features) if word == "unconfirmed" else None


def is_dynamic(operator: str) -> bool:
    """Whether its result's shape can depend on values."""
    return any(row.verdict == "dynamic" for row in _table().get((operator, XLA), []))


def remedy(operator: str) -> str | None:
    return next((fix for part, fix in _REMEDIES.items() if part in operator), None)


def general_troubles(
    op: Any, arguments: Mapping[str, Any], tensors: Sequence[Tensor]
) -> Iterator[Trouble]:
    """Those of `GENERAL` that a call's arguments show."""
    if arguments.get("generator") is not None:
        yield GENERAL["generator"]
    made = None if plain_name(op) == "empty" else arguments.get("dtype")  # batch norm's, unused
    yield from filter(None, map(dtype_trouble, {made, *(tensor.dtype for tensor in tensors)}))


def dtype_trouble(dtype: torch.dtype | None) -> Trouble | None:
    return GENERAL.get(str(dtype).removeprefix("torch."))


@functools.cache
def data_arguments(op: Any) -> dict[str, bool]:
    """For each argument in order, whether a Python number there is an input of XLA's graph."""
    static = plain_name(op) in STATIC
    return {
        name: not static and any(word in str(argument.type) for word in ("number", "Tensor"))
        for name, argument in op_info(op).arguments.items()
    }
