"""How much memory this process uses, and how much more it may take."""

import contextlib
import os
import resource
import sys
from pathlib import Path

GB = 10**9


def peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def used_bytes() -> int:
    return _fields("/proc/self/status").get("VmRSS", peak_bytes())


def free_bytes() -> int:
    """The least that the machine, the container and the process's own limits leave."""
    half = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    room = [_fields("/proc/meminfo").get("MemAvailable", half), *_container_room()]
    status = _fields("/proc/self/status")
    for kind, field in ((resource.RLIMIT_DATA, "VmData"), (resource.RLIMIT_AS, "VmSize")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            room.append(limit - status.get(field, 0))
    return max(0, min(room))


def _container_room() -> list[int]:
    """Under each control group that holds this process. Cached files can be dropped, so they are free."""
    room, root = [], Path("/sys/fs/cgroup")
    with contextlib.suppress(OSError):
        own = root / Path("/proc/self/cgroup").read_text().splitlines()[-1].partition(":/")[2]
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):
                used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                room.append(int((folder / "memory.max").read_text()) - int(used.get("anon", 0)))
    with contextlib.suppress(OSError, ValueError):  # the older hierarchy
        room.append(int((root / "memory/memory.limit_in_bytes").read_text()) - used_bytes())
    return room


def _fields(path: str) -> dict[str, int]:
    try:
        lines = Path(path).read_text().splitlines()
    except OSError:
        return {}
    return {line.split(":")[0]: int(line.split()[1]) * 1024 for line in lines if line.endswith(" kB")}
