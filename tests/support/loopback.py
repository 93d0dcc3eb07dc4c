"""Running a program in a network of its own, which has nothing but loopback.

Paddle's store listens on every interface, whatever address it is given, and so may Ray's servers.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def confined(*command):
    """The command, so confined. Its children end with it. Skips the test where that cannot be."""
    import pytest

    prefix = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("this system gives a process no network of its own")
    return [*prefix, sys.executable, "-P", __file__, *command]


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    os.execv(sys.argv[1], sys.argv[1:])
