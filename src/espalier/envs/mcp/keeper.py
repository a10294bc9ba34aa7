"""Runs a server, and ends it and all that it started once the process that wanted it is gone.

The client starts servers in sessions of their own, which would outlive a trainer or a worker that is killed.
This file is a script, so it imports nothing of Espalier.
"""

import os
import signal
import subprocess
import sys
import time


def _keep(owner: int, command: list[str]) -> None:
    print(os.getpid(), file=sys.stderr, flush=True)
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        sys.exit(str(error))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the whole group gets it, and the server may need a moment
    os.close(0)
    os.close(1)
    while server.poll() is None and os.getppid() == owner:
        time.sleep(0.05)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _keep(int(sys.argv[1]), sys.argv[2:])
