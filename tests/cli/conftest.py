import json

import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner

from streampca.cli import main


class Command:
    """Runs `streampca` in this process."""

    def run(self, *arguments):
        words = [str(argument) for argument in arguments]
        return CliRunner().invoke(main, words, prog_name="streampca", catch_exceptions=False)

    def __call__(self, *arguments):
        result = self.run(*arguments)
        assert result.exit_code == 0, result.output
        return result.stdout

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json"), parse_constant=pytest.fail)

    def error(self, *arguments, status=1):
        result = self.run(*arguments)
        assert (result.exit_code, result.stdout) == (status, "")
        (line,) = result.stderr.splitlines()
        assert line.startswith("Error: ")
        return line


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command()


@pytest.fixture
def field(tmp_path):
    """Four years of monthly maps with one land cell, saved as sst.nc."""
    rng = np.random.default_rng(0)
    values = 285 + rng.normal(size=(48, 3, 4)) * np.arange(1, 13).reshape(3, 4)
    values[:, 0, 0] = np.nan
    coords = {
        "time": xr.date_range("2000", periods=48, freq="MS"),
        "lat": ("lat", [-60.0, 0.0, 30.0], {"units": "degrees_north"}),
        "lon": ("lon", [0.0, 90.0, 180.0, 270.0], {"units": "degrees_east"}),
    }
    data = xr.DataArray(values, coords, ("time", "lat", "lon"), "sst", {"units": "K"})
    data.to_netcdf(tmp_path / "sst.nc")
    return data
