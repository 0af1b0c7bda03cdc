"""The ways in which data reaches streampca, and the data that the grid sends through them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr

from benchmarks import loading
from benchmarks.workloads import Flawed, Workload

TABLE = Workload((100_000, 512), (20_000,))
FIELD = Workload((480, 180, 360), (30,))


def large(gridded):
    return FIELD if gridded else TABLE


def small(flaw):
    return lambda gridded: (
        Flawed((240, 36, 72), (30,), dtype="float64", flaw=flaw)
        if gridded
        else Flawed((10_000, 100), (2500,), dtype="float64", flaw=flaw)
    )


@dataclass(frozen=True)
class Interface:
    """Attributes:
    open: what a user passes, as a function of the workload's path.
    open_scores: the same for a folder that holds scores in every format.
    format: of the workload. What comes from "npy" is held before the timing, and gives results in memory;
        all else is opened inside the timing, and its results are written to Zarr.
    gridded: the data is a wide field with land, not a tall table.
    labelled: the same values as a lazy DataArray, for peers and floors.
    """

    open: Callable
    open_scores: Callable
    format: str = "zarr"
    gridded: bool = False
    labelled: Callable = loading.labelled

    @property
    def held(self):
        return self.format == "npy"

    def workload(self, family):
        workload = replace(family(self.gridded), format=self.format)
        return replace(workload, chunks=(12,)) if self.format == "files" else workload

    def supply(self, opener, path):
        """A function that gives the data, to call inside the timing."""
        if not self.held:
            return lambda: opener(path)
        data = opener(path)
        return lambda: data

    def out(self, job):
        return None if self.held else job.scratch / "result.zarr"

    def lazy_matrix(self, path):
        return loading.lazy_matrix(path, self.labelled)

    def matrix(self, path):
        """What scikit-learn is given."""
        if self.held:
            return self.open(path)
        return loading.tropics_matrix(path) if self.format == "files" else loading.matrix(path)


def write_scores(scores, folder):
    np.save(folder / "scores.npy", scores.values)
    scores.to_zarr(folder / "scores.zarr", consolidated=False)
    for index, half in enumerate(loading.split(scores, len(scores) // 2)):
        half.to_netcdf(folder / f"scores-{index}.nc")


def _dated_frame(path):
    frame = loading.frame(path)
    return frame.set_axis(pd.date_range("2000", periods=len(frame), freq="min", name="time"))


def _zarr_scores(folder):
    return xr.open_zarr(folder / "scores.zarr", consolidated=False)["scores"]


def _netcdf_scores(folder):
    return xr.open_mfdataset(sorted(folder.glob("scores-*.nc")))["scores"].sel(mode=slice(1, None))


PATHS = Interface(str, lambda folder: folder / "scores.zarr")
INTERFACES = {
    "numpy": Interface(loading.matrix, lambda folder: np.load(folder / "scores.npy"), "npy"),
    "memmap": Interface(loading.memmap, lambda folder: loading.memmap(folder / "scores.npy"), "npy"),
    "dataframe": Interface(_dated_frame, lambda folder: pd.DataFrame(np.load(folder / "scores.npy")), "npy"),
    "dask": Interface(loading.lazy_matrix, lambda folder: _zarr_scores(folder).data),
    "open_zarr": Interface(loading.open_zarr, _zarr_scores, gridded=True),
    "open_mfdataset": Interface(loading.tropics, _netcdf_scores, "files", True, loading.labelled_tropics),
    "paths": PATHS,
    "command": PATHS,
    "cluster": PATHS,
}
