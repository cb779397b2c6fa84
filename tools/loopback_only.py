"""Run a command in a network namespace that has only loopback: `loopback_only.py COMMAND...`."""

from __future__ import annotations

import fcntl
import os
import socket
import struct
import sys

_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x1  # SIOCSIFFLAGS and IFF_UP


def main(arguments: list[str]) -> None:
    if arguments[0] != "--inside":
        user = [] if os.geteuid() == 0 else ["--map-root-user"]
        os.execvp(
            "unshare", ["unshare", "--net", *user, sys.executable, __file__, "--inside", *arguments]
        )
    with socket.socket() as control:  # what `ip link set lo up` does, without needing iproute2
        fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.execvp(arguments[1], arguments[1:])


if __name__ == "__main__":
    main(sys.argv[1:])
