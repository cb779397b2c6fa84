"""`samestep backends`, and vendors that are missing or broken."""

import importlib.util
import shutil
from pathlib import Path

from tests.support import importing_from, samestep, samestep_json


def listed(**how):
    return {backend["name"]: backend for backend in samestep_json("backends", **how)["backends"]}


def copy_of_horovod(folder):
    """The real package, and its torch extension, where a test may damage them."""
    installed = Path(importlib.util.find_spec("horovod").origin).parent
    shutil.copytree(installed, folder / "horovod")
    return next((folder / "horovod" / "torch").glob("mpi_lib_v2*"))


def test_it_gives_versions_for_the_usable_and_fixes_for_the_rest():
    backends = listed()
    assert backends["horovod"]["versions"]["horovod"] == "0.28.1"
    assert backends["cpu"]["capabilities"]["ranks"]
    assert (backends["xla"]["usable"], backends["xla"]["evidence"]) == (False, "not-run")
    assert "pip install" in backends["xla"]["reason"]


def test_a_horovod_that_cannot_load_gives_cause_fix_and_alternative(tmp_path):
    copy_of_horovod(tmp_path).write_bytes(b"built for some other torch")
    how = {"env": importing_from(tmp_path)}
    (message,) = samestep("train", "--backend", "horovod", status=2, **how).stderr.splitlines()
    assert "python -m samestep.build_horovod" in message and "cpu or cuda" in message
    assert "cannot be loaded (ImportError" in message


def test_an_install_that_crashes_the_interpreter_is_one_row(tmp_path):
    extension = copy_of_horovod(tmp_path)
    extension.write_bytes(extension.read_bytes()[:20_000])  # loading it is a bus error
    backends = listed(env=importing_from(tmp_path))
    assert "crashed" in backends["horovod"]["reason"]
    assert backends["cpu"]["usable"]
