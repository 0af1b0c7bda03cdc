"""The table of file formats.

To add a format, write one function that opens it, and give it a line in `FORMATS`:

- For arrays, a context manager ``open_x(file, group)`` that yields a `variables.Group`. `contiguous.open_npy`
  is the smallest example.
- For tables, ``open_x(file, options, column_order)``, which returns a `tables.TableFile`.

Decoding, coordinates, joining files, URLs and change detection then work as for the other formats.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class FileFormat(NamedTuple):
    """How to recognise one file format, and the function that opens it.

    Attributes
    ----------
    reader : str
        The function, as "module.name" within this package.
    suffixes : str
        Separated by spaces. They select the data files in a folder, and never decide a file's format.
    signatures : tuple of bytes
        A file has this format if it starts with one of them.
    is_table : bool
        Whether the file holds rows and named columns, as opposed to arrays.
    """

    reader: str
    suffixes: str
    signatures: tuple[bytes, ...] = ()
    is_table: bool = False

    def load_reader(self) -> Callable[..., Any]:
        """Import the reader. Format libraries are slow to import, and most runs need only one."""
        module, _, name = self.reader.partition(".")
        reader: Callable[..., Any] = getattr(import_module(f"{__package__}.{module}"), name)
        return reader

    def matches_name(self, path: str) -> bool:
        return path.lower().endswith(tuple(self.suffixes.split()))


FORMATS = {
    "netcdf3": FileFormat("contiguous.open_netcdf3", ".nc .nc3 .cdf", (b"CDF\x01", b"CDF\x02", b"CDF\x05")),
    "hdf5": FileFormat("hdf5.open_hdf5", ".nc .nc4 .netcdf .h5 .hdf .hdf5 .he5", (HDF5_SIGNATURE,)),
    "npy": FileFormat("contiguous.open_npy", ".npy", (b"\x93NUMPY",)),
    "parquet": FileFormat("parquet.open_parquet", ".parquet .pq", (b"PAR1",), is_table=True),
    "zarr": FileFormat("zarr.open_zarr", ".zarr"),  # any folder
    "text": FileFormat("csv.open_csv", ".csv .tsv .tab", is_table=True),  # any file with no known signature
}
