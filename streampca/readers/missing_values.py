"""The option `missing_values`: numbers that mark a gap in data of any kind, as -1 does in genotypes."""

from __future__ import annotations

from dataclasses import replace
from math import isinf
from typing import Any

from streampca.readers.decoding import Coding, apply_coding
from streampca.readers.source import Field, Source
from streampca.readers.sparse import DecodedSparse, SparseArray

_FLOAT32_ROUNDING = 2e-7


def _masked(array: Any, marker: float, field: Field) -> Any:
    # A marker such as -99.9 or 1e20 may have been rounded to float32, and any marker by unpacking.
    unpacked = field.packed and array.dtype == "float64"
    exact = isinf(marker) or (marker % 1 == 0 and abs(marker) < 2**53 and not unpacked)
    tolerance = 0.0 if exact else _FLOAT32_ROUNDING * abs(marker)
    coding = Coding(array.dtype, repr(field.name), (marker,), tolerance=tolerance)
    # If zeros are missing, the matrix is no longer sparse.
    stays_sparse = isinstance(array, SparseArray) and marker != 0
    return DecodedSparse(array, coding) if stays_sparse else apply_coding(array, coding)


def with_missing_values(source: Source, markers: tuple[float | str, ...] | None) -> Source:
    """The source with NaN in place of these numbers. Words are left to the parser of text files."""
    if markers is None:
        return source
    fields = []
    for field in source.fields:
        array, unchecked = field.array, field.unchecked
        for number in (marker for marker in markers if not isinstance(marker, str)):
            array = _masked(array, number, field)
            unchecked = None if unchecked is None else _masked(unchecked, number, field)
        fields.append(replace(field, array=array, unchecked=unchecked))
    return replace(source, fields=tuple(fields), options={**source.options, "missing_values": markers})
