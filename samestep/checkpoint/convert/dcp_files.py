"""Reads `torch.distributed.checkpoint` (DCP) folders, with no process group and no pickled code."""

from __future__ import annotations

import itertools
import math
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep._errors import CheckpointError, DamagedCheckpoint, abbreviate, damaged
from samestep.checkpoint.convert.torch_files import read_bytes
from samestep.state.pieces import ShapeOnly
from samestep.utils.trees import map_tensors

# What its metadata is made of. Each is rebuilt as an `_Unpickled`, and none is imported.
_RECORDS = ("torch.distributed.checkpoint.", "torch.serialization._get_layout", "pathlib.")
_GROUPS, _STATE = "param_groups", "state"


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


#: The shape and the bytes of each of a tensor's chunks, by the index of its first element.
Chunks = dict[tuple[int, ...], tuple[tuple[int, ...], ByteRange]]


class Unread(ShapeOnly):
    """A saved tensor that any operation assembles from its chunks, and that caches nothing.

    Unlike a `LazyTensor`, whose pieces are mapped, it loads chunks, and so only one at a time.
    """

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, key: str) -> None:
        self.key = key
        self.chunks: Chunks = {}

    def read(self) -> Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for corner, (shape, span) in self.chunks.items():
            chunk = span.load(self.key)
            if not isinstance(chunk, Tensor) or (chunk.shape, chunk.dtype) != (shape, self.dtype):
                raise damaged(span.file, f"does not hold {self.key} as the metadata describes it")
            slices = tuple(slice(at, at + size) for at, size in zip(corner, shape, strict=True))
            whole[slices] = chunk.detach()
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
            held, total = sum(math.prod(shape) for shape, _ in item.chunks.values()), item.numel()
            if held != total:
                raise damaged(folder, f"has {held:,} of the {total:,} elements of {item.key}")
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
        tensor = items.setdefault(path, Unread(entry.size, entry.properties.values[0], key))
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


def read_dcp(folder: Path, notes: list[str]) -> dict[str, Any]:
    """The saved state, nested as it was before DCP flattened it. Large tensors stay `Unread`."""
    content: dict[Any, Any] = {}
    try:
        for path, item in read_items(folder).items():
            key = ".".join(map(str, path))
            if isinstance(item, Unread):
                value = item if item.ndim else item.read()
            else:
                try:
                    value = item.load(key)
                except CheckpointError as error:
                    if isinstance(error, DamagedCheckpoint) or _GROUPS in key:
                        raise
                    notes.append(f"{key} was left out: {error}")
                    continue
            holder = content
            for name in path[:-1]:
                holder = holder.setdefault(name, {})
            holder[path[-1]] = value
        return dict(_restored(content, "", notes))
    except CheckpointError:
        raise
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(folder, f"holds malformed state ({type(error).__name__}: {error})") from error


def _restored(node: Any, where: str, notes: list[str]) -> Any:
    if type(node) is not dict or not node:
        return node
    if all(type(key) is int for key in node) and max(node) < 2 * len(node) + 64:
        indices = range(max(node) + 1)  # a list, whose empty dicts were not saved
        return [_restored(node.get(index, {}), f"{where}{index}.", notes) for index in indices]
    if any(str(key).startswith(f"{_GROUPS}.") for key in node):
        return _unflattened(node, where, notes)
    groups = node.get(_GROUPS)
    if type(groups) is dict and all(type(g) is dict and "params" in g for g in groups.values()):
        return _optimizer(node, where, notes)
    node = {key: _restored(item, f"{where}{key}.", notes) for key, item in node.items()}
    numbered = all(
        isinstance(key, str) and key.isdecimal() and str(int(key)) == key for key in node
    )
    if numbered and all(isinstance(item, int | float) for item in node.values()):
        notes.append(f"The keys of {where[:-1]} were saved as text, and became numbers again.")
        return {int(key): item for key, item in node.items()}  # as in MultiStepLR's milestones
    return node


def _optimizer(node: dict[Any, Any], where: str, notes: list[str]) -> dict[str, Any]:
    rest = {k: _restored(v, f"{where}{k}.", notes) for k, v in node.items() if k != _STATE}
    keys: dict[str, Any] = {}
    for group in rest[_GROUPS]:
        keys |= {str(key): key for key in group["params"]}  # positions were saved as text
        if all(isinstance(key, str) for key in group["params"]):
            group.pop("param_names", None)  # the keys are the model's names, without any wrapper's
    state = {
        keys.get(key, key): _restored(slots, f"{where}{_STATE}.{key}.", notes)
        for key, slots in node.get(_STATE, {}).items()
    }
    return rest | {_STATE: state}


def _unflattened(node: dict[str, Any], where: str, notes: list[str]) -> dict[str, Any]:
    """An optimizer from `flatten_optimizer_state_dict`, which has options for each parameter."""
    options: dict[str, dict[str, Any]] = {}
    for key in [key for key in node if key.startswith(f"{_GROUPS}.")]:
        name, _, option = key.removeprefix(f"{_GROUPS}.").rpartition(".")
        options.setdefault(name, {})[option] = _restored(node.pop(key), f"{where}{key}.", notes)
    state: dict[str, dict[str, Any]] = {}
    for key in [key for key in node if key.startswith(f"{_STATE}.")]:
        name, _, slot = key.removeprefix(f"{_STATE}.").rpartition(".")
        if name not in options:
            raise CheckpointError(
                f"{where}{key} is nested state, which flattening made ambiguous. Save it without "
                "`flatten_optimizer_state_dict`."
            )
        state.setdefault(name, {})[slot] = node.pop(key)
    runs = itertools.groupby(options, lambda name: map_tensors(Tensor.tolist, options[name]))
    groups = [options[names[0]] | {"params": names} for names in (list(run) for _, run in runs)]
    sizes = abbreviate(len(group["params"]) for group in groups)
    notes.append(
        f"{where[:-1] or 'The optimizer'} was saved flattened, without its groups. Neighbouring "
        f"parameters with equal options now form groups, of sizes {sizes}."
    )
    return _optimizer(node | {_STATE: state, _GROUPS: groups}, where, notes)
