"""Reads the addresses, lengths, dtypes and layouts of many tensors, quickly enough for every call.

Asking each tensor from Python would cost several times the update of a small one.
"""

from __future__ import annotations

import ctypes
import functools
import re
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from samestep._errors import SetupError
from samestep.engine.fusion import native
from samestep.engine.torch_internals import implementation_of

CHUNK = 1 << 14  # entries. Sums go by chunks, so they do not depend on the number of threads
HEAD, ROW_HEAD = 3, 4  # the numbers before the addresses, in `Job` and `Row` of c/common.h


class Place(NamedTuple):
    """As in c/survey.c. A length of -1 says that no kernel may touch the tensor."""

    address: int
    length: int
    kind: int
    layout: int


class Job:
    """The table of one call, with a row for each parameter whose operands all fit the kernel.

    Attributes:
        words: a `Job` of c/common.h.
        misfits: for each parameter in turn, a flag for each operand.
    """

    def __init__(self, columns: list[list[Tensor]], shared: list[Tensor], wanted: bytes) -> None:
        count, self._start, self._width = len(columns[0]), HEAD + len(shared), len(columns)
        self.words = array("q", [0]) * (self._start + count * (ROW_HEAD + self._width))
        self.misfits = array("B", [0]) * (count * self._width)
        tables = self.words.buffer_info()[0], self.misfits.buffer_info()[0]
        self.chunks: int = _library().tabulate(columns, shared, wanted, count, *tables)

    def __len__(self) -> int:
        return self.words[0]

    @property
    def head(self) -> np.ndarray:
        """A view of all that comes before the rows."""
        return np.asarray(self.words)[: self._start]

    @property
    def rows(self) -> np.ndarray:
        """A view of the rows."""
        rows = np.asarray(self.words)[self._start :].reshape(-1, ROW_HEAD + self._width)
        return rows[: len(self)]


def wanting(dtypes: Sequence[torch.dtype], device: torch.device, vectors: Sequence[bool]) -> bytes:
    """What a `Job` holds a kernel's arguments to. Those beyond `vectors` are scalars."""
    kinds = [locate(torch.empty(1, dtype=it, device=device)).kind for it in dtypes]
    return np.array(
        list(zip(kinds, [*vectors, *[0] * len(kinds)], strict=False)), np.int64
    ).tobytes()


def locate(tensor: Tensor) -> Place:
    """Where one tensor lies."""
    words = (ctypes.c_int64 * 4)()
    _library().locate(tensor, words)
    return Place(*words)


def fingerprint(tensors: list[Tensor]) -> int:
    """A number that changes if any of them is moved, cast or reshaped."""
    return int(_library().fingerprint(tensors))


def is_available(required: bool) -> bool:
    """Whether all that works. If not: a `SetupError` if `required`, else one warning."""
    if native.load(_source(), required) is None:
        return False
    try:
        _library()
    except (AttributeError, ValueError) as error:
        native.give_up(f"Kernels cannot read the tensors of this torch ({error}).", required)
        return False
    return True


@functools.cache
def _source() -> str:
    sizes = f"enum {{ {CHUNK = }, {HEAD = }, {ROW_HEAD = } }};\n"
    return sizes + native.source("survey.c")


@functools.cache
def _library() -> Any:
    if (loaded := native.load(_source(), required=True)) is None:
        raise SetupError("There is no compiler.")
    # This kind of library keeps the interpreter's lock.
    library = ctypes.PyDLL(loaded._name, handle=loaded._handle)  # noqa: SLF001
    probe = torch.empty(4, 3, device="cpu")[1:]
    words = list((ctypes.c_size_t * (Tensor.__basicsize__ // 8)).from_address(id(probe)))
    asked = set(re.findall(r"\bget_\w+", _source()))
    values = {name: native.torchs_function(f"aoti_torch_{name}") for name in asked} | {
        "is_negated": native.torchs_function("_ZN2at6native6is_negERKNS_6TensorE"),
        "list_item": ctypes.cast(ctypes.pythonapi.PyList_GetItem, ctypes.c_void_p).value,
        "list_size": ctypes.cast(ctypes.pythonapi.PyList_Size, ctypes.c_void_p).value,
        "tensor_class": id(Tensor),
        "parameter_class": id(nn.Parameter),
        "class_at": 8 * words.index(id(Tensor)),
        "tensor_at": 8 * words.index(implementation_of(probe)),
    }
    for name, value in values.items():
        ctypes.c_void_p.in_dll(library, name).value = value
    thing, address, number = ctypes.py_object, ctypes.c_void_p, ctypes.c_int64
    library.locate.argtypes, library.fingerprint.argtypes = (thing, address), (thing,)
    library.tabulate.argtypes = thing, thing, address, number, address, address
    library.tabulate.restype = library.fingerprint.restype = number
    library.locate(probe, place := (number * 4)())
    if place[:2] != [probe.data_ptr(), probe.numel()]:
        raise ValueError("a known tensor was misread")
    return library
