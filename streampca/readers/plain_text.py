"""Text as plain UTF-8 bytes that can be read by offset.

Compressed text, and text in another encoding, can only be read from its start. It is therefore written out
once, to a scratch file, so that a pass may take its blocks in any order and still be linear in time.
"""

from __future__ import annotations

import codecs
import io
import os
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, TypeAlias

from fsspec.compression import compr
from fsspec.utils import infer_compression

from streampca.errors import InputError
from streampca.readers.filesystem import File, describe, wrap_io_errors
from streampca.readers.scratch import Once, made_temporary_directory

Pieces: TypeAlias = Callable[[], Iterator[str]]
_PIECE_LENGTH = 1 << 20


class _ScratchCopy:
    """Text in Dask's temporary directory, until this object is dropped.

    The file has a name and stays closed, as a process may read more tables than it may have files open.
    """

    def __init__(self, original: File, pieces: Pieces) -> None:
        with _writing(original):
            descriptor, path = tempfile.mkstemp(".csv", "streampca-", made_temporary_directory())
        remove = weakref.finalize(self, _remove, path, os.getpid())
        try:
            with _writing(original), open(descriptor, "w", encoding="utf-8", newline="") as handle:
                handle.writelines(pieces())
        except BaseException:
            remove()
            raise
        self.file = describe(path, None, f"the scratch copy of {original.name}")


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner and os.path.exists(path):  # a forked process leaves it to its parent
        os.remove(path)


@contextmanager
def _writing(original: File) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write the scratch copy of {original.name} ({error.strerror}): point Dask's "
            "`temporary-directory` at a disk with room for it as plain text"
        ) from error


class PlainText:
    """The UTF-8 text of a file: the file itself, or else a scratch copy of what `pieces` yields.

    `pieces` reports a fault in reading as an `InputError`.
    """

    def __init__(self, original: File, pieces: Pieces | None = None) -> None:
        self.original = original
        self.copy = None if pieces is None else Once(partial(_ScratchCopy, original, pieces))

    @property
    def file(self) -> File:
        return self.original if self.copy is None else self.copy().file


def encoding_error(file: File, encoding: str | None) -> InputError:
    """The error for bytes that are not text in the encoding that they were read with."""
    return InputError(
        f"{file.name} is not NetCDF or another known format, nor text in {encoding or 'UTF-8'}: if it is "
        "text, give its encoding, such as sp.open's encoding='cp1252' for Western Windows or "
        "encoding='utf-16' for Excel's Unicode text. Otherwise unpack it, save a workbook as .xlsx, or name "
        "a member of an archive as in zip://a.nc::b.zip"
    )


def _only_member(file: File, handle: IO[bytes]) -> IO[bytes]:
    """The one file in a zip archive. fsspec would take the first of several."""
    archive = zipfile.ZipFile(handle)
    names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX/" not in name]
    if len(names) != 1:
        raise InputError(
            f"{file.name} holds {len(names)} files: name one, or a pattern, as in "
            f"zip://{next(iter(names), '*.csv')}::{file.name}"
        )
    return archive.open(names[0])


def _decoded(file: File, compression: str | None, encoding: str | None) -> Iterator[str]:
    unpack = partial(_only_member, file) if compression == "zip" else partial(compr[compression], mode="rb")
    with wrap_io_errors(file.name), file.open() as handle:
        try:
            with io.TextIOWrapper(unpack(handle), encoding or "utf-8", newline="") as text:
                yield from iter(partial(text.read, _PIECE_LENGTH), "")
        except UnicodeError:
            raise encoding_error(file, encoding) from None
    if compression:  # its last line is whole, or unpacking would have failed
        yield "\n"


def plain_text(file: File, encoding: str | None) -> PlainText:
    """The text of a file, which its suffix may mark as compressed."""
    compression = infer_compression(file.path if file.listable else file.path.partition("?")[0])
    if not compression and codecs.lookup(encoding or "utf-8").name in ("utf-8", "utf-8-sig"):
        return PlainText(file)
    return PlainText(file, partial(_decoded, file, compression, encoding))
