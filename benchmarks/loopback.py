"""
``python -m benchmarks.loopback COMMAND...`` runs a command in a network namespace that has loopback alone (Linux).
Ray's start-up probes cloud metadata addresses and looks for a route to the internet; in there, nothing can leave.
"""

import fcntl
import os
import socket
import struct
import sys

SIOCSIFFLAGS, IFF_UP = 0x8914, 0x1
UNSHARE = ["unshare", "--map-root-user", "--net"]


def is_isolated() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"] and "SB3_CRPN_LOOPBACK" in os.environ


def run_isolated(command: list[str]) -> None:
    """Replace this process with ``command``."""
    environment = dict(
        SB3_CRPN_LOOPBACK="1",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_worker_niceness="0",  # Ray's default starves its workers whenever anything else is running
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system, this makes Ray take 127.0.0.1 as its address
    )
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    os.execvpe(UNSHARE[0], [*UNSHARE, sys.executable, __file__, *command], inherited | environment)


if __name__ == "__main__":
    if not is_isolated():
        os.environ.pop("SB3_CRPN_LOOPBACK", None)
        run_isolated(sys.argv[1:])
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.execvp(sys.argv[1], sys.argv[1:])
