"""Reads what `torch.save`, `xm.save`, safetensors and Trainer wrote, running none of its code."""

from __future__ import annotations

import argparse
import contextlib
import json
import pickle
import re
import zipfile
from collections import defaultdict
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch

from samestep.state.errors import CheckpointError

# What Trainer and Accelerate call their files, the likeliest first.
_FOLDER = {
    "model": (
        "model.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
    ),
    "optimizer": ("optimizer.pt", "optimizer.bin"),
    "scheduler": ("scheduler.pt", "scheduler.bin"),
    "scaler": ("scaler.pt",),
}


class Unordered(dict[str, Any]):
    """A model's weights from files that do not keep the model's order."""


def read_file(path: Path) -> Any:
    """Whatever is in one file, with its tensors on the CPU."""
    from safetensors.torch import load_file

    try:
        if path.suffix == ".safetensors":
            return Unordered(load_file(path))
        with _allowing_plain_data():
            mapped = zipfile.is_zipfile(path)
            return torch.load(str(path), map_location="cpu", weights_only=True, mmap=mapped)
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error}.") from error
    except Exception as error:  # a parser that meets another kind of file can raise anything
        named = re.search(r"GLOBAL (\S+)|Unsupported class (\S+)", str(error))
        if named and isinstance(error, pickle.UnpicklingError):
            raise CheckpointError(
                f"{path} holds a pickled {named[1] or named[2]}, and unpickling could run code. "
                "If you trust the file, load it yourself and save only its state_dicts."
            ) from None
        raise CheckpointError(
            f"{path} is truncated, or is no checkpoint of torch, safetensors or Cerebras "
            f"({type(error).__name__})."
        ) from error


def read_folder(path: Path) -> dict[str, Any]:
    """A folder that Trainer, Accelerate or `save_pretrained` wrote, as one nested dict."""
    content = {}
    for key, names in _FOLDER.items():
        if file := next((path / name for name in names if (path / name).is_file()), None):
            content[key] = _read_shards(file) if file.suffix == ".json" else read_file(file)
    if not content:
        raise CheckpointError(
            f"{path} is a folder, but has no manifest.json, model.safetensors, pytorch_model.bin "
            "or optimizer.pt. Name the checkpoint's file."
        )
    if (path / "trainer_state.json").is_file():
        progress = _read_json(path / "trainer_state.json")
        content |= {key: progress[key] for key in ("global_step", "epoch") if key in progress}
    return content


def _read_shards(index: Path) -> dict[str, Any]:
    places = _read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(it, str) for it in places.values()):
        raise CheckpointError(f"{index} has no weight_map.")
    tensors = Unordered()
    for name in dict.fromkeys(places.values()):
        if Path(name).name != name or name == "..":
            raise CheckpointError(f"{index} points outside its folder, to {name!r}.")
        tensors.update(read_file(index.parent / name))
    return tensors


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{path} is no JSON object ({error}).") from None


def _allowing_plain_data() -> contextlib.AbstractContextManager[Any]:
    """Lets through the inert classes that training scripts often save beside their tensors."""
    if not hasattr(torch.serialization, "safe_globals"):  # torch 2.4
        return contextlib.nullcontext()
    kinds = (np.float16, np.float32, np.float64, np.int32, np.int64, np.uint8, np.uint32, np.bool_)
    numpy = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0], np.ndarray, np.dtype]
    allowed: list[Any] = [argparse.Namespace, PosixPath, defaultdict, dict, *numpy]
    allowed += [type(np.dtype(kind)) for kind in kinds]
    already = torch.serialization.get_safe_globals()  # the block would remove these as it ends
    return torch.serialization.safe_globals([it for it in allowed if it not in already])
