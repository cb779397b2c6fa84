"""What docs/architecture.md says of the source, beyond the imports that `make lint` checks."""

import ast
import re
from collections import Counter

from tests.support import ROOT

SOURCES = {
    path.relative_to(ROOT / "samestep"): path.read_text()
    for path in sorted((ROOT / "samestep").rglob("*.py"))
}


def classes(sources):
    for path, text in sources.items():
        nodes = ast.walk(ast.parse(text))
        yield from ((path, node) for node in nodes if isinstance(node, ast.ClassDef))


def shared_names(sources):
    counts = Counter(node.name.lstrip("_") for _, node in classes(sources))
    return [name for name, count in counts.items() if count > 1]


def members(node):
    """The line of each private method and attribute of a class."""
    for member in node.body:
        targets = getattr(member, "targets", [getattr(member, "target", member)])
        for name in (getattr(target, "id", getattr(target, "name", "")) for target in targets):
            if re.match("_[^_]", name):
                yield name, member.lineno


def undeclared_hooks(sources):
    """Private members that another folder overrides, outside a `# Hooks` block of their class."""
    by_name = {node.name: (path, node) for path, node in classes(sources)}

    def ancestors(node):
        for name in {ast.unparse(base) for base in node.bases} & by_name.keys():
            yield by_name[name]
            yield from ancestors(by_name[name][1])

    for path, node in by_name.values():
        for home, base in ancestors(node):
            for name, line in members(base) if home.parts[0] != path.parts[0] else ():
                above = "\n".join(sources[home].splitlines()[base.lineno : line])
                heading = ["", *re.findall(r"(?m)^    # (.*)\n$", above)][-1]
                if name in dict(members(node)) and not heading.startswith("Hooks"):
                    yield f"{node.name}.{name}"


def vague_names(sources):
    for path, text in sources.items():
        for node in ast.walk(ast.parse(text)):
            if getattr(node, "id", getattr(node, "arg", None)) == "it":
                yield f"{path}:{node.lineno}"


def test_no_two_classes_share_a_name():
    assert shared_names(SOURCES) == []


def test_no_variable_is_called_it():
    assert list(vague_names(SOURCES)) == []


def test_every_hook_is_declared():
    assert list(undeclared_hooks(SOURCES)) == []


def test_the_architecture_names_every_folder():
    page = (ROOT / "docs" / "architecture.md").read_text()
    folders = {path.parts[0] for path in SOURCES if len(path.parts) > 1}
    assert [folder for folder in sorted(folders) if f"`{folder}/`" not in page] == []


def test_faults_are_found():
    base = "class A:\n    def _x(self): ...\n    # Hooks\n\n    def _y(self): ...\n"
    other = "class B(A):\n    _x = 1\n    _y = 2\nclass _A: ...\n"
    root = ROOT.relative_to(ROOT)
    sources = {root / "engine/a.py": base, root / "porting/b.py": other}
    assert list(vague_names({"c.py": "[it for it in ()]"})) == ["c.py:1"] * 2
    assert shared_names(sources) == ["A"]
    assert list(undeclared_hooks(sources)) == ["B._x"]
