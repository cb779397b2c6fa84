"""Reads a file that `torch.save`, `xm.save` or safetensors wrote, running none of its code."""

from __future__ import annotations

import argparse
import contextlib
import io
import pickle
import re
import tarfile
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PosixPath
from typing import IO, Any

import numpy as np
import torch

from samestep._errors import CheckpointError, damaged
from samestep._migrations import UNORDERED
from samestep.utils.trees import items_of

_SAVE_AGAIN = "If you trust the file, load it yourself and `torch.save` only its state_dicts."
_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # starts its pre-zip format


class Unordered(dict[str, Any]):
    """A model's weights from files that do not keep the model's order."""


class Pickled:
    """Stands in for a class or a function that a file names, so that none of its code runs."""

    holds_state = False  # it is a whole module or optimizer

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.holds_state = isinstance(state, dict) and bool({"_modules", "param_groups"} & {*state})


def read_file(path: Path) -> Any:
    """A file's content, with tensors on the CPU. The format is told by its bytes, not its name."""
    from safetensors.torch import load_file

    try:
        with path.open("rb") as file:
            start = file.read(64)
        if start[8:9] == b"{" and int.from_bytes(start[:8], "little") < path.stat().st_size:
            return Unordered(load_file(path))
        return _unpickle(path, start)
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error}.") from error
    except Exception as error:  # a parser that meets another kind of file can raise anything
        raise _not_a_checkpoint(path, type(error).__name__) from error


def read_bytes(data: bytes, label: str) -> Any:
    """What `torch.save` wrote into a part of a file, once it has passed its checksums."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for member in archive.infolist():
                if member.filename.endswith("/constants.pkl"):
                    raise ValueError("it is a TorchScript program")
                if member.CRC:  # torch can be told to write none
                    with archive.open(member) as file:
                        while file.read(1 << 20):
                            pass
        if not data.startswith(b"PK\x03\x04"):  # torch would try its older formats
            raise ValueError("it does not start as an archive does")
        return _load(io.BytesIO(data), label)
    except CheckpointError:
        raise
    except Exception as error:
        raise damaged(label, f"is not as `torch.save` wrote it ({error})") from error


def _unpickle(path: Path, start: bytes) -> Any:
    protocol = _protocol(path, start)
    # torch maps only a file that it opens itself, and would go by this suffix.
    mapped = start.startswith(b"PK") and path.suffix != ".safetensors"
    with path.open("rb") as file:
        try:
            return _load(str(path) if mapped else file, str(path), protocol)
        except CheckpointError:
            # What lies beside the state, such as a class among the settings, need not stop it.
            with contextlib.suppress(Exception):  # torch lists names from 2.6 on
                names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
                content = _load(str(path), str(path), protocol, names)
                values = (items_of(content) or {}).values()
                if values and not any(isinstance(v, Pickled) and v.holds_state for v in values):
                    return content
            raise


def _load(source: str | IO[bytes], label: str, protocol: int = 2, names: Iterable[str] = ()) -> Any:
    try:
        with _allowing_plain_data(names), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            mapped = isinstance(source, str)
            return torch.load(source, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL (\S+)|Unsupported class (\S+)", str(error)):
            what = f"holds a pickled {named[1] or named[2]}, and unpickling could run code"
        elif protocol != 2:
            what = (
                f"was saved with pickle protocol {protocol}, and torch can read only its default, "
                "2, without running the file's code"
            )
        elif reason := re.search(r"Can only .*", str(error)):
            what = f"holds an object that torch cannot rebuild safely ({reason[0][:200]})"
        else:
            raise
        raise CheckpointError(f"{label} {what}. {_SAVE_AGAIN}") from None


def _protocol(path: Path, start: bytes) -> int:
    """The pickle protocol of a file from `torch.save`. Any other is refused, as what it is."""
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} only points to a file in Git LFS. Run `git lfs pull`.")
    if start.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            members = {name.partition("/")[2]: name for name in archive.namelist()}
            if "constants.pkl" in members:
                raise CheckpointError(
                    f"{path} is a TorchScript program, and loading it could run code. If you "
                    "trust the file, `torch.save` the state_dict of `torch.jit.load(path)`."
                )
            if "data.pkl" not in members:
                raise CheckpointError(
                    f"{path} is a zip archive that `torch.save` did not write. Unpack it, or "
                    "load it with the program that did and save its state_dicts."
                )
            with archive.open(members["data.pkl"]) as file:
                start = file.read(2)
    elif tarfile.is_tarfile(path):  # older torch would unpickle its members without any check
        raise CheckpointError(f"{path} is a tar archive. Unpack it, and name what it holds.")
    elif not start.startswith(b"\x80"):
        raise _not_a_checkpoint(path, "it starts as none of them does")
    elif len(start) > 16 and _TORCH_MAGIC not in start:
        raise CheckpointError(
            f"{path} is a plain pickle, not from `torch.save`, and unpickling could run code. "
            + _SAVE_AGAIN
        )
    return start[1] if start.startswith(b"\x80") else 1


def _not_a_checkpoint(path: Path, sign: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is truncated, or is not a checkpoint of torch, safetensors or Cerebras ({sign})."
    )


def _allowing_plain_data(names: Iterable[str]) -> contextlib.AbstractContextManager[Any]:
    """Lets through the inert classes that training scripts often save beside their tensors."""
    if not hasattr(torch.serialization, "safe_globals"):  # torch 2.4
        return contextlib.nullcontext()
    dtypes = (np.float16, np.float32, np.float64, np.int32, np.int64, np.uint8, np.uint32, np.bool_)
    numpy = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0], np.ndarray, np.dtype]
    allowed: list[Any] = [argparse.Namespace, PosixPath, defaultdict, dict, *numpy]
    allowed += [type(np.dtype(dtype)) for dtype in dtypes]
    unknown = set(names) - {f"{cls.__module__}.{cls.__qualname__}" for cls in allowed}
    ours = {UNORDERED: dict}
    allowed += [(ours.get(name) or type(name, (Pickled,), {}), name) for name in unknown]
    already = torch.serialization.get_safe_globals()  # the block would remove these as it ends
    return torch.serialization.safe_globals([cls for cls in allowed if cls not in already])
