"""The manual's Python runs, and its links lead somewhere."""

import re
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


def script_of(page):
    """A page's Python blocks, each on the lines that it has there, so tracebacks point to them."""
    text, script = page.read_text(), ""
    for block in FENCED.finditer(text):
        indent, language, code = block.groups()
        if language == "python":
            script += "\n" * (text.count("\n", 0, block.start(3)) - script.count("\n"))
            script += re.sub(f"(?m)^{indent}", "", code)
    return script


def run_page(page, folder):
    """The exit code and the output of a page's script, in a process of its own."""
    script = folder / "page.py"
    script.write_text(script_of(page))
    done = subprocess.run(
        [sys.executable, script], cwd=folder, capture_output=True, text=True, timeout=600
    )
    return done.returncode, done.stdout + done.stderr


def anchors_of(page):
    """The fragments that GitHub gives a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", FENCED.sub("", page.read_text()))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text()))
    for link in re.findall(r"""(?:\]\(|\b(?:src|href)=")([^)"\s]+)""", prose):
        parts = urlsplit(link)
        target = page.parent / unquote(parts.path) if parts.path else page
        if parts.scheme:
            continue
        to_heading = parts.fragment and target.suffix == ".md"
        if not target.exists() or (to_heading and parts.fragment not in anchors_of(target)):
            yield link


@pytest.mark.parametrize("page", list(filter(script_of, PAGES)), ids=lambda page: page.name)
def test_the_python_runs(page, tmp_path):
    status, output = run_page(page, tmp_path)
    assert status == 0, f"The line numbers are those of {page}.\n{output[-4000:]}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_a_faulty_page_is_caught(tmp_path):
    page = tmp_path / "faulty.md"
    page.write_text(
        "# The `top`\n"
        "[a](#the-top) [b](faulty.md#bottom) ![c](gone.svg) [d](https://example.org) `e[0](f)`\n"
        "```python\nzero = 0\n```\n"
        "```text\nnot Python\n```\n"
        "- Indented:\n  ```python\n  1 / zero\n  ```\n"
    )
    assert list(broken_links(page)) == ["faulty.md#bottom", "gone.svg"]
    status, output = run_page(page, tmp_path)
    assert status == 1 and "line 11" in output and "ZeroDivisionError" in output
