"""Arrays that another library reads lazily: the guards that a path would have had."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from streampca.errors import InputError
from streampca.locations import is_url
from streampca.readers.decoding import float_type
from streampca.readers.lazy import Array, as_lazy, map_blocks
from streampca.readers.member import sample_axis
from streampca.readers.netcdf3 import netcdf3_variables
from streampca.readers.origins import Origins, origins_of
from streampca.readers.request import Request
from streampca.readers.source import Field, Source, is_dask
from streampca.readers.stored import Stored
from streampca.readers.unwritten import FillValue, WrittenOnly

_NETCDF_CACHE = 64 << 20  # bytes of chunks that the NetCDF library may keep for each variable of a file
_TAKE_AS_IT_IS = (
    "open the store with sp.open(path, absent_chunks='missing') to leave that out, "
    "or pass sp.open(data, absent_chunks='fill') to take the values as they are"
)


class Backing:
    """The files and stores behind one lazy array.

    Attributes:
        formats: of the data files among them. A log that a task appends to is no input.
        stores: the Zarr arrays among them, which are still as they were opened, and the h5py datasets.
        through_library: False once our decoders have taken over the reading.
    """

    def __init__(self, array: Any) -> None:
        self.origins: Origins = origins_of(array)
        self.through_library = True
        files = self.origins.files.values()
        self.formats = {file: file.format() for file in files if not file.is_folder}
        for file, kind in list(self.formats.items()):
            if kind == "netcdf3":
                netcdf3_variables(file)  # the library reads a truncated file without complaint
            elif kind == "text" and not file.name.lower().endswith((".csv", ".tsv")):
                del self.formats[file]
        self.stores: list[Any] = []
        if self.origins.zarr_arrays:
            from streampca.readers.zarr_store import from_array

            arrays = self.origins.zarr_arrays.values()
            self.stores = [from_array(each) for each in arrays if each.dtype.kind in "fiub"]
        if self.origins.hdf5_arrays:
            from streampca.readers.hdf5 import H5pyVariable

            arrays = self.origins.hdf5_arrays.values()
            self.stores += [H5pyVariable(each) for each in arrays if each.dtype.kind in "fiub"]

    @property
    def netcdf(self) -> dict[Any, str]:
        return {file: kind for file, kind in self.formats.items() if kind in ("netcdf3", "hdf5")}

    @property
    def own_arrays(self) -> list[Any]:
        return [array for top in self.origins.own_arrays.values() for array in top.walk()]

    @property
    def inputs(self) -> list[Any]:
        own = (each for array in self.own_arrays for each in array.inputs)
        stores = (getattr(store, "files", None) for store in self.stores)
        return [*self.formats, *filter(None, stores), *own]

    def written_only(self, field: Field, request: Request, *, as_stored: bool) -> Field:
        """The field, guarded against lost and unwritten data.

        Args:
            as_stored: whether its values are the store's own, so that the fill value can be seen in them.
        """
        field = replace(field, remote=any(map(is_url, self.origins.paths)))
        choice, array = request.absent_chunks, field.array
        stores = (
            each for each in self.stores if len(each.shape) > 1 and each.what not in self.origins.guarded
        )
        fills = [fill for store in stores if (fill := _fill_value(store, request)) is not None]
        if not as_stored and choice != "fill":
            for fill in fills:
                _refuse_unwritten(fill, request)
            if not fills or not is_dask(array):
                return field
            return replace(field, array=map_blocks(array, _ComputedGuard(fills).confirm, array.dtype))
        for fill in fills:
            if choice == "missing" and fill.n_absent and fill.is_data:
                raise InputError(f"absent_chunks='missing' needs the path or URL of {fill.what}: pass that")
        if fills and is_dask(array):
            dtype = float_type(array.dtype) if choice == "missing" else array.dtype
            array = map_blocks(array, _Guard(fills, choice).apply, dtype, choice)
        elif choice != "fill":
            for fill in fills:
                array = WrittenOnly(as_lazy(array), fill, missing=choice == "missing", aligned=False)
        if not fills or choice is not None:
            return replace(field, array=array)
        return replace(field, array=array, unwritten=fills[-1].value, unguarded=field.array)


@dataclass(frozen=True)
class _Guard:
    """The `absent_chunks` option for Dask blocks. A graph that holds it is not guarded a second time."""

    fills: Sequence[FillValue]
    choice: str | None

    def apply(self, block: Array) -> Array:
        # Of stores with one fill value, the one that lacks most speaks for all.
        ranked = sorted(self.fills, key=lambda fill: fill.n_absent)
        for fill in {fill.value: fill for fill in ranked}.values() if self.choice != "fill" else ():
            block = fill.mask(block) if self.choice == "missing" else fill.refuse(block)
        return block


@dataclass(frozen=True)
class _ComputedGuard:
    """For Dask blocks that may still show the fill value, or may have come to hold it by arithmetic."""

    fills: Sequence[FillValue]

    def confirm(self, block: Array) -> Array:
        for fill in self.fills:
            if fill.unwritten(block) is not None and fill.found_unwritten:
                raise fill.refusal(_TAKE_AS_IT_IS)
        return block


def _fill_value(store: Any, request: Request) -> FillValue | None:
    coding = store.coding(False)
    fill: FillValue | None = store.fill_value(
        Stored.values(store, coding), coding, sample_axis(store.dims, request)
    )
    return fill


def _refuse_unwritten(fill: FillValue, request: Request) -> None:
    """Arithmetic has changed the fill value, so look in the store, where a writer ends at the last chunk."""
    last = tuple(
        slice((n - 1) // step * step, n) for n, step in zip(fill.array.shape, fill.chunks, strict=True)
    )
    if fill.n_absent:
        if request.absent_chunks == "missing" or not fill.is_data:
            raise fill.refusal(_TAKE_AS_IT_IS)
    elif fill.unwritten(fill.array.read(last)) is not None:
        raise fill.refusal(_TAKE_AS_IT_IS)


def with_backing(source: Source, backings: Sequence[Backing], sources: Sequence[Source] = ()) -> Source:
    """The source, knowing what lies behind its arrays and behind the sources that it is made from."""
    if not backings and not sources:
        return source
    paths = (path for backing in backings for path in backing.origins.paths)
    codings = (array.coding for each in backings for array in each.own_arrays if hasattr(array, "coding"))
    known = {"partial" if each.origins.complete else "opaque" for each in backings}
    known |= {each.provenance for each in sources}
    inputs = [*(each.inputs for each in backings), *(each.backing for each in sources)]
    return replace(
        source,
        paths=tuple(dict.fromkeys((*source.paths, *paths))),
        backing=tuple(each for some in inputs for each in some),
        codings=(*source.codings, *codings),
        provenance="opaque" if "opaque" in known else "partial" if "partial" in known else "known",
        file_cache=_NETCDF_CACHE * sum(bool(each.netcdf) and each.through_library for each in backings),
    )
