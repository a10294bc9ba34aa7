"""Real servers on loopback, each in a process of its own."""

import os
import re
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

from support.forking import forking_python


def openenv_python():
    """OpenEnv takes seconds to import. Neither torch nor Espalier has been imported in this one."""
    return forking_python(("openenv.core.env_server", "openenv.cli.__main__", "uvicorn"))


@contextmanager
def running(python, *words, cwd=None, said=None, **variables):
    """Yields the first address that the Python command prints, and its process. `said` gets later lines."""
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    own = {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    command, pipe = [python, *map(str, words)], subprocess.PIPE
    with subprocess.Popen(
        command, stderr=pipe, text=True, cwd=cwd, env=os.environ | own | variables
    ) as process:
        try:
            start = ""
            while not (found := re.search(r"http://127\.0\.0\.1:\d+\S*", start)):
                start += (line := process.stderr.readline())
                assert line, start
            lines = [] if said is None else said
            (reading := threading.Thread(target=lines.extend, args=[process.stderr], daemon=True)).start()
            yield found[0], process
            if said is not None:
                reading.join(10)
        finally:
            process.kill()
            process.wait()


def serving(*words, **variables):
    python = openenv_python() if words[0] == "env" else forking_python()
    return running(python, "-m", "espalier", *words, "--port", 0, **variables)
