"""An ordinary script, and its port in six lines."""

import difflib
import re
import sys
from pathlib import Path

import pytest

from tests.ported_script import FOLDER, assert_port_follows_the_plain_script, epoch_losses
from tests.support import ROOT

BIN = Path(sys.executable).parent
# These launchers listen on every interface, so they get a network that has only loopback.
ISOLATED = [sys.executable, ROOT / "tools" / "loopback_only.py"]
TORCHRUN = [*ISOLATED, BIN / "torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
HOROVOD_FLAGS = ["-np", 2, "--gloo", "--network-interfaces", "lo", "--disable-cache"]
HOROVODRUN = [*ISOLATED, BIN / "horovodrun", *HOROVOD_FLAGS, sys.executable]

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="network namespaces are Linux's")


def changes_from(script):
    """(lines removed, lines added) for each place where the port differs. Blank ones are free."""
    before, after = (
        [line for line in (FOLDER / name).read_text().splitlines() if line]
        for name in (script, "ported.py")
    )
    edits = difflib.SequenceMatcher(None, before, after).get_opcodes()
    return [(before[a:b], after[c:d]) for kind, a, b, c, d in edits if kind != "equal"]


def test_the_port_adds_removes_or_replaces_at_most_six_lines():
    assert 0 < sum(max(len(old), len(new)) for old, new in changes_from("plain.py")) <= 6


@pytest.mark.parametrize(("place", "script"), [(0, "plain.py"), (1, "plain_horovod.py")])
def test_the_manual_shows_the_real_diff(place, script):
    page = (ROOT / "docs" / "start.md").read_text()
    shown = re.findall(r"```diff\n(.*?)```", page, re.DOTALL)[place].splitlines()
    for side, sign in enumerate("-+"):
        real = [line for change in changes_from(script) for line in change[side]]
        assert [line[1:] for line in shown if line.startswith(sign)] == real


def test_on_the_cpu():
    assert_port_follows_the_plain_script("cpu")


@on_linux
def test_under_torchrun():
    assert_port_follows_the_plain_script("cpu", TORCHRUN, ranks=2, GLOO_SOCKET_IFNAME="lo")


@on_linux
def test_under_horovodrun():
    assert_port_follows_the_plain_script("horovod", HOROVODRUN, ranks=2)


@on_linux
def test_the_horovod_script_that_it_replaces_trains():
    losses = epoch_losses("plain_horovod.py", HOROVODRUN, ranks=2)
    assert losses[-1] < losses[0] / 2
