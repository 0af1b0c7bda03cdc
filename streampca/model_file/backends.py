"""The stored numbers of a NetCDF file or a Zarr store, undecoded, and whether they can all be there."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from math import prod
from typing import Any

import fsspec
import numpy as np
import psutil

from streampca.locations import Location, Options
from streampca.model_file.seal import check_seal
from streampca.netcdf_lock import netcdf_lock
from streampca.readers.storage import File, wrap_io_errors
from streampca.readers.whole import locate_whole
from streampca.shared_settings import keeping_warning_filters
from streampca.typing import Array

# So little is read quickly whatever it is, and needs no listing of a store.
_FEW_BYTES, _FEW_CHUNKS = 1 << 26, 1000


class Backend:
    """An open file. Variables are named by their paths, such as "group/name"."""

    best_compression: int

    def __init__(self, file: File, root: Any, attrs: dict[str, Any]) -> None:
        self.file, self.root, self.attrs = file, root, attrs
        self._variables: dict[str, Any] = {}

    def names(self) -> list[str]:
        """The variables at the root."""
        raise NotImplementedError

    def stored_size(self) -> tuple[float, float]:
        """The most bytes, and the most chunks, that the file can be holding."""
        raise NotImplementedError

    def count_chunks(self, variable: Any) -> int:
        return 1

    def lacks_chunks(self, name: str) -> bool:
        """Whether a variable of which our writer stored every chunk has lost some."""
        return False

    def variable(self, name: str) -> Any:
        if name not in self._variables:
            with wrap_io_errors(self.file.name):
                try:
                    self._variables[name] = self.root[name]
                except LookupError:
                    self._variables[name] = None
        if self._variables[name] is None:
            raise ValueError(f"it lacks the variable {name!r}")
        return self._variables[name]

    def read(self, name: str) -> Array:
        variable = self.variable(name)
        with wrap_io_errors(self.file.name):
            return np.asarray(variable[...])

    def check_size(self, names: Iterable[str]) -> None:
        """Refuse, before any is read, variables that are larger than the file or the memory could hold."""
        variables = [self.variable(name) for name in names]
        size = sum(prod(each.shape) * (np.dtype(each.dtype).itemsize or 8) for each in variables)
        chunks = sum(map(self.count_chunks, variables))
        if size <= _FEW_BYTES and chunks <= _FEW_CHUNKS:
            return
        with wrap_io_errors(self.file.name):
            stored_bytes, stored_chunks = self.stored_size()
        if size > self.best_compression * stored_bytes or chunks > stored_chunks + _FEW_CHUNKS:
            raise ValueError(f"it declares {size:,} bytes in {chunks:,} chunks, more than it can hold")
        if size > psutil.virtual_memory().total:
            raise ValueError(f"it declares {size:,} bytes, more than this machine's memory")


class _NetCDF(Backend):
    best_compression = 1032  # of deflate, which `nccopy -d` may have applied

    def names(self) -> list[str]:
        return list(self.root.variables)

    def stored_size(self) -> tuple[float, float]:
        return self.file.size, np.inf


class _Zarr(Backend):
    best_compression = 32768  # of Zstandard

    def names(self) -> list[str]:
        with wrap_io_errors(self.file.name):
            arrays = dict(self.root.arrays())
        self._variables |= arrays
        return list(arrays)

    def stored_size(self) -> tuple[float, float]:
        if not self.file.listable:
            return np.inf, 100 * _FEW_CHUNKS
        files = (self.file.fs or fsspec.filesystem("file")).find(self.file.path, detail=True)
        sizes = [info["size"] for path, info in files.items() if not path.endswith("zarr.json")]
        return sum(sizes), len(sizes)

    def count_chunks(self, variable: Any) -> int:
        return prod(
            -(-size // max(step, 1)) for size, step in zip(variable.shape, variable.chunks, strict=True)
        )

    def lacks_chunks(self, name: str) -> bool:
        array = self.variable(name)
        # The others went through zarr's own writer, which leaves out chunks that hold only the fill value.
        ours = array.metadata.chunk_key_encoding.to_dict().get("configuration") == {"separator": "."}
        with wrap_io_errors(self.file.name):
            return bool(ours and self.file.listable and array.nchunks_initialized < array.nchunks)


def _open_zarr(file: File) -> Backend:
    import zarr

    from streampca.readers.zarr_store import open_store

    consolidated = False if file.listable else None
    with wrap_io_errors(file.name):
        # Never Zarr's version 2, whose codecs include pickle.
        root = zarr.open_group(open_store(file), mode="r", zarr_format=3, use_consolidated=consolidated)
        return _Zarr(file, root, dict(root.attrs))


def _open_netcdf(file: File, stack: ExitStack) -> Backend:
    import netCDF4

    with wrap_io_errors(file.name):
        content = file.fs.cat_file(file.path) if file.remote else None
        handle = open(file.path, "rb") if content is None else io.BytesIO(content)  # noqa: SIM115
    with handle:
        check_seal(handle)
    stack.enter_context(netcdf_lock())
    with wrap_io_errors(file.name):
        # The library would take a URL for a server of its own to ask.
        root = stack.enter_context(netCDF4.Dataset("model" if file.remote else file.path, memory=content))
        root.set_auto_maskandscale(False)
        return _NetCDF(file, root, {name: root.getncattr(name) for name in root.ncattrs()})


@contextmanager
def opened(path: Location, storage_options: Options) -> Iterator[Backend]:
    file, kind = locate_whole(path, storage_options)
    with keeping_warning_filters(), ExitStack() as stack:
        yield _open_zarr(file) if kind == "zarr" else _open_netcdf(file, stack)
