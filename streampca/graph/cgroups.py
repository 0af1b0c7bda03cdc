"""The memory limits of this process's control groups, as containers, systemd and SLURM set them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# By the type of file system: cgroup v1, then v2.
_LIMIT_FILES = {"cgroup": ("memory.limit_in_bytes",), "cgroup2": ("memory.max", "memory.high")}
_USUAL_MOUNTS = {("cgroup", "/", "/sys/fs/cgroup/memory"), ("cgroup2", "/", "/sys/fs/cgroup")}


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []


def _own_groups(root: Path) -> dict[str, PurePosixPath]:
    groups = {}
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    return groups


def _mounts(root: Path) -> Iterator[tuple[str, str, str]]:
    """The type of each cgroup mount, the group at its top, and its mount point."""
    for line in _lines(root / "proc/self/mountinfo"):
        mount, _, system = (part.split(" ") for part in line.partition(" - "))
        if system[0] in _LIMIT_FILES:
            yield system[0], mount[3], mount[4]


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """Every limit from this process's own group up to the top one. All of them bind.

    Parameters
    ----------
    root : Path
        The folder that holds `proc` and `sys`.
    """
    groups = _own_groups(root)
    for kind, top, point in _USUAL_MOUNTS.union(_mounts(root)):
        own = groups.get(kind, PurePosixPath(top))
        # A container may be shown only the part of the tree below its own group.
        inner = own.relative_to(top) if own.is_relative_to(top) else PurePosixPath()
        for group in (inner, *inner.parents):
            for name in _LIMIT_FILES[kind]:
                lines = _lines(root / point.lstrip("/") / group / name)
                yield from (int(line) for line in lines if line.isdigit())
