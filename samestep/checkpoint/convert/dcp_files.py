"""Reads the files of `torch.distributed.checkpoint`, with no process group and no pickled code."""

from __future__ import annotations

import math
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep._errors import CheckpointError, damaged
from samestep.checkpoint.convert.torch_files import read_bytes
from samestep.utils.trees import map_tensors

# What its metadata is made of. Each is rebuilt as a `_Record`, and none is imported.
_RECORDS = (
    "torch.distributed.checkpoint.",
    "torch.serialization._get_layout",
    "pathlib.",
)


@dataclass(frozen=True)
class ByteRange:
    """Where in a file one call of `torch.save` wrote."""

    file: Path
    start: int
    length: int

    def load(self, key: str) -> Any:
        with self.file.open("rb") as file:
            file.seek(self.start)
            return read_bytes(file.read(self.length), f"{key} in {self.file}")


#: The shape and the place in a file of each of a tensor's chunks, by the index of its first entry.
Chunks = dict[tuple[int, ...], tuple[tuple[int, ...], ByteRange]]


class Unread(Tensor):
    """A saved tensor that any operation puts together from its chunks, and that keeps none."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001

    key: str
    chunks: Chunks

    def __new__(cls, key: str, shape: Sequence[int], dtype: torch.dtype) -> Unread:
        host = torch.device("cpu")
        self: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=host)  # noqa: SLF001
        self.key, self.chunks = key, {}
        return self

    def read(self) -> Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for corner, (shape, span) in self.chunks.items():
            chunk = span.load(self.key)
            if not isinstance(chunk, Tensor) or (chunk.shape, chunk.dtype) != (shape, self.dtype):
                raise damaged(span.file, f"does not hold {self.key} as the metadata describes it")
            place = tuple(slice(at, at + size) for at, size in zip(corner, shape, strict=True))
            whole[place] = chunk.detach()
        return whole

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_tensors(_read, (args, kwargs or {}))
        return func(*args, **kwargs)


def is_dcp(path: Path) -> bool:
    """Whether `torch.distributed.checkpoint` wrote this folder, or began to."""
    return path.is_dir() and (any(path.glob("*.distcp")) or (path / ".metadata").is_file())


def read_items(folder: Path) -> dict[tuple[Any, ...], Unread | ByteRange]:
    """Each saved value, by the keys and indices that led to it, in the order of the state."""
    files = [*folder.glob(".metadata")] or sorted(folder.glob("__*.metadata"))  # or each rank's
    if not files:
        raise CheckpointError(
            f"{folder} is from torch.distributed.checkpoint, but has no .metadata. Either the "
            "save did not finish, or a copy left that hidden file behind, as `cp folder/*` does."
        )
    items: dict[tuple[Any, ...], Unread | ByteRange] = {}
    for file in files:
        try:
            with file.open("rb") as stream:
                _add_items(items, _Unpickler(stream).load(), folder)
        except (CheckpointError, OSError):
            raise
        except Exception as error:  # a damaged pickle can raise anything
            raise damaged(file, f"is truncated or altered ({type(error).__name__})") from error
    for item in items.values():
        if isinstance(item, Unread):
            held = sum(math.prod(shape) for shape, _ in item.chunks.values())
            if held != item.numel():
                raise damaged(folder, f"has {held:,} of the {item.numel():,} entries of {item.key}")
    return items


def _add_items(items: dict[tuple[Any, ...], Any], metadata: Any, folder: Path) -> None:
    spans = {
        (index.fqn, tuple(getattr(index, "offset", None) or ())): _span(folder, info)
        for index, info in metadata.storage_data.items()
    }
    # Only the planner's record has the order of the state, and says how its keys were nested.
    saved, paths = metadata.state_dict_metadata, metadata.planner_data or {}
    for key in dict.fromkeys([*filter(saved.__contains__, paths), *saved]):
        entry, path = saved[key], tuple(paths.get(key, [key]))
        if not hasattr(entry, "chunks"):
            items.setdefault(path, spans[key, ()])
            continue
        tensor = items.setdefault(path, Unread(key, entry.size, entry.properties.values[0]))
        for chunk in entry.chunks:
            corner, shape = tuple(chunk.offsets), tuple(chunk.sizes)
            bounds = zip(corner, shape, tensor.shape, strict=True)
            if math.prod(shape):
                if not all(0 <= start < start + size <= end for start, size, end in bounds):
                    raise ValueError(f"a chunk lies outside {key}")
                tensor.chunks.setdefault(corner, (shape, spans[key, corner]))


def _span(folder: Path, info: Any) -> ByteRange:
    name, end = info.relative_path, info.offset + info.length
    if Path(name).name != name or name == "..":
        raise CheckpointError(f"The metadata of {folder} points outside it, to {name!r}.")
    if getattr(info, "transform_descriptors", None):
        raise CheckpointError(
            f"{folder} was saved through {info.transform_descriptors}, which only torch can undo. "
            "Load it with torch.distributed.checkpoint, and save it without `_extensions`."
        )
    if not (file := folder / name).is_file():
        raise damaged(file, "is missing (each rank writes its own, perhaps to its own machine)")
    if (size := file.stat().st_size) < end:
        raise damaged(file, f"is truncated: it has {size:,} bytes, and needs at least {end:,}")
    return ByteRange(file, info.offset, info.length)


def _read(tensor: Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, Unread) else tensor


class _Unpickled:
    """Takes an object's attributes, and does nothing. State of another form is its `values`."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {"values": state})


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._name = stream.name

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (full := f"{module}.{name}").startswith(_RECORDS):
            return type("Record", (_Unpickled,), {})  # a pickle can alter a class that it is given
        if plain := {"torch.Size": tuple, "collections.OrderedDict": dict}.get(full):
            return plain
        raise CheckpointError(
            f"{self._name} holds a pickled {full}, and unpickling could run code. If you trust it, "
            "make one file of the folder with torch's `dcp_to_torch_save`, and convert that."
        )
