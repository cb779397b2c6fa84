"""Parameter names without the prefixes that DDP, torch.compile and checkpointing add."""

from __future__ import annotations

import re

RECOMPUTED = "_checkpoint_wrapped_module."  # in a parameter's name, but not in the model's keys
_WRAPPERS = re.compile(r"(?:^|(?<=\.))_orig_mod\.|^(?:(?:module|_orig_mod)\.)+")


def plain_name(name: str) -> str:
    """A parameter's name without what DDP and torch.compile add to it."""
    return _WRAPPERS.sub("", _WRAPPERS.sub("", name))


def plain_names(names: list[str]) -> list[str]:
    """`plain_name` for each, unless a model's own submodule called `module` makes two alike."""
    plain = [plain_name(name) for name in names]
    return plain if len(set(plain)) == len(set(names)) else names
