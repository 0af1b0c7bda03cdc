"""How an output that streampca wrote is known again."""

from __future__ import annotations

import re

from streampca.errors import InputError
from streampca.locations import Location, Options
from streampca.readers import read_attributes
from streampca.readers.locating import locate
from streampca.readers.parquet_rows import open_file
from streampca.readers.storage import wrap_io_errors

SIGNATURE = "streampca_output"  # a global attribute, or a key in Parquet's metadata
SIGNED = {SIGNATURE: "true"}

# A text table has no place for it, so only the headers of scores and of `monitor` are known.
_HEADER = re.compile(rb"(.*[,\t])?(mode_1([,\t]mode_\d+)*|t2[,\t].*\balarm\b.*)\r\n")
_LONGEST_HEADER = 1 << 21


def is_signed(out: Location, storage_options: Options) -> bool:
    try:
        file, *others = locate([out], storage_options)
        if others or (kind := file.format()) == "npy":
            return False
        with wrap_io_errors(file.name):
            if kind == "parquet":
                with open_file(file) as parquet:
                    return SIGNATURE.encode() in (parquet.schema_arrow.metadata or ())
            if kind == "text":
                with file.open() as handle:
                    return bool(_HEADER.fullmatch(handle.read(_LONGEST_HEADER).partition(b"\n")[0] + b"\n"))
        return SIGNATURE in read_attributes(out, storage_options)
    except InputError:
        return False
