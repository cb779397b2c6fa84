"""Reads the addresses, lengths, dtypes and layouts of many tensors, quickly enough for every call.

Asking each tensor from Python would cost several times the update of a small one.
"""

from __future__ import annotations

import ctypes
import functools
import re

import numpy as np
import torch
from torch import Tensor, nn

from samestep._errors import SetupError
from samestep.engine.fusion import native
from samestep.engine.torch_internals import implementation_of

ADDRESS, LENGTH, KIND, LAYOUT = range(4)  # see `Place` in c/survey.c


def survey(tensors: list[Tensor]) -> np.ndarray:
    """A row for each tensor. A length of -1 says that no kernel may touch it."""
    places = np.empty((len(tensors), 4), np.int64)
    _reader()(tensors, len(tensors), places.ctypes.data)
    return places


def is_available(required: bool) -> bool:
    """Whether `survey` works. If not: a `SetupError` if `required`, else one warning."""
    if native.load(native.source("survey.c"), required) is None:
        return False
    try:
        _reader()
    except (AttributeError, ValueError) as error:
        native.give_up(f"Kernels cannot read the tensors of this torch ({error}).", required)
        return False
    return True


@functools.cache
def _reader() -> ctypes._CFuncPtr:
    source = native.source("survey.c")
    library, probe = native.load(source, required=True), torch.empty(4, 3, device="cpu")[1:]
    if library is None:
        raise SetupError("There is no compiler.")
    words = list((ctypes.c_size_t * (Tensor.__basicsize__ // 8)).from_address(id(probe)))
    values = {
        name: native.torchs_function(f"aoti_torch_{name}")
        for name in set(re.findall(r"\bget_\w+", source))
    }
    values |= {
        "list_item": ctypes.cast(ctypes.pythonapi.PyList_GetItem, ctypes.c_void_p).value,
        "tensor_class": id(Tensor),
        "parameter_class": id(nn.Parameter),
        "class_at": 8 * words.index(id(Tensor)),
        "tensor_at": 8 * words.index(implementation_of(probe)),
    }
    for name, value in values.items():
        ctypes.c_void_p.in_dll(library, name).value = value
    # This kind of function keeps the interpreter's lock.
    prototype = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_ssize_t, ctypes.c_void_p)
    read, place = prototype(("survey", library)), (ctypes.c_int64 * 4)()
    read([probe], 1, place)
    if (place[ADDRESS], place[LENGTH]) != (probe.data_ptr(), probe.numel()):
        raise ValueError("a known tensor was misread")
    return read
