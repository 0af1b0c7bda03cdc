"""Names for the types that pass between packages, and for those that users pass in.

Aliases that mention xarray or pandas are strings, so that importing this module loads neither.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


class SupportsShape(Protocol):
    """An array of another library, such as Dask, SciPy, Zarr, h5py or netCDF4."""

    @property
    def shape(self) -> tuple[Any, ...]: ...


Array: TypeAlias = NDArray[Any]

# A file, folder, glob or URL, and what fsspec needs to reach a URL.
PathLike: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any] | None

# Whatever a model takes as `data`.
DataLike: TypeAlias = (
    "PathLike | Sequence[PathLike] | xr.Dataset | xr.DataArray | pd.DataFrame | ArrayLike | SupportsShape"
)
# The name of a weighting, a file, or a multiplier for each feature.
Weights: TypeAlias = "PathLike | ArrayLike | xr.DataArray | xr.Dataset | Mapping[str, xr.DataArray]"
# How many times each sample occurs.
SampleWeights: TypeAlias = "ArrayLike | xr.DataArray"
# A number of samples, or a duration such as "30D".
Span: TypeAlias = int | float | str | timedelta | np.timedelta64
Seed: TypeAlias = "int | np.random.Generator | np.random.RandomState | None"
# The groups whose means are removed, or the means themselves.
Climatology: TypeAlias = "str | Sequence[str] | xr.DataArray | xr.Dataset"
# A first and a last date, such as ("1991", "2020").
Period: TypeAlias = "Sequence[Any] | slice"
