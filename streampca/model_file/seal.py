"""A checksum of a whole NetCDF4 file, after its end, where HDF5 does not look.

HDF5 may crash or hang on a damaged file, so this is verified before the library sees a byte.
A tool that edits or copies the file drops the seal, and leaves the checksums of the arrays to speak.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import IO

from deflate import crc32

_MARK = b"streampca crc32 "
_LENGTH = len(_MARK) + 8
_BLOCK_BYTES = 1 << 20


def _seal_of(file: IO[bytes], size: int) -> bytes:
    file.seek(0)
    checksum = 0
    for start in range(0, size, _BLOCK_BYTES):
        checksum = crc32(file.read(min(_BLOCK_BYTES, size - start)), checksum)
    return _MARK + b"%08x" % checksum


def _hdf5_size(file: IO[bytes]) -> int:
    """The end-of-file address in the superblock, which moved in its version 2."""
    file.seek(0)
    head = file.read(48)
    start = 40 if head[8:9] == b"\0" else 28
    return int.from_bytes(head[start : start + 8], "little")


def append_seal(path: Path) -> None:
    with path.open("r+b") as file:
        file.write(_seal_of(file, path.stat().st_size))


def check_seal(file: IO[bytes]) -> None:
    size = max(file.seek(0, os.SEEK_END) - _LENGTH, 0)
    file.seek(size)
    found = file.read()
    # Either sign will do, so that damage to the seal does not pass for its absence.
    if (found.startswith(_MARK) or _hdf5_size(file) == size) and found != _seal_of(file, size):
        raise ValueError("its bytes fail their checksum")
