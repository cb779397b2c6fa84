"""The compiler that `build_horovod` hands to Horovod, on Horovod's own source."""

import shutil
import sys
import tarfile

import pytest
from packaging.requirements import Requirement

from samestep import build_horovod
from tests.support import ROOT, run


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("horovod")
    flags = ["--no-deps", "--no-build-isolation", "--no-binary", "horovod", "--dest", folder]
    run(sys.executable, "-m", "pip", "download", *flags, build_horovod._RELEASE)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        wanted = (member for member in archive if "/horovod/common/" in member.name)
        archive.extractall(folder, wanted, filter="data")
    return next(folder.glob("*/horovod/common"))


def wrapper_for(torch_version, folder):
    standard = build_horovod._standard_for(torch_version)
    return build_horovod._write_compiler_wrapper(folder, shutil.which("c++"), standard)


@pytest.mark.parametrize(
    ("torch_version", "flags", "year"),
    [
        ("2.4.0+cu121", "-std=gnu++14", 2017),
        ("2.13.0+cpu", "-std=c++11 -std=c++14", 2017),  # as its copy of gloo is compiled
        ("2.14.0a0+git1234", "-std=gnu++14", 2020),
        ("3.0.0", "-std=c++14", 2020),
        ("2.14.0", "-std=c++11", 2011),
    ],
)
def test_only_cpp14_becomes_what_torch_demands(torch_version, flags, year, tmp_path):
    wrapper = wrapper_for(torch_version, tmp_path)
    macros = run(wrapper, *flags.split(), "-dM", "-E", "-x", "c++", "/dev/null").stdout
    assert f"#define __cplusplus {year}" in macros


def test_the_files_that_lack_includes_compile_as_cpp20(source, tmp_path):
    files = [source / "group_table.cc", source / "common.cc"]
    run(wrapper_for("2.14.0", tmp_path), "-std=gnu++14", "-fsyntax-only", *files)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no CUDA toolkit")
def test_the_gpu_kernels_compile(source, tmp_path):
    kernels, compiled = source / "ops" / "cuda" / "cuda_kernels.cu", tmp_path / "kernels.o"
    assert "CMAKE_CUDA_STANDARD 11" in kernels.with_name("CMakeLists.txt").read_text()
    host = ["-ccbin", wrapper_for("2.13.0", tmp_path), "-Xcompiler", "-fPIC"]
    run("nvcc", *host, "-std=c++11", "-arch=sm_80", "-c", kernels, "-o", compiled)
    assert b"batched_memcpy_k" in compiled.read_bytes()


def test_the_extra_holds_what_the_build_needs():
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = project["dependencies"] + project["optional-dependencies"]["horovod"]
    names = {Requirement(text).name for text in listed}
    assert names >= {Requirement(text).name for text in build_horovod._BUILD_NEEDS.split()}
    assert "horovod" not in names  # pip would build it as C++14
