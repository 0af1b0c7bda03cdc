"""Models that a release saved, with data that a seed gives again to the last bit.

To save the files of a new release, run this module with that release first on the path:

    python tests/released_cases.py VERSION /data

The last argument is a new, neutral folder to work in, as version 1 stores the paths of its inputs.
Files that are there already never change.
"""

import json
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

import streampca as sp

FOLDER = Path(__file__).parent / "models" / "stored"
FITTED, TOTAL = 30, 42


def values(features=6, seed=0):
    """Whole numbers over 64, so that no platform rounds them in its own way."""
    random = np.random.RandomState(seed)  # whose stream NumPy never changes
    signal = random.randint(-40, 40, (TOTAL, 3)) * [5, 3, 1] @ random.randint(-3, 4, (3, features))
    return 280 + (signal + random.randint(-20, 20, (TOTAL, features))) / 64


def grid(seed=0, calendar="standard"):
    time = xr.date_range("2000", periods=TOTAL, freq="MS", calendar=calendar)
    coords = {"time": time, "lat": [-30.0, 45.0], "lon": [0.0, 120.0, 240.0]}
    data = xr.DataArray(values(seed=seed).reshape(-1, 2, 3), coords, name="sst", attrs={"units": "K"})
    data[:, 0, 1] = np.nan
    return data


def write_store(stop):
    if stop == FITTED:
        grid()[:stop].to_zarr("sst.zarr", encoding={"sst": {"chunks": (8, 2, 3)}}, consolidated=False)
    else:
        grid()[FITTED:stop].to_zarr("sst.zarr", append_dim="time", consolidated=False)
    return "sst.zarr"


def write_files(stop, suffix):
    for start in range(0, stop, 6):
        if not (path := Path(f"part-{start:02}{suffix}")).exists():
            rows = slice(start, start + 6)
            grid()[rows].to_netcdf(path) if suffix == ".nc" else np.save(path, values()[rows])
    return f"part-*{suffix}"


class Case(NamedTuple):
    """`first` and `more` write what they read into the current folder."""

    first: Callable[[], Any]
    more: Callable[[Any], Any] | None
    scored: Any
    suffix: str = ".nc"
    state: bool = True


def in_memory(data, first=None, *, by="update", suffix=".nc", **options):
    def part(start, stop):
        return data.isel(time=slice(start, stop)) if isinstance(data, xr.Dataset) else data[start:stop]

    return Case(
        lambda: (first or sp.PCA(2, **options).fit)(part(0, FITTED)),
        by and (lambda model: getattr(model, by)(part(0 if by == "update" else FITTED, TOTAL))),
        data,
        suffix,
    )


def on_disk(write, scored):
    return Case(lambda: sp.PCA(2).fit(write(FITTED)), lambda model: model.update(write(TOTAL)), scored)


def merged(data):
    return sp.merge([sp.PCA(2, detrend=1).fit(data[:14]), sp.PCA(2, detrend=1).fit(data[14:])])


def with_a_constant(weights, state):
    """`standardize` leaves one feature out, and version 1 does not keep its weight beside the others'."""
    data = grid()
    data[:FITTED, 1, 2] = 280
    return in_memory(data, by="update" if state else None, standardize=True, weights=weights)._replace(
        state=state
    )


MIXED_NAMES = ["a", 2, ("c", 3), pd.Timestamp("2001-02-03"), 4.5, "Montréal"]
CASES = {
    "table": in_memory(pd.DataFrame(values(), columns=list("abcdef")), by="partial_fit", standardize=True),
    "mixed-names": in_memory(pd.DataFrame(values(), columns=MIXED_NAMES), by="partial_fit"),
    "variables": in_memory(
        xr.Dataset({"sst": grid(), "wind": grid(1).isel(lon=0, drop=True).assign_attrs(units="m s-1")}),
        standardize="variable",
    ),
    "calendar": in_memory(grid(calendar="360_day"), climatology="season", detrend=1),
    "multiindex": in_memory(grid().stack(cell=["lat", "lon"])),
    "merge": in_memory(grid(), merged),
    "forgetting": in_memory(values(), by="partial_fit", half_life=10),
    "timed-forgetting": in_memory(grid(), half_life="400D", weights=1 + abs(grid().lat) / 15),
    "float32": in_memory(values().astype("f4"), by="partial_fit", solver="covariance", tol=1e-3),
    "qr": in_memory(values(), by="partial_fit", solver="tsqr", detrend=1),
    "wide": in_memory(values(50), by="partial_fit", solver="gram"),
    "shrunk": in_memory(values(), lambda data: sp.PCA(2).fit(data).shrink("oas"), by=None),
    "zarr": in_memory(grid(), suffix=".zarr", climatology="season", whiten=True),
    "constant": with_a_constant(None, state=False),
    "constant-coslat": with_a_constant("coslat", state=False),
    "constant-weighted": with_a_constant(1 + abs(grid().lat) / 15, state=True),
    "store": on_disk(write_store, grid()),
    "netcdf-files": on_disk(lambda stop: write_files(stop, ".nc"), grid()),
    "npy-files": on_disk(lambda stop: write_files(stop, ".npy"), values()),
}


def answers_of(model, case):
    # A trend with no times places only the fitted samples.
    counted = isinstance(case.scored, np.ndarray) and model.detrend
    scores = model.transform(case.scored[:FITTED] if counted else case.scored)
    return {"scores": np.asarray(scores).tolist(), "eigenvalues": model.explained_variance_.tolist()}


def answers_after_more(model, case):
    case.more(model)
    return {"later_eigenvalues": model.explained_variance_.tolist(), "later_samples": model.n_samples_seen_}


def save_all(version, work):
    for name, case in CASES.items():
        stem = FOLDER / f"v{version}-{name}"
        if Path(f"{stem}.json").exists():
            continue
        (work / name).mkdir(parents=True)
        os.chdir(work / name)
        case.first().save(path := f"model{case.suffix}", state=case.state)
        if case.suffix == ".zarr":
            shutil.make_archive(stem, "zip", path)
        else:
            shutil.copy(path, f"{stem}.nc")
        model = sp.load(path)
        answers = answers_of(model, case) | (answers_after_more(model, case) if case.more else {})
        Path(f"{stem}.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    save_all(int(sys.argv[1]), Path(sys.argv[2]))
