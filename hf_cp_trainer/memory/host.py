"""How much of the host's memory a rank may fill with offloaded tensors."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

RESERVED = 0.14  # of the host's memory, for what the job allocates later: loader workers, batches and checkpoints


class CgroupFiles(NamedTuple):
    """Where one version of Linux's control groups states a group's memory."""

    folder: str
    limit: str
    usage: str
    cache_counters: tuple[str, str]  # in `memory.stat`: the cached files, which are dropped when memory is short


CGROUP_V1 = CgroupFiles(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
CGROUP_V2 = CgroupFiles("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file"))


class HostMemory(NamedTuple):
    """The bytes that the processes of a node have together, and those that they can still take."""

    total: float
    available: float

    @classmethod
    def read(cls, root: Path = Path("/")) -> "HostMemory":
        """Return the machine's memory, within the limits of this process's cgroups, as in Slurm or a container."""
        machine = psutil.virtual_memory()
        limits = [cls(machine.total, machine.available), *_cgroup_limits(root)]
        return cls(min(limit.total for limit in limits), min(limit.available for limit in limits))

    @property
    def room(self) -> float:
        """The bytes that the node's ranks may still pin."""
        return max(0, self.available - RESERVED * self.total)


def _cgroup_limits(root: Path) -> Iterator[HostMemory]:
    """Yield the memory of each group that has a limit, from this process's own up to the root."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = CGROUP_V1 if controllers else CGROUP_V2
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):  # a container may see its own group as the root
            if limit := _read_cgroup(root / files.folder / group, files):
                yield limit


def _read_cgroup(folder: Path, files: CgroupFiles) -> HostMemory | None:
    """Return a group's memory, or `None` if it cannot be read or its limit is `max`."""
    try:
        limit = int((folder / files.limit).read_text())
        usage = int((folder / files.usage).read_text())
    except (OSError, ValueError):
        return None
    statistics = folder / "memory.stat"
    counters = [line.split() for line in statistics.read_text().splitlines()] if statistics.exists() else []
    cached = sum(int(value) for name, value in counters if name in files.cache_counters)
    return HostMemory(limit, limit - usage + cached)
