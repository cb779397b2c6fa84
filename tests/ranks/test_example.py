"""examples/train.py under the vendors' own launchers."""

import sys

import pytest

from tests.curves import assert_example_follows_the_cpu
from tests.support import ROOT, env_program

BIN = ROOT / ".envs" / "main" / "bin"
# These launchers listen on every interface, so they get a network that has only loopback.
ISOLATED = [sys.executable, ROOT / "tools" / "loopback_only.py"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="network namespaces are Linux's")


def test_under_torchrun():
    flags = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    launcher = [*ISOLATED, BIN / "torchrun", *flags]
    assert_example_follows_the_cpu("cpu", launcher, env={"GLOO_SOCKET_IFNAME": "lo"})


def test_under_horovodrun():
    flags = ["-np", 2, "--gloo", "--network-interfaces", "lo", "--disable-cache"]
    assert_example_follows_the_cpu(
        "horovod", [*ISOLATED, BIN / "horovodrun", *flags, sys.executable]
    )


@pytest.mark.parametrize("backend", ["cpu", "horovod"])
def test_under_open_mpi(backend):
    flags = ["-np", 2, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    launcher = [*ISOLATED, env_program("openmpi", "mpirun"), *flags, sys.executable]
    assert_example_follows_the_cpu(backend, launcher)


def test_under_mpich_and_a_wrapper_script(cold):
    # MPICH names no job, so the ranks go by the launcher that they descend from.
    wrapper = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable]
    launcher = [*ISOLATED, env_program("mpich", "mpirun"), "-np", 2, *wrapper]
    assert_example_follows_the_cpu("cpu", launcher)
