"""Gives torch 2.4's Inductor the two savings that later versions make by themselves."""

import shlex
from pathlib import Path

import pytest
import torch

from tests.support import run


@pytest.fixture(scope="package", autouse=True)
def _quicker_compiler():
    with pytest.MonkeyPatch.context() as patch:
        if torch.__version__ < "2.5":
            precompile_the_header()
            patch.setenv("TORCHINDUCTOR_FX_GRAPH_CACHE", "1")  # for the processes that tests start
        yield


def precompile_the_header():
    """Every kernel starts with one header, and GCC reads a HEADER.gch beside it if that fits."""
    from torch._inductor import codecache

    header = codecache.cpp_prefix_path()
    if not (compiled := Path(f"{header}.gch")).exists():
        isa, draft = codecache.pick_vec_isa(), compiled.with_suffix(".draft")
        command = codecache.cpp_compile_command(header, str(draft), vec_isa=isa, compile_only=True)
        run(*shlex.split(command))
        draft.rename(compiled)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
