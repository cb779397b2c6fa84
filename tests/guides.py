"""Runs the scripts of docs/start.md and docs/training.md as a reader would."""

import re
import sys

import pytest

from tests.support import ROOT, run


def blocks_of(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```$", (ROOT / "docs" / page).read_text())


def assert_first_script_resumes_on_two_ranks(backend, folder):
    script = folder / "train.py"
    script.write_text(blocks_of("start.md")[0])

    def losses(name, *flags):
        (folder / name).mkdir(exist_ok=True)
        printed = run(sys.executable, script, *flags, cwd=folder / name).stdout
        return {int(step): float(loss) for step, loss in map(str.split, printed.splitlines())}

    unbroken = losses("unbroken", "--backend", "cpu", "--steps", 20)
    first = losses("resumed", "--backend", backend, "--steps", 10)
    second = losses("resumed", "--backend", backend, "--steps", 20, "--ranks", 2)
    assert [*first, *second] == list(range(1, 21))
    assert first | second == pytest.approx(unbroken, abs=1e-5, rel=0)


def assert_recipes_run(backend, folder, without=()):
    """Leaves out each block that has any of the words in `without`."""
    kept = (block for block in blocks_of("training.md") if not any(w in block for w in without))
    script = folder / "recipes.py"
    script.write_text("\n".join(kept))
    run(sys.executable, script, cwd=folder, env={"SAMESTEP_BACKEND": backend})
