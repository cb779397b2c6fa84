"""docs/reference.md is written from the code. `UPDATE_DOCS=1` writes it again."""

import ast
import enum
import functools
import inspect
import os
import re
from typing import NamedTuple

from tests import surface
from tests.docs.releases import names_in_reference
from tests.support import ROOT

PAGE = ROOT / "docs" / "reference.md"
TOP = """\
# Reference

Every public name, in brief: `help()` has the rest. What the manual shows keeps working, and what a
release stored still opens. Any other name may change. [Hooks](#hooks) have their own section."""
HOOKS = """\
## Hooks

[Backends and optimizers](extending.md) override these, and the library calls them."""
PUBLIC = [getattr(module, name) for module in surface.MODULES.values() for name in module.__all__]
#: Users are given these, and never call their constructors.
NEVER_CONSTRUCTED = {"Batches", "Group", "Options", "ParamSetStep", "Pending"}
#: Marks a member that two public classes inherit from one private base.
SHARED = "†"


class Member(NamedTuple):
    owner: type  # the furthest base that has it
    signature: str
    text: str
    is_hook: bool


def first_sentence(text):
    paragraph = " ".join((text or "").partition("\n\n")[0].split())
    return re.split(r"(?<=\.) (?=[A-Z`])", paragraph)[0]


def summary(value):
    """A paper keeps its authors and its year, but not its title."""
    return re.sub(r',? "[^"]+"(?= \(\d{4}\))', "", first_sentence(inspect.getdoc(value)))


def own_classes(cls):
    """A class, and the bases of ours right above it that have no public name themselves."""
    for base in cls.__mro__:
        if base is not cls and (base in PUBLIC or not base.__module__.startswith("samestep.")):
            return
        yield base


def public_bases(cls):
    return [base for base in cls.__mro__[1:] if base in PUBLIC]


def definitions(source):
    """For each name in a class's body, whether it is a hook: below the line `# Hooks`."""
    above, line, _ = source.partition("\n    # Hooks")
    found = {}
    for node in ast.parse(source).body[0].body:
        targets = getattr(node, "targets", None) or [getattr(node, "target", node)]
        for name in (getattr(target, "id", getattr(target, "name", None)) for target in targets):
            if name and not name.startswith("_"):
                found[name] = bool(line) and node.lineno > above.count("\n") + 1
    return found


def attribute_texts(cls):
    """From the docstring's "Attributes", and from `#:` comments."""
    section = re.search(r"(?m)^Attributes:\n((?:    .*\n?)+)", inspect.getdoc(cls))
    found = dict(
        re.findall(r"(?m)^    (\w+): (.*(?:\n        .*)*)", section[1] if section else "")
    )
    for comment, name in re.findall(r"((?:    #:.*\n)+)    (\w+)", inspect.getsource(cls)):
        found[name] = comment.replace("#:", "")
    return {name: first_sentence(text) for name, text in found.items() if name[0] != "_"}


def members(cls):
    """Those that neither a public base nor the constructor's signature shows already."""
    found = {}
    fields = {*getattr(cls, "__dataclass_fields__", ()), *getattr(cls, "_fields", ())}
    for owner in own_classes(cls):
        hooks, texts = definitions(inspect.getsource(owner)), attribute_texts(owner)
        for name in [*hooks, *texts]:
            if name in fields or any(hasattr(base, name) for base in public_bases(cls)):
                continue
            value, signature, text = getattr(cls, name, None), "", texts.get(name)
            if inspect.isroutine(value) and not isinstance(value, functools.cached_property):
                signature = surface.signature(cls, name)
            if signature or isinstance(value, property | functools.cached_property):
                text = text or summary(value)
            is_hook = hooks.get(name, False)
            if override := found.get(name):
                text, is_hook = override.text or text, override.is_hook or is_hook
            found[name] = Member(owner, signature, text, is_hook)
    return found


def bullets(listed, marked):
    lines, bare = [], []
    for name, member in listed.items():
        assert member.text or not member.signature, f"{member.owner}.{name} has no docstring"
        call = f"`{name}{member.signature}`{SHARED * ((member.owner, name) in marked)}"
        if not member.text or name.endswith(("state_dict", "_async")):  # the name says enough
            bare.append(call)
        else:
            lines.append(f"- {call}: {member.text}")
    return "\n".join(lines + [f"- {', '.join(bare)}"] * bool(bare))


