"""Names, attributes and labels in forms that NetCDF and Zarr can hold."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import cftime
import numpy as np
import pandas as pd
from numpy.typing import NDArray


def legal_names(names: Iterable[Hashable], reserved: str = "(?!)", longest: int = 120) -> dict[Any, str]:
    """A distinct, legal name for each, cut to about `longest` bytes. Any that match `reserved` move aside."""
    legal: dict[Any, str] = {}
    taken: set[str] = set()
    wanted = {}
    for name in names:
        text = re.sub(r"[^\w.@+-]", "_", unicodedata.normalize("NFC", str(name)))
        wanted[name] = text.encode()[:longest].decode(errors="ignore")
    for name in sorted(wanted, key=lambda name: wanted[name] != name):
        stem = wanted[name]
        if not re.match(r"(?!__)\w", stem) or re.match(reserved, stem):
            stem = f"data_{stem}"
        candidate, count = stem, 1
        while candidate in taken:
            count += 1
            candidate = f"{stem}_{count}"
        taken.add(candidate)
        legal[name] = candidate
    return legal


def plain(value: Any) -> Any:
    """A value made of what JSON has."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "mM":
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if value is None or isinstance(value, str | int | float) else str(value)


def legal_attrs(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """Numbers and text stay as they are; anything else becomes text. Names with a leading _ are reserved."""
    kept = {}
    for key, value in attrs.items():
        if value is not None and re.fullmatch(r"[^\W_][^/\x00-\x1f]*(?<! )", str(key)):
            simple = plain(value)
            items = simple if isinstance(simple, list) else [simple]
            numeric = items and all(type(item) in (int, float) for item in items)
            words = items and all(type(item) is str for item in items)
            kept[str(key)] = value if numeric else simple if words else str(simple)
    return kept


def _spells_text(value: bytes) -> bool:
    return value.decode(errors="surrogateescape").isprintable()


def as_text(values: NDArray[Any]) -> NDArray[np.object_]:
    """Each label as a string, with "" for a missing one. Bytes that are not text are given in hexadecimal."""
    binary = not all(_spells_text(value) for value in values.flat if isinstance(value, bytes))
    text = [
        value.hex() if binary and isinstance(value, bytes) else str(plain(value)) for value in values.flat
    ]
    return np.where(pd.isna(values), "", np.array(text, dtype=object).reshape(values.shape))


def is_text(values: NDArray[Any]) -> bool:
    return bool(pd.api.types.infer_dtype(values.ravel(), skipna=False) == "string")


def typed(values: NDArray[Any]) -> Any:
    """Objects that are all whole numbers, flags or floats, as a flat nullable pandas array; else None."""
    kind = pd.api.types.infer_dtype(values.ravel(), skipna=True) if values.dtype == object else ""
    for dtype in {"integer": ("Int64", "UInt64"), "boolean": ("boolean",), "floating": ("Float64",)}.get(
        kind, ()
    ):
        with suppress(TypeError, ValueError, OverflowError):
            return pd.array(np.where(pd.isna(values), np.array(None), values).ravel().tolist(), dtype)
    return None


def legal_values(values: NDArray[Any]) -> NDArray[Any]:
    """Numbers and dates stay as they are; anything else becomes text."""
    if values.dtype == np.float16:
        return values.astype(np.float32)
    if values.dtype.kind in "biufmM" or (values.size and isinstance(values.flat[0], cftime.datetime)):
        return values
    return values.astype(object) if is_text(values) else as_text(values)
