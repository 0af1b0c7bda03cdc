"""The table of file formats.

To add a format, write one function that opens it, and give it a line in `FORMATS`:

- For arrays, a context manager ``open_x(file, group)`` that yields a `variables.Group`. `contiguous.open_npy`
  is the smallest example.
- For tables, ``open_x(file, options, column_order)``, which returns a `tables.TableFile`.

Decoding, coordinates, joining files, URLs and change detection then work as for the other formats.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

import xarray as xr

from streampca.errors import require

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
ZIP_SIGNATURE = b"PK\x03\x04"
COMPRESSED_TEXT = tuple(
    f".{table}.{packing}" for table in ("csv", "tsv", "tab") for packing in ("gz", "bz2", "xz", "zip", "zst")
)
HEAD_BYTES = 48  # that tell a format
# The engines of xarray that open nothing which the readers here do not, or that load a file whole.
_OWN_ENGINES = ("netcdf4", "h5netcdf", "scipy", "zarr", "pydap", "store", "streampca")


class FileFormat(NamedTuple):
    """How to recognise one file format, and the function that opens it.

    Attributes
    ----------
    reader : str
        The function, as "module.name" within this package.
    suffixes : str
        Separated by spaces. They select the data files in a folder, and never decide a file's format.
    signature : bytes
        A file has this format if its start matches this regular expression.
    is_table : bool
        Whether the file holds rows and named columns, as opposed to arrays.
    needs : tuple of str
        The format's name, the optional package that reads it, and the extra that installs that.
    """

    reader: str
    suffixes: str
    signature: bytes = b""
    is_table: bool = False
    needs: tuple[str, str, str] | None = None

    def load_reader(self) -> Callable[..., Any]:
        """Import the reader. Format libraries are slow to import, and most runs need only one."""
        if self.needs:
            title, package, extra = self.needs
            try:
                require(package, extra)
            except ImportError as error:
                raise ImportError(f"the data is {title}, and {error}") from error
        module, _, name = self.reader.partition(".")
        reader: Callable[..., Any] = getattr(import_module(f"{__package__}.{module}"), name)
        return reader

    def matches_name(self, path: str) -> bool:
        return path.lower().endswith(tuple(self.suffixes.split()))


FORMATS = {
    "netcdf3": FileFormat("contiguous.open_netcdf3", ".nc .nc3 .cdf", b"CDF[\x01\x02\x05]"),
    "hdf5": FileFormat("hdf5.open_hdf5", ".nc .nc4 .netcdf .h5 .hdf .hdf5 .he5 .h5ad", HDF5_SIGNATURE),
    "npy": FileFormat("contiguous.open_npy", ".npy", b"\x93NUMPY"),
    "npz": FileFormat("npz.open_npz", ".npz", ZIP_SIGNATURE + rb".{26}(indices|row|coords|offsets)\.npy"),
    "parquet": FileFormat("parquet.open_parquet", ".parquet .pq", b"PAR1", is_table=True),
    "excel": FileFormat(
        "excel.open_excel",
        ".xlsx .xlsm",
        ZIP_SIGNATURE + rb".{26}(\[Content_Types\]|_rels/|docProps/|xl/)",
        is_table=True,
        needs=("an Excel workbook", "openpyxl", "excel"),
    ),
    "ipc": FileFormat(
        "ipc.open_ipc", ".arrow .arrows .feather .ipc", b"ARROW1|\xff{4}...\0.\0{3}", is_table=True
    ),
    "grib": FileFormat(
        "grib.open_grib", ".grib .grib2 .grb .grb2", b"GRIB...[\x01\x02]", needs=("GRIB", "cfgrib", "grib")
    ),
    "raster": FileFormat(
        "raster.open_raster", ".tif .tiff", b"II[*+]\0|MM\0[*+]", needs=("GeoTIFF", "rioxarray", "geotiff")
    ),
    "engine": FileFormat("engines.open_with_engine", ""),  # any file that another xarray engine claims
    "zarr": FileFormat("zarr.open_zarr", ".zarr"),  # any folder
    "text": FileFormat("csv.open_csv", ".csv .tsv .tab", is_table=True),  # any file with no known signature
}


def format_of_head(head: bytes) -> str | None:
    """The format whose signature a file starts with."""
    signed = ((name, known.signature) for name, known in FORMATS.items() if known.signature)
    return next((name for name, signature in signed if re.match(signature, head, re.DOTALL)), None)


def engine_for(path: str) -> str | None:
    """The installed xarray engine that claims a local file. This imports them all, which is slow."""
    for name, engine in xr.backends.list_engines().items():
        with suppress(Exception):  # one faulty plugin must not keep the others from being asked
            if name not in _OWN_ENGINES and engine.guess_can_open(path):
                return name
    return None


def format_by_engine(path: str, head: bytes) -> str | None:
    """The format of a local file that has no known signature, if an engine opens it."""
    if (engine := engine_for(path)) in (None, "cfgrib"):
        return engine and "grib"
    kind = "raster" if engine == "rasterio" else "engine"
    if b"\0" in head:
        return kind
    # Engines go by the suffix, and a table may well be named .asc.
    with (
        suppress(Exception),
        xr.open_dataset(path, engine=engine, decode_cf=None if kind == "raster" else False),
    ):
        return kind
    return None