def comment_on(module, name):
    """A constant or an alias has no docstring of its own, but a `#:` comment where it is made."""
    origin = re.search(rf"from ([\w.]+) import .*\b{name}\b", inspect.getsource(module))[1]
    source = (ROOT / origin.replace(".", "/")).with_suffix(".py").read_text()
    return first_sentence(re.search(rf"#: (.*)\n{name} = ", source)[1])


def has_members(value):
    ours = inspect.isclass(value) and value.__module__.startswith("samestep.")
    return ours and not issubclass(value, Exception | enum.Enum)


def introduction(module, name):
    value = getattr(module, name)
    if not inspect.ismodule(value) and not getattr(value, "__module__", "").startswith("samestep."):
        return f"`{name}`: {comment_on(module, name)}"
    assert summary(value), f"{name} has no docstring"
    is_called = has_members(value) or (callable(value) and not inspect.isclass(value))
    shown = surface.signature(module, name) if is_called and name not in NEVER_CONSTRUCTED else ""
    text = f"`{name}{shown}`: {summary(value)}"
    if isinstance(value, enum.EnumMeta):
        text += f" It has {', '.join(f'`{choice.name}`' for choice in value)}."
    elif has_members(value) and (bases := public_bases(value)):
        text += f" It extends `{bases[0].__name__}`." * (bases[0].__name__ != "Optimizer")
    return text


def page():
    homes = {}
    for module in surface.MODULES.values():
        for name in sorted(module.__all__, key=str.lower):
            homes.setdefault(id(getattr(module, name)), (module, name))
    listed, listers, marked, sharers = {}, {}, set(), {}
    for cls in filter(has_members, (getattr(*home) for home in homes.values())):
        listed[cls] = {}
        for name, member in members(cls).items():
            lister = listers.setdefault((member.owner, name, member.signature), cls)
            if lister is cls:
                listed[cls][name] = member
            else:
                marked.add((member.owner, name))
                sharers[cls] = lister

    blocks, hook_blocks = [TOP], [HOOKS]
    for module in surface.MODULES.values():
        blocks.append(f"## {module.__name__}")
        repeated = []
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            if homes[id(value)][0] is not module:
                repeated.append(f"`{name}`")
                continue
            blocks.append(introduction(module, name))
            if not has_members(value):
                continue
            if value in sharers:
                blocks[-1] += f" It has the members marked {SHARED} in `{sharers[value].__name__}`."
            calls = {key: member for key, member in listed[value].items() if not member.is_hook}
            hooks = {key: member for key, member in listed[value].items() if member.is_hook}
            blocks.append(bullets(calls, marked))
            if hooks:
                hook_blocks += [f"### {module.__name__}.{name}", bullets(hooks, marked)]
        if repeated:
            blocks.append(f"Also here: {', '.join(repeated)}.")
    commands = [
        f"- `samestep {command}`: {', '.join(f'`{flag}`' for flag in flags)}"
        for command, flags in surface.flags().items()
    ]
    blocks += ["## Commands", "`--help` explains each.", "\n".join(commands), *hook_blocks]
    return "\n\n".join(filter(None, blocks)) + "\n"


def test_the_page_says_what_the_code_says():
    if os.environ.get("UPDATE_DOCS"):
        PAGE.write_text(page())
    assert PAGE.read_text() == page(), "Rerun this test with UPDATE_DOCS=1."


def test_the_page_has_every_public_name_once():
    paths = [line.partition("(")[0] for line in names_in_reference(page())]
    assert len(paths) == len(set(paths))
    for module in surface.MODULES.values():
        assert {f"{module.__name__}.{name}" for name in module.__all__} <= set(paths)


def test_hooks_are_the_members_below_their_line():
    source = "class A:\n    a = 1\n    def b(self): ...\n{}\n    c: int\n    def d(self): ...\n"
    assert definitions(source.format("    # Hooks: c and d")) == {
        "a": False,
        "b": False,
        "c": True,
        "d": True,
    }
    assert not any(definitions(source.format("")).values())
