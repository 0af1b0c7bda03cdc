"""The North Atlantic Oscillation from raw daily files: the index, its pattern, and a global regression map.

Each contender selects the box and the winters, averages them, removes the mean of a base period, finds three
modes weighted by area, fixes the sign, and writes the index and the pattern. With `regress`, it also maps the
slope and correlation of the whole field on the index.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import xarray as xr

import streampca as sp
from benchmarks.race import Race
from benchmarks.workloads import VARIABLE, Workload

FIRST_YEAR, BASE, AZORES = 2001, ("2003", "2012"), {"lat": 38, "lon": -25}
WINTERS = {"months": "DJF", "average": "season"}
SHELL = """
streampca fit "$1/*.nc" -o nao.nc -k 3 --sel lat=20:80 --sel lon=-90:40 --months DJF --average season \
    --base-period 2003:2012 --weights coslat --whiten --memory 512MB
streampca orient nao.nc --mode 1 --positive lat=38,lon=-25
streampca transform nao.nc "$1/*.nc" -o index.csv --append
streampca loadings nao.nc --kind covariance -o pattern.nc
"""
SHELL_MAP = 'streampca regress "$1/*.nc" index.csv --months DJF --average season --memory 512MB -o map.nc'
# CDO is spared the sign. It keeps incomplete winters unless their steps are named.
CDO = """
cdo -b F64 -seltimestep,2/$2 -seasmean -sellonlatbox,-90,40,20,80 -select,season=DJF "$1/*.nc" winters.nc
cdo -sub winters.nc -timmean -selyear,2003/2012 winters.nc anomalies.nc
CDO_WEIGHT_MODE=on cdo eoftime,3 -sub winters.nc -timmean winters.nc values.nc modes.nc
cdo eofcoeff modes.nc anomalies.nc index
cdo outputtab,date,value index00000.nc > index.txt
cdo timcovar anomalies.nc -enlarge,anomalies.nc -div index00000.nc -timstd1 index00000.nc pattern.nc
"""
CDO_MAP = """
cdo -b F64 -seltimestep,2/$2 -seasmean -select,season=DJF "$1/*.nc" field.nc
cdo -enlarge,field.nc -div index00000.nc -timstd1 index00000.nc index.nc
cdo timcovar field.nc index.nc slope.nc
cdo timcor field.nc index.nc correlation.nc
"""


class DailyPressure(Workload):
    """A file for each year of a global grid with no land, as reanalyses have it."""

    def scaled(self, scale):
        steps, lat, lon = self.shape
        return DailyPressure(
            (steps, *(max(19, round(n * scale**0.5)) for n in (lat, lon))), (1,), "years", land=0
        )

    def make(self, folder):
        if not (path := Path(folder) / self.filename).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            steps, lat, lon = self.shape
            coords = {
                "time": pd.date_range(str(FIRST_YEAR), periods=steps),
                "lat": ("lat", np.linspace(90, -90, lat), {"units": "degrees_north"}),
                "lon": ("lon", np.linspace(0, 360, lon, endpoint=False), {"units": "degrees_east"}),
            }
            data = (100 * self.generate() + 72_000).assign_coords(coords).assign_attrs(units="Pa")
            encoding = {
                VARIABLE: {"zlib": True, "complevel": 2, "shuffle": True, "chunksizes": self.full_chunks}
            }
            with tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder) as unfinished:
                (years := Path(unfinished, path.name)).mkdir()
                for year, part in data.groupby("time.year"):
                    part.compute().to_netcdf(years / f"{year}.nc", encoding=encoding)
                years.rename(path)
        return path


def _winters(data):
    """The means of the complete winters, lazily."""
    data = data.sel(time=data.time.dt.season == "DJF")
    winter = (data.time.dt.year + (data.time.dt.month == 12)).rename("winter")
    return data.groupby(winter).mean(dtype=float)[1:-1]


def _box(data):
    return data.sel(lat=slice(80, 20), lon=(data.lon >= 270) | (data.lon <= 40))


def _open(path):
    return xr.open_mfdataset(f"{path}/*.nc")[VARIABLE]


def eigenvalues(path, k):
    winters = _winters(_box(_open(path))).compute()
    weighted = (winters * np.sqrt(np.cos(np.radians(winters.lat)))).values.reshape(len(winters), -1)
    return np.linalg.svd(weighted - weighted.mean(axis=0), compute_uv=False)[:k] ** 2 / (len(winters) - 1)


def ours(regress):
    def contender(job):
        def run():
            sel = {"lat": slice(20, 80), "lon": slice(-90, 40)}
            pca = sp.PCA(**job.options, sel=sel, **WINTERS, base_period=BASE, weights="coslat", whiten=True)
            scores = pca.fit_transform(job.path).compute()
            oriented = pca.orient(1, positive=AZORES)
            index = scores * np.sign(np.nansum(oriented.components_ * pca.components_, axis=1))
            oriented.save(job.scratch / "nao.nc")
            index.to_pandas().to_csv(job.scratch / "index.csv")
            oriented.loadings("covariance").to_netcdf(job.scratch / "pattern.nc")
            if regress:
                sp.regress(job.path, index.sel(mode=1), **WINTERS, memory="512MB", out=job.scratch / "map.nc")
            return oriented

        return run

    return contender


def xeofs(regress):
    def contender(job):
        import xeofs

        def run():
            data = _open(job.path)
            field = _winters(data if regress else _box(data)).compute()  # so that the files are read once
            box = _box(field)
            anomalies = box - box.sel(winter=slice(*map(int, BASE))).mean("winter")
            model = xeofs.single.EOF(job.k, use_coslat=True).fit(anomalies, "winter")
            azores = model.components().sel(lat=AZORES["lat"], lon=AZORES["lon"] % 360, method="nearest")
            index = (
                model.scores() * np.sign(azores).reset_coords(drop=True) / model.explained_variance() ** 0.5
            )
            index.to_pandas().T.to_csv(job.scratch / "index.csv")
            xr.cov(anomalies, index, "winter").drop_attrs().to_netcdf(job.scratch / "pattern.nc")
            if regress:
                first = index.sel(mode=1)
                maps = {
                    "slope": xr.cov(field, first, "winter"),
                    "correlation": xr.corr(field, first, "winter"),
                }
                xr.Dataset(maps).drop_attrs().to_netcdf(job.scratch / "map.nc")
            return SimpleNamespace(explained_variance_=model.explained_variance().values)

        return run

    return contender


def _script(job, lines):
    """Run shell lines in the scratch folder, with the data's path and its number of years as arguments."""
    command = ["sh", "-ec", lines, "sh", job.path, str(len(list(job.path.iterdir()))), sys.executable]
    return lambda: subprocess.run(command, cwd=job.scratch, check=True, capture_output=True) and None


def shell(regress):
    """Our commands, each in a process of its own, and so with its imports."""
    return lambda job: _script(job, (SHELL + SHELL_MAP * regress).replace("streampca ", '"$3" -m streampca '))


def cdo(regress):
    def contender(job):
        if not shutil.which("cdo"):
            raise FileNotFoundError("put cdo on the PATH; conda-forge has it")
        return _script(job, CDO + CDO_MAP * regress)

    return contender


PRESSURE = DailyPressure((7305, 181, 360), (1,), "years", land=0)
RACES = [
    Race(
        f"nao/{name}",
        PRESSURE,
        {"streampca": contender(regress), "xeofs": xeofs(regress), "CDO": cdo(regress)},
        {"n_components": 3},
        reference=eigenvalues,
    )
    for name, contender, regress in (
        ("index", ours, False),
        ("index-and-map", ours, True),
        ("index-from-the-shell", shell, False),
    )
]
