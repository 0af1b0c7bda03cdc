"""Writing NumPy's .npy format, which holds one array and no labels."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import xarray as xr

from streampca.engine import Executor
from streampca.errors import InputError
from streampca.readers.source import format_names
from streampca.writers.encoding import Result, data_variables
from streampca.writers.tables import ResultTable


def write_npy(result: Result, path: Path, executor: Executor) -> None:
    """Write a result's values in C order, a few rows at a time."""
    if len(variables := data_variables(result)) > 1:
        raise InputError(
            f"a .npy file holds one array, and this result has {format_names(variables)}: "
            "write .nc, .zarr, .parquet or .csv"
        )
    (variable,) = variables.values()
    header = {"descr": variable.dtype.str, "fortran_order": False, "shape": variable.shape}
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for _, (block,) in ResultTable(xr.DataArray(variable)).row_blocks(executor):
            file.write(np.ascontiguousarray(block, variable.dtype).ravel().view(np.uint8).data)
