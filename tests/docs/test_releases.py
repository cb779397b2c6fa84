"""What a release's manual showed keeps working: its names, calls, flags and examples."""

import ast
import inspect
import pkgutil
import re
import subprocess
import sys

import pytest

from tests import surface
from tests.docs import releases
from tests.support import ROOT

RELEASES = {path.stem: releases.read(path) for path in sorted(releases.DATA.glob("*.txt"))}
SCRIPTS = {
    f"{version} {page}": script
    for version, (_, scripts) in RELEASES.items()
    for page, script in scripts.items()
}
#: What was broken on purpose, and words from its upgrade step in CHANGELOG.md. A key is a version
#: and a page, as in "0.2.0 loop.md", or a version and a name, as in "0.2.0 samestep.EMA.update".
BROKEN_ON_PURPOSE = {}

P = inspect.Parameter
POSITIONAL = (P.POSITIONAL_ONLY, P.POSITIONAL_OR_KEYWORD)


def parameters(signature):
    """(name, kind, default) for each parameter of a written signature, with defaults as text."""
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


def signature_breaks(released, today):
    """Why some call of the `released` signature would fail, or change its meaning, `today`."""
    old, new = parameters(released), parameters(today)
    by_name = {name or kind: (index, kind, value) for index, (name, kind, value) in enumerate(new)}
    for index, (name, kind, default) in enumerate(old):
        if (name or kind) not in by_name:
            yield f"{name or kind} is gone"
            continue
        new_index, new_kind, new_default = by_name.pop(name or kind)
        if kind in POSITIONAL and (new_kind not in POSITIONAL or new_index != index):
            yield f"{name} has moved"
        if new_kind is P.POSITIONAL_ONLY and kind is not new_kind:
            yield f"{name} is no longer a keyword"
        if default is not None and new_default != default:
            yield f"{name} has another default"
    for name, (_, _, default) in by_name.items():
        if isinstance(name, str) and default is None:
            yield f"{name} is new, and required"


def instance_attributes(cls):
    """What the methods of a class assign to `self`, and its fields."""
    found = set()
    for base in getattr(cls, "__mro__", ()):
        if base.__module__.startswith("samestep."):
            found |= set(inspect.get_annotations(base))
            for node in ast.walk(ast.parse(inspect.getsource(base))):
                assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                if assigned and ast.unparse(node.value) == "self":
                    found.add(node.attr)
    return found


def resolve(path):
    try:
        return pkgutil.resolve_name(path)
    except AttributeError:
        return None


def name_breaks(line):
    """Why a documented name, call or flag does not work today."""
    if line.startswith("samestep "):
        _, command, flag = line.split(" ", 2)
        return [] if flag in surface.flags().get(command, ()) else ["the flag is gone"]
    path, bracket, rest = line.partition("(")
    parent, _, name = path.rpartition(".")
    owner = resolve(parent)
    resolve(path)  # imports it, if it is a module
    if not hasattr(owner, name):
        return [] if not bracket and name in instance_attributes(owner) else ["the name is gone"]
    return list(signature_breaks(bracket + rest, surface.signature(owner, name))) if bracket else []


def script_breaks(script, folder):
    """The end of a script's output, if it fails."""
    (folder / "page.py").write_text(script)
    done = subprocess.run(
        [sys.executable, folder / "page.py"],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=600,
    )
    return [(done.stdout + done.stderr)[-4000:] or "no output"] if done.returncode else []


def unexcused(key, breaks, excuses=BROKEN_ON_PURPOSE):
    """`breaks`, unless they are meant and the changelog says what to do. A stale excuse fails."""
    if key not in excuses:
        return breaks
    if excuses[key] not in (ROOT / "CHANGELOG.md").read_text():
        return ["CHANGELOG.md lacks its upgrade step"]
    return [] if breaks else ["it works, so take it out of BROKEN_ON_PURPOSE"]


def broken_names(version, lines):
    keys = {f"{version} {line.partition('(')[0]}": line for line in lines}
    return {key: why for key, line in keys.items() if (why := unexcused(key, name_breaks(line)))}


@pytest.mark.parametrize("version", RELEASES)
def test_documented_names_take_the_same_calls(version):
    names, _ = RELEASES[version]
    assert names and broken_names(version, names) == {}


@pytest.mark.parametrize("key", SCRIPTS)
def test_documented_examples_run(key, tmp_path):
    breaks = unexcused(key, script_breaks(SCRIPTS[key], tmp_path))
    assert not breaks, breaks[0]


def test_the_next_release_can_be_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr(releases, "DATA", tmp_path)
    for version in ("first", "second"):
        releases.record(version)
    names, scripts = releases.read(tmp_path / "first.txt")
    assert broken_names("first", names) == {} and "README.md" in scripts
    assert {
        "samestep.port(cls)",
        "samestep.EMA.state_dict()",
        "samestep.Backend.move_model(model)",
        "samestep.CommMethod.MEM_OPT",
        "samestep train --steps",
        "samestep.build_horovod",
    } <= set(names)
    assert releases.read(tmp_path / "second.txt") == (names, {})
    with pytest.raises(FileExistsError):
        releases.record("first")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("samestep.Gone", "the name is gone"),
        ("samestep.gone.Deeper", "the name is gone"),
        ("samestep.Backend.gone", "the name is gone"),
        ("samestep.EMA.update(decay)", "decay is gone"),
        ("samestep train --gone", "the flag is gone"),
    ],
)
def test_a_broken_name_is_caught(line, reason):
    assert list(broken_names("planted", [line]).values()) == [[reason]]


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
    found = list(signature_breaks("(a, b=1, *, c=2, **rest)", today))
    assert [reason in text for text in found] == ([True] if reason else [])


def test_a_broken_example_is_caught_unless_the_changelog_has_its_upgrade_step(tmp_path):
    breaks = script_breaks("import samestep\n\nsamestep.gone()\n", tmp_path)
    assert "AttributeError" in unexcused("planted", breaks)[0]
    assert not unexcused("planted", breaks, {"planted": "# Changelog"})
    assert "lacks" in unexcused("planted", breaks, {"planted": "no such step"})[0]
    assert "it works" in unexcused("planted", [], {"planted": "# Changelog"})[0]
