"""The memory and the cores that a computation may use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

import psutil
from dask.utils import parse_bytes

from streampca.errors import InputError

_BLOCKS_HELD = 6  # by a thread that maps: the input, its decoding, the output, its encoding, and temporaries

# By the type of file system: cgroup v1, then v2.
_LIMIT_FILES = {"cgroup": ("memory.limit_in_bytes",), "cgroup2": ("memory.max", "memory.high")}
_USUAL_MOUNTS = {("cgroup", "/", "/sys/fs/cgroup/memory"), ("cgroup2", "/", "/sys/fs/cgroup")}


@dataclass(frozen=True)
class Resources:
    """What a plan may use, and what it must know of the place where its tasks run.

    Attributes
    ----------
    memory : int
        The bytes by which this process, or each worker of a cluster, may grow.
    cores : int
        The threads that share that memory.
    workers : int
        How many processes have such memory and cores.
    remote : bool
        Whether the tasks run on a cluster.
    shares_memory : bool
        Whether the tasks run in this process, so that they can write into its arrays.
    resumable : bool
        Whether passes are saved in a checkpoint.
    any_scratch : bool
        Whether to plan as if the scratch disk had room for anything.
    """

    memory: int
    cores: int
    workers: int = 1
    remote: bool = False
    shares_memory: bool = True
    resumable: bool = False
    any_scratch: bool = False

    @property
    def own_memory(self) -> int:
        """The budget of this process, which on a cluster is apart from the workers' budgets."""
        return max(self.memory, machine_memory() // 4) if self.remote else self.memory

    def rows_within_budget(self, row_bytes: float) -> int:
        """Count the rows that a thread may work on, at this many bytes each, while it maps a block."""
        return max(1, int(self.memory / (_BLOCKS_HELD * self.cores * max(row_bytes, 1))))


def parse_memory(memory: float | str) -> int:
    """Convert the option `memory` to bytes."""
    with suppress(ValueError, TypeError, OverflowError, AttributeError):
        if not isinstance(memory, bool) and (size := parse_bytes(memory)) > 0:
            return int(size)
    raise InputError(f"memory={memory!r} is not a size: give bytes, or text such as '512MB'")


@cache
def machine_memory() -> int:
    """Return the machine's memory, or the limit of this process's container or job if that is lower."""
    return int(min([psutil.virtual_memory().total, *cgroup_limits()]))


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


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield the memory limit of this process's control group, and of each group above it.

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
