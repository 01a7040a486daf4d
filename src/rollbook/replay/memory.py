"""How much memory a replay buffer may take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import jax
import psutil

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def free_bytes() -> int:
    """On the default device. On a CPU, a container's or a cluster job's limit counts too."""
    if stats := jax.devices()[0].memory_stats():
        return int(stats["bytes_limit"] - stats["bytes_in_use"])
    free = [psutil.virtual_memory().available]
    with suppress(OSError):
        for file in _limit_files():
            with suppress(OSError, ValueError):  # "max" is no limit.
                free.append(int(file.read_text()) - psutil.Process().memory_info().rss)
    return int(min(free))


def _limit_files() -> Iterator[Path]:
    """Of this process's cgroup and of those above it. A container sees its own as the root."""
    for line in OWN_CGROUPS.read_text().splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:  # Version 2 has one tree for all of them.
                yield CGROUPS / group / "memory.max"
            elif "memory" in controllers.split(","):
                yield CGROUPS / "memory" / group / "memory.limit_in_bytes"
