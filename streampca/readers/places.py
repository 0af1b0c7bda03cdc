"""Labels that say where a feature is, or which one it is, and the grid mappings that give them meaning."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca.readers.conventions import Variables, is_horizontal, is_identifier, is_position
from streampca.readers.lazy import SCRATCH_BYTES, Array

# The CF parameters that place a grid. WKT spells one projection in many ways, so it is not compared.
_PARAMETER = re.compile(r"grid_mapping_name|standard_parallel|false_.*|.*(latitude|longitude).*")


def equal_values(ours: Array, theirs: Array) -> Array:
    """Elementwise, with missing labels equal to each other, and text equal to its bytes."""
    if {ours.dtype.kind, theirs.dtype.kind} & set("OST"):
        ours, theirs = (_comparable(side) for side in (ours, theirs))
    return np.asarray((ours == theirs) | (pd.isna(ours) & pd.isna(theirs)))


def _comparable(values: Array) -> Array:
    items = np.where(pd.isna(values), None, values.astype(object)).flat  # type: ignore[call-overload]
    texts = (item.decode(errors="surrogateescape") if isinstance(item, bytes) else item for item in items)
    return np.fromiter(texts, object, values.size).reshape(values.shape)


def all_distinct(values: Array) -> bool:
    present = values[~pd.isna(values)]
    return len(present) > 1 and pd.Index(present, tupleize_cols=False).is_unique


def may_identify(name: Any, label: xr.Variable, samples: Collection[Any]) -> bool:
    """Whether a label that spans both samples and features may be one of the features', repeated."""
    own = [dim for dim in label.dims if dim not in samples]
    if not own or len(own) == label.ndim or not label.size:
        return False
    if is_position(name, label.attrs) or is_identifier(label.attrs):
        return True
    # In a single step, any measurement would pass for constant.
    return len(own) == 1 and (label.dtype.kind in "OSUT" or label.size > label.sizes[own[0]])


def unrepeated(name: Any, label: xr.Variable, samples: Collection[Any]) -> xr.Variable | None:
    """One step of a label that `may_identify` the features; None unless it does so alike in every step."""
    along = [dim for dim in label.dims if dim in samples]
    label = label.to_base_variable().transpose(*along, ...)
    first = label.isel(dict.fromkeys(along, 0)).compute()
    if not (is_position(name, label.attrs) or is_identifier(label.attrs) or all_distinct(first.values)):
        return None
    step = max(1, SCRATCH_BYTES * len(label) // max(1, label.nbytes))
    steps = (label[start : start + step].values for start in range(0, len(label), step))
    return first if all(equal_values(each, first.values).all() for each in steps) else None


def is_grid_mapping(attrs: Mapping[Any, Any]) -> bool:
    return "grid_mapping_name" in attrs or "crs_wkt" in attrs or "spatial_ref" in attrs


def is_map(labels: Variables, dims: Collection[Any]) -> bool:
    """Whether these dimensions run over places, so that the grid mapping is theirs."""
    within = set(dims)
    return any(is_horizontal(dim, {}) for dim in dims if dim not in labels) or any(
        label.dims and within.issuperset(label.dims) and is_horizontal(name, label.attrs)
        for name, label in labels.items()
    )


def differing_parameter(ours: Mapping[Any, Any], theirs: Mapping[Any, Any]) -> str | None:
    """The first parameter in which two grid mappings disagree."""
    for key in ours:
        if key in theirs and _PARAMETER.fullmatch(str(key)):
            one, other = np.ravel(ours[key]), np.ravel(theirs[key])
            if one.dtype.kind in "fiu" and other.dtype.kind in "fiu" and one.shape == other.shape:
                gap = (one - other + 180) % 360 - 180 if "longitude" in key else one - other
                if (np.abs(gap) > 1e-4 + 1e-6 * np.abs(one)).any():
                    return str(key)
            elif key == "grid_mapping_name" and ours[key] != theirs[key]:
                return str(key)
    return None
