"""Every call that a release allowed still means the same. The lists in `data` never change."""

import ast
import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest

import samestep
from tests import surface

LISTS = sorted(Path(__file__).with_name("data").glob("names-*.txt"))
RELEASED = sorted({line for file in LISTS for line in file.read_text().splitlines()})
P = inspect.Parameter
POSITIONAL = (P.POSITIONAL_ONLY, P.POSITIONAL_OR_KEYWORD)


def parameters(signature):
    """(name, kind, default) for each parameter in a line of the list, with defaults as text."""
    text = re.sub(r"<([^>]*)>", lambda found: repr(found[1]), signature)
    given = ast.parse(f"def f{text}: pass").body[0].args
    positional = [(arg, P.POSITIONAL_ONLY) for arg in given.posonlyargs]
    positional += [(arg, P.POSITIONAL_OR_KEYWORD) for arg in given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults + given.kw_defaults
    named = positional + [(arg, P.KEYWORD_ONLY) for arg in given.kwonlyargs]
    found = [
        (arg.arg, kind, default and ast.unparse(default))
        for (arg, kind), default in zip(named, defaults, strict=True)
    ]
    rest = [(given.vararg, P.VAR_POSITIONAL), (given.kwarg, P.VAR_KEYWORD)]
    return found + [("", kind, None) for arg, kind in rest if arg]


def breaks(released, today):
    """Why some call of the `released` signature would fail, or change its meaning, `today`."""
    old, new = parameters(released), parameters(today)
    by_name = {name or kind: (place, kind, value) for place, (name, kind, value) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if (name or kind) not in by_name:
            yield f"{name or kind} is gone"
            continue
        new_place, new_kind, new_default = by_name.pop(name or kind)
        if kind in POSITIONAL and (new_kind not in POSITIONAL or new_place != place):
            yield f"{name} has moved"
        if new_kind is P.POSITIONAL_ONLY and kind is not new_kind:
            yield f"{name} is no longer a keyword"
        if default is not None and new_default != default:
            yield f"{name} has another default"
    for name, (_, _, default) in by_name.items():
        if isinstance(name, str) and default is None:
            yield f"{name} is new, and required"


def test_released_names_take_the_same_calls():
    assert RELEASED
    flags = set(surface.flags())
    for line in RELEASED:
        if line.startswith("samestep "):
            assert line in flags
            continue
        path, bracket, rest = line.partition("(")
        value = functools.reduce(getattr, path.split(".")[1:], samestep)
        if bracket:
            today = surface.signature(getattr(value, "__func__", value))
            assert not list(breaks(bracket + rest, today)), path


@pytest.mark.parametrize(
    ("today", "reason"),
    [
        ("(a, b=1, d=3, *, c=2, e=4, **more)", None),
        ("(a=0, b=1, c=2, **more)", None),
        ("(a, *, c=2, **more)", "b is gone"),
        ("(a, b=1, *, c=2)", "is gone"),
        ("(a, d=3, b=1, *, c=2, **more)", "b has moved"),
        ("(a, /, b=1, *, c=2, **more)", "a is no longer a keyword"),
        ("(a, b=1, *, c=3, **more)", "c has another default"),
        ("(a, b=1, *, c=2, d, **more)", "d is new"),
    ],
)
def test_only_a_wider_signature_passes(today, reason):
    found = list(breaks("(a, b=1, *, c=2, **rest)", today))
    assert [reason in it for it in found] == ([True] if reason else [])


@pytest.mark.parametrize("module", ["compat_tests.plugin", "compat_tests.suite", "build_horovod"])
def test_modules_that_the_manual_named_are_still_there(module):
    assert importlib.import_module(f"samestep.{module}").__doc__
