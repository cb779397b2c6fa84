"""docs/reference.md is written from the code. `UPDATE_DOCS=1` writes it again."""

import argparse
import enum
import functools
import inspect
import os
import re

from samestep.cli import _parser
from tests import surface
from tests.support import ROOT

PAGE = ROOT / "docs" / "reference.md"
TOP = """\
# Reference

Every public name, as its docstring introduces it. `help()` has the rest, and the
[glossary](glossary.md) the terms. All of these are permanent, and any other name may change.
"""
PUBLIC = [getattr(module, name) for module in surface.MODULES.values() for name in module.__all__]


def summary(value):
    return " ".join((inspect.getdoc(value) or "").partition("\n\n")[0].split())


def call(name, value):
    return f"`{name}{re.sub(r'^[(](self|cls)(, )?', '(', surface.signature(value))}`"


def described_attributes(kind):
    """From the docstrings' "Args" and "Attributes", and from `#:` comments."""
    found = {}
    for base in surface.own_classes(kind, PUBLIC):
        sections = r"(?m)^(Args|Attributes):\n((?:    .*\n?)+)"
        for title, body in re.findall(sections, inspect.getdoc(base)):
            for name, text in re.findall(r"(?m)^    (\w+): (.*(?:\n        .*)*)", body):
                if title == "Attributes" or hasattr(kind, name):
                    found[name] = " ".join(text.split())
        for comment, name in re.findall(r"((?:    #:.*\n)+)    (\w+)", inspect.getsource(base)):
            found[name] = " ".join(comment.replace("#:", "").split())
    return found


def members(kind):
    bases = [base for base in kind.__mro__[1:] if base in PUBLIC]
    attributes = described_attributes(kind)
    for name, member in surface.members(kind, PUBLIC).items():
        if any(hasattr(base, name) for base in bases):
            continue
        if inspect.isfunction(member) and name not in attributes:
            assert summary(getattr(kind, name)), f"{kind.__name__}.{name} has no docstring"
            yield f"- {call(name, member)}: {summary(getattr(kind, name))}"
        elif isinstance(member, property | functools.cached_property):
            yield f"- `{name}`: {summary(member)}"
        else:
            attributes.setdefault(name, "")
    yield from (f"- `{name}`: {text}".removesuffix(": ") for name, text in attributes.items())


def entry(module, name, value):
    if isinstance(value, enum.EnumMeta):
        return [f"`{name}`: {summary(value)} It has {', '.join(f'`{it.name}`' for it in value)}."]
    if inspect.ismodule(value):
        return [f"`{name}`: {summary(value)}"]
    if not getattr(value, "__module__", "").startswith("samestep."):
        return [f"`{name}`: {_comment_on(name, module)}"]
    assert summary(value), f"{name} has no docstring"
    if inspect.isclass(value) and issubclass(value, Exception):
        return [f"`{name}`: {summary(value)}"]
    listed = list(members(value)) if inspect.isclass(value) else []
    bases = [base for base in getattr(value, "__mro__", ())[1:] if base in PUBLIC]
    inherited = f" It extends `{bases[0].__name__}`." if bases else ""
    return [
        f"{call(name, value)}: {summary(value)}{inherited}",
        *["\n".join(listed)] * bool(listed),
    ]


def _comment_on(name, module):
    """A constant or an alias has no docstring of its own, but a `#:` comment where it is made."""
    origin = re.search(rf"from ([\w.]+) import .*\b{name}\b", inspect.getsource(module))[1]
    source = (ROOT / origin.replace(".", "/")).with_suffix(".py").read_text()
    return re.search(rf"#: (.*)\n{name} = ", source)[1]


def commands():
    (action,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    yield "| Command | Arguments |\n| --- | --- |"
    for command in action.choices:
        flags = [it.split(" ", 2)[2] for it in surface.flags() if it.split()[1] == command]
        yield f"| `samestep {command}` | {', '.join(f'`{flag}`' for flag in flags)} |"


def page():
    blocks, homes = [TOP.strip()], {}
    for module in surface.MODULES.values():
        blocks.append(f"## {module.__name__}")
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            if (home := homes.setdefault(id(value), module)) is module:
                blocks += entry(module, name, value)
            else:
                blocks.append(f"`{name}`: the same as `{home.__name__}.{name}`.")
    blocks += ["## Commands", "`samestep COMMAND --help` explains each.", "\n".join(commands())]
    return "\n\n".join(blocks) + "\n"


def test_the_page_says_what_the_code_says():
    if os.environ.get("UPDATE_DOCS"):
        PAGE.write_text(page())
    assert PAGE.read_text() == page(), "Rerun this test with UPDATE_DOCS=1."


def test_the_page_has_every_public_name():
    names = {line.partition("(")[0].rpartition(".")[2] for line in surface.names()}
    assert names - set(re.findall(r"`(\w+)[`(]", PAGE.read_text())) == set()
