"""Build and install Horovod for the torch in this environment.

Horovod's last release hard-codes C++14, which current torch rejects, and a build
works only with the torch that it was compiled against. Run this again after
every torch upgrade.
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

__all__: list[str] = []

_RELEASE = "horovod==0.28.1"
_BUILD_NEEDS = "setuptools<80 wheel packaging numpy cloudpickle psutil pyyaml cffi"

# Only calls that ask for C++14 change. The wrapper is also nvcc's host compiler, and nvcc fails
# if the C++11 kernels are preprocessed as anything else. The last -std on a command line wins.
# Horovod leaves out some includes that libstdc++ implied before gcc 13.
_WRAPPER = """#!/bin/sh
for flag; do
    case $flag in -std=*++14)
        exec {compiler} "$@" -std=c++{standard} -g0 -O1 \\
            -include cstdint -include stdexcept -include string
    esac
done
exec {compiler} "$@"
"""


def _pip_install(*arguments: str, env: dict[str, str] | None = None) -> None:
    subprocess.run([sys.executable, "-m", "pip", "install", *arguments], env=env, check=True)


def _standard_for(torch_version: str) -> int:
    """The C++ standard that this torch's headers demand."""
    major, minor = map(int, torch_version.split(".")[:2])
    return 20 if (major, minor) >= (2, 14) else 17


def _write_compiler_wrapper(folder: Path, compiler: str, standard: int) -> Path:
    wrapper = folder / "c++"
    wrapper.write_text(_WRAPPER.format(compiler=shlex.quote(compiler), standard=standard))
    wrapper.chmod(0o755)
    return wrapper


def _build_variables(*, nccl: bool, mpi: bool) -> dict[str, str]:
    variables = {
        "HOROVOD_WITH_PYTORCH": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITH_MPI" if mpi else "HOROVOD_WITHOUT_MPI": "1",
        "HOROVOD_WITHOUT_TENSORFLOW": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "HOROVOD_WITHOUT_NVTX": "1",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        "MAKEFLAGS": f"-j{os.cpu_count() or 1}",
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ.get("PATH", ""),
    }
    if nccl:
        variables["HOROVOD_GPU_OPERATIONS"] = "NCCL"
    return variables


def _main() -> int:
    parser = argparse.ArgumentParser("python -m samestep.build_horovod", description=__doc__)
    parser.add_argument("--nccl", action="store_true", help="run GPU collectives on NCCL")
    parser.add_argument("--mpi", action="store_true", help="add the MPI controller to gloo's")
    options = parser.parse_args()

    import torch

    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None:
        parser.error("no C++ compiler was found. Install one (g++), or name it in CXX.")
    if options.nccl and torch.version.cuda is None:
        parser.error("--nccl needs a CUDA build of torch, and this one is CPU-only.")
    if torch.version.cuda and not (shutil.which("nvcc") or os.environ.get("HOROVOD_CUDA_HOME")):
        parser.error(
            f"this torch is built for CUDA {torch.version.cuda}, so Horovod needs that toolkit. "
            "Put its nvcc on PATH, set HOROVOD_CUDA_HOME, or install a CPU build of torch."
        )

    try:
        _pip_install(*_BUILD_NEEDS.split(), *([] if shutil.which("cmake") else ["cmake"]))
        with tempfile.TemporaryDirectory() as folder:
            env = os.environ | _build_variables(nccl=options.nccl, mpi=options.mpi)
            standard = _standard_for(torch.__version__)
            env["CXX"] = str(_write_compiler_wrapper(Path(folder), compiler, standard))
            # A cached wheel may have been built for another torch.
            flags = ["--no-build-isolation", "--no-cache-dir", "--no-deps", "--force-reinstall"]
            _pip_install(*flags, _RELEASE, env=env)
    except subprocess.CalledProcessError:
        print("The Horovod build failed: pip's output above gives the cause.", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(_main())
