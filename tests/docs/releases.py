"""What each release's manual showed: one file in `data` for each, which never changes.

A file lists names, calls and flags, one a line. Then comes each page's Python as one script, under
`=== PAGE`, unless an earlier release has the same script. `python -m tests.docs.releases VERSION`
writes the file for the manual in this checkout.
"""

import re
import sys
from pathlib import Path

from tests.docs.test_examples import script_of
from tests.support import ROOT

DATA = Path(__file__).with_name("data")


def read(path):
    """A release's names, and its scripts by page."""
    head, *rest = re.split(r"(?m)^=== (.*)\n", path.read_text())
    names = [line for line in head.splitlines() if line.startswith("samestep")]
    return names, dict(zip(rest[::2], rest[1::2], strict=True))


def names_in_reference(text):
    """Lines such as `samestep.EMA.update()` and `samestep train --steps`."""
    module = owner = None
    for line in text.splitlines():
        subjects = re.findall(r"`([^`]+)`", re.sub(r"(`†?): .*", r"\1", line))
        if heading := re.match(r"#+ (.*)", line):
            module = owner = heading[1] if heading[1].startswith("samestep") else None
        elif command := re.match(r"[-|] `(samestep \w+)`", line):
            yield from (f"{command[1]} {flag}" for flag in re.findall(r"`([^`]+)`", line)[1:])
        elif module and line.startswith("- `"):
            yield from (f"{owner}.{member}" for member in subjects)
        elif module and line.startswith(("`", "Also here: ")):
            yield from (f"{module}.{name}" for name in subjects)
            owner = f"{module}.{subjects[0].partition('(')[0]}"
            if choices := re.search(r"It has ((?:`[A-Z_]+`(?:, )?)+)\.$", line):
                yield from (f"{owner}.{choice}" for choice in re.findall(r"\w+", choices[1]))


def record(version, root=ROOT, names=None):
    pages = [root / "README.md", *sorted(root.glob("docs/*.md"))]
    names = names or names_in_reference((root / "docs" / "reference.md").read_text())
    manual = "".join(page.read_text() for page in pages)
    modules = sorted(set(re.findall(r"(?:-m|-p|--pyargs) (samestep\.[\w.]+)", manual)))
    known = {script for path in DATA.glob("*.txt") for script in read(path)[1].values()}
    text = "".join(f"{line}\n" for line in [*names, *modules])
    for page in pages:
        script = re.sub(r"\n{4,}", "\n\n\n", script_of(page)).lstrip("\n")
        if script and script not in known:
            text += f"=== {page.name}\n{script}"
    with (DATA / f"{version}.txt").open("x") as file:
        file.write(text)


if __name__ == "__main__":
    record(sys.argv[1])
