"""Raw climate data, and its selection and averaging by xarray alone."""

import numpy as np
import xarray as xr
from reference import decaying

BOX = {"lat": slice(20, 80), "lon": slice(-90, 40)}


def pressure(freq="D", years=6, calendar="standard", west=0, curvilinear=False, start="2000"):
    """A global field in float32, with latitudes from north to south and longitudes from `west`."""
    end = f"{int(start[:4]) + years}"
    time = xr.date_range(start, end, freq=freq, calendar=calendar, inclusive="left")
    lat, lon = np.arange(85.0, -90, -20), np.arange(0.0, 360, 30)
    values = 1e5 + 3e3 * decaying(len(time), lat.size * lon.size, rank=8).reshape(-1, lat.size, lon.size)
    data = xr.DataArray(values.astype("f4"), {"time": time, "lat": lat, "lon": lon}, name="slp")
    data = data.assign_coords(lon=(data.lon - west) % 360 + west).sortby("lon").assign_attrs(units="Pa")
    if not curvilinear:
        return data
    lat, lon = (data.lat + 4 * np.sin(np.radians(data.lon))), (data.lon + data.lat / 4).T
    coords = {"time": time, "lat": (("j", "i"), lat.values), "lon": (("j", "i"), lon.values % 360)}
    return xr.DataArray(data.values, coords, ("time", "j", "i"), "slp", data.attrs)


def in_box(data):
    return data.where((data.lat >= 20) & (data.lat <= 80) & ((data.lon + 90) % 360 <= 130), drop=True)


def means(data, freq):
    """Means weighted by the lengths of the steps, and NaN where the data lacks a month of the period."""
    days, monthly = data.time.dt.days_in_month, xr.infer_freq(data.time[:4]) == "MS"
    weights = days if monthly else xr.ones_like(days)
    total = (data.astype(float) * weights).resample(time=freq).sum(skipna=False)
    months = days.resample(time="MS").count().notnull().resample(time=freq).sum()
    return (total / weights.resample(time=freq).sum()).where(months == months.max())


def winters(data):
    seasons = means(data, "QS-DEC")
    return seasons[seasons.time.dt.month == 12].dropna("time", how="all")


def write_years(data, folder):
    """Write a compressed file for each year, with a chunk for each step, and return their paths."""
    folder.mkdir()
    encoding = {data.name: {"zlib": True, "complevel": 1, "chunksizes": (1, *data.shape[1:])}}
    for year, part in data.groupby("time.year"):
        part.to_netcdf(folder / f"{year}.nc", encoding=encoding)
    return sorted(folder.iterdir())
