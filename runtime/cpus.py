"""How many processors this process can really keep busy."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cpus(root: Path = Path("/")) -> int:
    """The CPU affinity, capped by the container's quota.

    A fractional quota rounds down: one thread too many gets the whole process throttled.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([allowed or 1, *_quotas(root)]))


def _quotas(root: Path) -> Iterator[int]:
    """The quota of the process's control group and of each above it, in cgroup v2 and v1."""
    memberships = [line.split(":", 2) for line in _read(root / "proc/self/cgroup").splitlines()]
    groups = {"/"} | {path for _, kinds, path in memberships if {"", "cpu"} & {*kinds.split(",")}}
    # In a container the group is often mounted as the root, so only that one exists.
    for group in {above for path in map(PurePosixPath, groups) for above in (path, *path.parents)}:
        for mount in ("", "cpu", "cpu,cpuacct"):
            folder = root / "sys/fs/cgroup" / mount / str(group).lstrip("/")
            version_1 = (_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
            match (_read(folder / "cpu.max") or " ".join(version_1)).split():
                case [quota, period] if quota.isdigit():  # "max" and "-1" mean no limit
                    yield int(quota) // int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
