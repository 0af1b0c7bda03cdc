"""The winter North Atlantic Oscillation, from raw files to a figure.

Give it a folder of sea-level pressure, such as a reanalysis. Otherwise it makes up forty years of it.
"""

import sys
from pathlib import Path

import numpy as np
import xarray as xr

import streampca as sp


def made_up_pressure(folder):
    """A see-saw between Iceland and the Azores, with a seasonal cycle and smooth noise."""
    random, time = np.random.default_rng(0), xr.date_range("1981", "2020-12", freq="MS")
    lat = xr.DataArray(np.arange(90, -1, -2.5), dims="lat", attrs={"units": "degrees_north"})
    lon = xr.DataArray(np.arange(0, 360, 2.5), dims="lon", attrs={"units": "degrees_east"})

    def centre(north, east):
        return np.exp(-(((lat - north) / 13) ** 2) - (((lon - east + 180) % 360 - 180) / 40) ** 2)

    def weather(size):
        return xr.DataArray(random.normal(0, size, len(time)), {"time": time})

    pressure = 1013 + weather(6) * (0.6 * centre(38, -25) - centre(65, -20))
    pressure += 4 * np.cos(pressure.time.dt.month * np.pi / 6) * centre(50, 100)
    pressure += sum(weather(1.5) * centre(*random.uniform((10, 0), (80, 360))) for _ in range(60))
    pressure = pressure.assign_coords(lat=lat, lon=lon).rename("slp").assign_attrs(units="hPa")
    folder.mkdir(parents=True, exist_ok=True)
    for decade in range(4):
        pressure[120 * decade : 120 * (decade + 1)].to_netcdf(folder / f"{1981 + 10 * decade}.nc")
    return folder


output = Path("nao-output")
output.mkdir(exist_ok=True)
files = sys.argv[1] if len(sys.argv) > 1 else made_up_pressure(output / "slp")

winters = {"months": "DJF", "average": "season"}
box = {"lat": slice(20, 80), "lon": slice(-90, 40)}
nao = sp.PCA(3, sel=box, **winters, base_period=("1991", "2020"), weights="coslat", whiten=True).fit(files)
nao = nao.orient(1, positive={"lat": 38, "lon": -25})  # high pressure over the Azores
nao.save(output / "nao.nc")

scores = nao.transform(files).compute()
index = scores.sel(mode=1)
print(f"The NAO has {nao.explained_variance_ratio_[0]:.0%} of the variance of {len(index)} winters.")
print(f"It was highest in {index.idxmax().dt.year.item()}, and lowest in {index.idxmin().dt.year.item()}.")

regression = sp.regress(files, index, sel={"lon": slice(-130, 80)}, **winters)
print(f"It is significant in {regression['significant'].mean().item():.0%} of the cells.")
sp.plot.summary(nao, scores).savefig(output / "nao.png", dpi=150)
sp.plot.regression(regression).savefig(output / "regression.png", dpi=150)
print(f"The model and its figures are in {output}/.")
