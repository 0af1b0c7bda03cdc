"""The files of `scipy.sparse.save_npz`, which are zip archives of vectors.

A compressed member can be read only from its start, so each is unpacked to a scratch file on first use.
"""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, NoReturn

import numpy as np
from numpy.lib import format as npy

from streampca.errors import InputError
from streampca.readers.arrays import check_bare_shape, sample_dims_of
from streampca.readers.contiguous import read_npy_header
from streampca.readers.filesystem import File, wrap_io_errors
from streampca.readers.lazy import SCRATCH_BYTES, LazyArray, Region, thread_map
from streampca.readers.scratch import Once, ScratchFile, ScratchVector
from streampca.readers.source import Field, NoSuchVariable, ReadOptions, Source, SourceFile
from streampca.readers.sparse import SparseArray, SparseStack
from streampca.readers.sparse_formats import from_parts
from streampca.readers.variables import bare_dims

_MEMBERS = {"csr": ("indices", "indptr"), "csc": ("indices", "indptr"), "coo": ("row", "col")}


@contextmanager
def _archive(file: File) -> Iterator[zipfile.ZipFile]:
    with wrap_io_errors(file.name), file.open() as handle, zipfile.ZipFile(handle) as archive:
        yield archive


def _unpacked(file: File, name: str, scratch: ScratchFile) -> ScratchVector:
    with _archive(file) as archive, archive.open(name) as member:
        (length,), _, dtype = read_npy_header(member)
        vector, step = scratch.allocate(length, dtype.newbyteorder("=")), SCRATCH_BYTES // dtype.itemsize
        for start in range(0, length, step):
            count = min(step, length - start)
            vector.write(start, np.frombuffer(member.read(count * dtype.itemsize), dtype, count))
    return vector


class _Member(LazyArray):
    """One vector of the archive."""

    portable = False

    def __init__(self, file: File, name: str, member: IO[bytes], scratch: ScratchFile) -> None:
        self.shape, _, stored = read_npy_header(member)
        self.file, self.dtype = file, stored.newbyteorder("=")
        self.vector = Once(partial(_unpacked, file, name, scratch))

    def read_into(self, region: Region, out: Any) -> None:
        self.vector().read_into(region, out)


def _open_matrix(file: File, scratch: ScratchFile) -> SparseArray:
    if file.format() != "npz":
        raise InputError(f"{file.name} is not a sparse .npz file, as the first is: leave it out")
    with _archive(file) as archive:
        if not {"format.npy", "shape.npy"} <= set(archive.namelist()):
            raise InputError(f"{file.name} is not from scipy.sparse.save_npz: load it, and pass one array")
        layout, shape = (npy.read_array(archive.open(f"{name}.npy")) for name in ("format", "shape"))
        if (kind := layout.astype(str).item()) not in _MEMBERS or len(shape) != 2:
            raise InputError(
                f"{file.name} holds a {len(shape)}-D array in {kind.upper()} format, which cannot be read in "
                "parts: pass scipy.sparse.load_npz(path), or save a CSR matrix"
            )
        names = (f"{name}.npy" for name in ("data", *_MEMBERS[kind]))
        parts = [_Member(file, name, archive.open(name), scratch) for name in names]
        return from_parts(kind, parts, shape.tolist(), file.name, scratch)


def open_npz(file: File, group: str | None) -> NoReturn:
    """Refuse a sparse matrix where dense arrays are wanted."""
    raise InputError(f"{file.name} holds a sparse matrix: pass it to streampca with only others of its kind")


def read_npz_files(files: Sequence[File], options: ReadOptions) -> Source:
    """Stack the matrices of some files, whose columns are matched by position."""
    if options.variables not in (None, ("data",)) and options.feature_dims is None:
        raise NoSuchVariable(f"{files[0].name} holds one matrix, which has no name: leave out variables=")
    pieces = thread_map(partial(_open_matrix, scratch=ScratchFile()), files, files[0].remote)
    stack, width = SparseStack(pieces), pieces[0].shape[1]
    check_bare_shape(stack.shape)
    for file, piece in zip(files, pieces, strict=True):
        if piece.shape[1] != width:
            raise InputError(
                f"{file.name} has {piece.shape[1]} columns, but {files[0].name} has {width}: give files that "
                "have the same features"
            )
    field = Field("data", bare_dims(2), stack if pieces[1:] else pieces[0], (1, width))
    dims = sample_dims_of(field.dims, options)
    spans = zip(files, stack.edges, stack.edges[1:], strict=False)
    return Source(
        (field,),
        dims,
        None,
        "path",
        paths=tuple(file.name for file in files),
        files=tuple(SourceFile.of(*span) for span in spans) if dims == field.dims[:1] else (),
    )
