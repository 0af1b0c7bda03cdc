import csv
import uuid
from contextlib import nullcontext

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from writers.results import SUFFIXES, read_scores, read_table, scores

from streampca.engine import ordered
from streampca.errors import InputError
from streampca.writers import tables, write


@pytest.fixture(scope="module", autouse=True)
def small_windows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ordered, "_WAVE_BYTES", 1)
        patch.setattr(tables, "_BATCH_CELLS", 12)
        yield


@pytest.fixture(scope="module", params=["threads", pytest.param("cluster", marks=pytest.mark.external)])
def scheduler(request):
    with two_workers() if request.param == "cluster" else nullcontext():
        yield


def two_workers():
    return pytest.importorskip("distributed").Client(
        n_workers=2, threads_per_worker=1, dashboard_address=None
    )


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(max_examples=8)
@given(rows=st.lists(st.integers(0, 7), min_size=1, max_size=6).filter(sum), columns=st.integers(0, 3))
def test_any_chunking(suffix, tmp_path_factory, rows, columns):
    path = tmp_path_factory.mktemp("out") / f"scores{suffix}"
    write(scores(sum(rows), (tuple(rows), columns) if columns else None), path)
    np.testing.assert_array_equal(read_scores(path), scores(sum(rows)))
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_input_block_is_computed_once(suffix, scheduler, tmp_path):
    log = tmp_path / "log"
    log.mkdir()

    def read(block):
        (log / uuid.uuid4().hex).touch()
        return block

    base = scores(40, ((3, 17, 4, 16), 3))
    lazy = base.copy(data=base.data.map_blocks(read, meta=np.empty((0, 0), "f4"))).chunk(time=3)
    path = tmp_path / f"out{suffix}"
    write(
        xr.Dataset(
            {
                "scores": lazy,
                "q": (lazy**2).sum("mode"),
                "alarm": lazy[:, 0].drop_vars("mode") > 0,
                "limit": 2.0,
            }
        ),
        path,
    )
    assert len(list(log.iterdir())) == 4
    np.testing.assert_array_equal(read_scores(path), base)
    back = xr.load_dataset(path) if suffix in (".nc", ".zarr") else read_table(path)
    np.testing.assert_allclose(back.q, (base**2).sum("mode"), rtol=1e-6)
    assert back.alarm.dtype == bool
    np.testing.assert_array_equal(back.alarm, base[:, 0] > 0)
    assert (back.limit == 2).all()


@pytest.mark.parametrize("suffix", [".zarr", ".nc"])
@pytest.mark.parametrize("lazy", [False, True])
def test_labels_and_attributes_survive(suffix, lazy, tmp_path):
    data = xr.DataArray(
        np.where(np.eye(3, 2), np.nan, 280.123),
        {
            "time": xr.date_range("2000-02-28", periods=3, calendar="360_day"),
            "city": ["Montréal", "Iqaluit"],
            "lat": ("city", [45.5, 63.7], {"units": "degrees_north"}),
            "crs": ((), 0, {"grid_mapping_name": "latitude_longitude"}),
        },
        ("time", "city"),
        name="tas",
        attrs={"units": "K", "grid_mapping": "crs", "flags": np.array([1, 2])},
    )
    data.encoding = {"dtype": "i2", "scale_factor": 0.1}
    write(data.chunk(time=2) if lazy else data, tmp_path / f"out{suffix}")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / f"out{suffix}").tas, data)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_multiindex_is_written_as_its_levels(suffix, tmp_path):
    times = xr.date_range("2000-02-29", periods=2, calendar="360_day")
    data = scores(2).assign_coords(time=times).expand_dims(member=["a", "b"]).stack(run=("member", "time")).T
    path = tmp_path / f"out{suffix}"
    write(data.chunk(run=3), path)
    back = xr.load_dataset(path) if suffix in (".nc", ".zarr") else read_table(path)
    assert back.member.values.tolist() == ["a", "a", "b", "b"]
    assert [str(time)[:10] for time in back.time.values] == ["2000-02-29", "2000-02-30"] * 2
    np.testing.assert_array_equal(read_scores(path), data)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_table_shapes(suffix, tmp_path):
    def table(result):
        write(result, tmp_path / f"out{suffix}", overwrite=True)
        return read_table(tmp_path / f"out{suffix}")

    members = table(scores(5).expand_dims(member=2).chunk(time=2))
    assert members.columns.tolist() == ["member", "time", "mode_1", "mode_2", "mode_3"]
    assert pd.to_datetime(members.time).tolist() == scores(5).indexes["time"].tolist() * 2
    assert table(scores()[0]).shape == (1, 4)
    assert table(scores()[0].chunk()).shape == (1, 4)
    assert table(scores(0)).shape == (0, 4)
    grid = xr.DataArray(np.arange(60.0).reshape(3, 4, 5), dims=("time", "y", "x"), name="sst")
    pd.testing.assert_frame_equal(table(grid.chunk(time=2, y=3)), grid.to_dataframe().reset_index())
    zoned = pd.date_range("2000", periods=10, tz="Asia/Tokyo")
    assert pd.to_datetime(table(scores().assign_coords(time=zoned)).time).tolist() == zoned.tolist()
    with pytest.raises(InputError, match="columns"):
        table(xr.DataArray(da.zeros((2, 200_000))))


def test_labels_stay_text_in_a_spreadsheet(tmp_path):
    labels = ["=1+1", "+a", "-b", "@c", "d\r=e", "f,g"]
    data = xr.DataArray(-np.ones((6, 1)), {"=name": labels, "column": ["@sum"]})
    write(data, tmp_path / "out.csv")
    with open(tmp_path / "out.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "'@sum"]
    assert rows == [[label, "-1.0"] for label in ("'=1+1", "'+a", "'-b", "'@c", "d\r=e", "f,g")]


@pytest.mark.parametrize("suffix", [".zarr", ".nc", ".csv"])
def test_operands_that_are_already_computed(suffix, scheduler, tmp_path):
    lazy = scores(20, (2, 3))
    shift = da.ones(3, dtype="f4").persist()
    write((lazy.persist() + shift).rename("scores"), tmp_path / f"out{suffix}")
    np.testing.assert_array_equal(read_scores(tmp_path / f"out{suffix}"), scores(20) + 1)
