"""Reads and writes the HDF5 files of `cstorch.save`, with h5py alone.

The root's `__spec__` attribute is torch's serialized pytree of the nested state. Each leaf
has a dotted key, a JSON attribute that says what it is, and a dataset if it is a tensor.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep._errors import CheckpointError, SetupError

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_VERSION = 0.5
_MAPPINGS = ("builtins.dict", "collections.OrderedDict", "collections.defaultdict")
_SEQUENCES = {"builtins.list": list, "builtins.tuple": tuple, "builtins.set": set}
_LEAF: dict[str, Any] = {"type": None, "context": None, "children_spec": []}
# The vendor's own number for each dtype that it can store.
_DTYPE_CODES = {
    torch.bool: 1,
    torch.int16: 3,
    torch.int32: 4,
    torch.int64: 5,
    torch.uint8: 6,
    torch.float16: 10,
    torch.float32: 11,
    torch.float64: 12,
    torch.bfloat16: 15,
}


@dataclass(frozen=True)
class Unreadable:
    """Stands for a value that only the vendor's package could rebuild."""

    kind: str


def is_hdf5(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE


def read(path: Path) -> Any:
    """The nested state, as `cstorch.load` would give it."""
    h5py = _h5py()
    try:
        with h5py.File(path, "r") as file:
            return _Hdf5Reader(path, file).read()
    except CheckpointError:
        raise
    except (OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise CheckpointError(
            f"{path} is truncated, or not a Cerebras checkpoint ({type(error).__name__}: {error})."
        ) from error


class _Hdf5Reader:
    def __init__(self, path: Path, file: Any) -> None:
        self._path, self._file = path, file
        self._leaves: dict[str, Any] = {}

    def read(self) -> Any:
        attributes = self._file.attrs
        if (version := attributes["__version__"]) != _VERSION:
            raise CheckpointError(
                f"{self._path} is in Cerebras's format {version}, not {_VERSION}. "
                "Load it and save it again with cerebras-pytorch 2.10."
            )
        if not attributes.get("__SUCCESS__"):
            raise CheckpointError(f"{self._path} was only partly written. Use an earlier one.")
        _protocol, spec = json.loads(json.loads(attributes["__spec__"])[1])
        return self._build(dict(spec), [])

    def _build(self, spec: dict[str, Any], scope: list[str]) -> Any:
        if spec["type"] is None:
            return self._leaf(".".join(scope))
        children = spec["children_spec"]
        if spec["type"] not in _MAPPINGS:
            items = [self._build(child, [*scope, str(i)]) for i, child in enumerate(children)]
            return _SEQUENCES.get(spec["type"], tuple)(items)
        if not isinstance(spec["context"], str):  # a defaultdict, whose leaves get other keys
            return Unreadable(spec["type"]) if children else {}
        members = zip(json.loads(spec["context"]), children, strict=True)
        return {key: self._build(child, [*scope, str(key)]) for key, child in members}

    def _leaf(self, key: str) -> Any:
        if key not in self._leaves:  # tied weights stay one object
            self._leaves[key] = self._value(json.loads(self._file.attrs[f"{key}.__metadata__"]))
        return self._leaves[key]

    def _value(self, record: dict[str, Any]) -> Any:
        # A tensor that was loaded and saved again is one object inside further records.
        facts = [value for key, value in record.items() if key.endswith(".__metadata__")]
        type_names = [about["__TYPE__"] for about in facts]
        if len(record["__objects__"]) != 1 or "DeferredGraphTensor" in type_names:
            return Unreadable(type_names[-1])
        (name,) = record["__objects__"]
        about = record[f"{name}.__metadata__"]
        match about["__TYPE__"]:
            case "NoneSerializer":
                return None
            case "ScalarSerializer":
                return about["scalar_value"]
            case "StringSerializer":
                return about["string_value"]
            case "LinkedObject":
                return self._leaf(about["key"])
            case "DeferredFullTensor":
                return torch.full(about["shape"], about["fill_value"], dtype=_dtype(about["dtype"]))
            case "TorchTensorSerializer" if about.get("__NUMPY__"):
                tensor, dtype = torch.from_numpy(self._array(name)), _dtype(about["dtypes"][0])
                return tensor.view(dtype) if dtype == torch.bfloat16 else tensor.to(dtype)
            case "NumpyArraySerializer" if not about.get("is_bfloat16"):
                return self._array(name)
        return Unreadable(about["__TYPE__"])

    def _array(self, name: str) -> np.ndarray:
        h5py, holder = _h5py(), self._file
        for step in name.split("/"):
            if not isinstance(holder.get(step, getlink=True), h5py.HardLink):
                raise CheckpointError(f"In {self._path}, {name} is missing or is a link.")
            holder = holder[step]
        if holder.external or holder.is_virtual:
            raise CheckpointError(f"In {self._path}, {name} points to data outside the file.")
        return np.asarray(holder[...])


def _dtype(name: str) -> torch.dtype:
    return {str(dtype): dtype for dtype in _DTYPE_CODES}[name]


def write(path: Path, state: Mapping[str, Any]) -> None:
    spec, leaves = flatten(state)
    first_keys: dict[int, str] = {}
    # Only the newer layout has room for many attributes.
    with _h5py().File(path, "w", libver=("v108", "v110")) as file:
        for key, value in leaves.items():
            about = _describe(value)
            if isinstance(value, Tensor) and first_keys.setdefault(id(value), key) != key:
                about = {"__TYPE__": "LinkedObject", "__LINKED__": True, "__NONE__": True}
                about["key"] = first_keys[id(value)]
            elif isinstance(value, Tensor):
                plain = value.view(torch.int16) if value.dtype == torch.bfloat16 else value
                file.create_dataset(key, data=plain.detach().numpy()).attrs.update(about)
            record = {
                "__spec__": _dumped(flatten({key: None})[0]),
                "__objects__": [key],
                f"{key}.__metadata__": about,
            }
            file.attrs[f"{key}.__metadata__"] = json.dumps(record)
        file.attrs.update(
            {"__spec__": json.dumps(_dumped(spec)), "__version__": _VERSION, "__SUCCESS__": True}
        )


def flatten(state: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The spec, and the leaves by key. Raises a `CheckpointError` for what the format lacks."""
    leaves: dict[str, Any] = {}

    def visit(value: Any, scope: list[str]) -> dict[str, Any]:
        where = ".".join(scope)
        if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
            children = [visit(item, [*scope, str(key)]) for key, item in value.items()]
            context = json.dumps([*value])
            return {"type": _MAPPINGS[0], "context": context, "children_spec": children}
        if isinstance(value, list | tuple):
            children = [visit(item, [*scope, str(i)]) for i, item in enumerate(value)]
            type_name = "builtins.list" if isinstance(value, list) else "builtins.tuple"
            return {"type": type_name, "context": "null", "children_spec": children}
        plain = value is None or isinstance(value, int | float | str)
        if not (plain or (isinstance(value, Tensor) and value.dtype in _DTYPE_CODES)):
            what = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise CheckpointError(f"Cerebras's format has no place for {where}, a {what}.")
        if where in leaves:
            raise CheckpointError(f"In Cerebras's format, two values would be called {where}.")
        leaves[where] = value
        return _LEAF

    return visit(state, []), leaves


def _dumped(spec: dict[str, Any]) -> list[Any]:
    return [None, json.dumps([1, spec])]


def _describe(value: Any) -> dict[str, Any]:
    if isinstance(value, Tensor):
        return {
            "__TYPE__": "TorchTensorSerializer",
            "__TORCH__": True,
            "__NUMPY__": True,
            "shapes": [list(value.shape)],
            "dtypes": [str(value.dtype)],
            "rtfx_dtypes": [_DTYPE_CODES[value.dtype]],
            "compressed": False,
        }
    if value is None:
        return {"__TYPE__": "NoneSerializer", "__NONE__": True}
    if isinstance(value, str):
        return {"__TYPE__": "StringSerializer", "__NONE__": True, "string_value": value}
    return {"__TYPE__": "ScalarSerializer", "__NONE__": True, "scalar_value": value}


def _h5py() -> Any:
    try:
        import h5py
        import hdf5plugin  # noqa: F401 (registers LZ4, with which the vendor compresses)
    except ImportError as error:
        raise SetupError(
            f"Cerebras's checkpoints are HDF5, which needs {error.name}. "
            "Run `pip install h5py hdf5plugin`."
        ) from error
    return h5py
