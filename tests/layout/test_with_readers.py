import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca as sp
from streampca.layout import Layout, feature_weights, sample_groups, sample_times, scores_like
from streampca.readers import read
from streampca.writers import write

FILES = {
    "sst_ndjfm_anom.nc": None,
    "A1B_north_america.nc": None,
    "Tstorm.cdf": None,
    "sic_SImon_*.nc": None,
    "b003_TS_200-299.nc": None,
    "daily_surface_cancities_1990-1993.nc": "tas",
    "nemo_split": None,
    "tables/USArrests.csv": None,
}


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
@pytest.mark.parametrize("name", FILES)
def test_real_files_round_trip(shared, name, suffix, tmp_path):
    data = read(str(shared / name), FILES[name])
    sp.PCA(1, missing="drop_features").fit(data).save(model := tmp_path / f"model{suffix}")
    layout = sp.load(model)._fitted.layout
    assert layout.match(data) is None
    write(scores_like(data, np.ones((*data.sample_shape, 2))), tmp_path / f"scores{suffix}")
    scores = read(tmp_path / f"scores{suffix}", feature_dims=["mode"])
    zeros = np.zeros((data.n_samples, layout.n_features), "f4")
    write(layout.fields_like(scores, layout.split(zeros), as_kind=False), tmp_path / f"back{suffix}")
    back = read(tmp_path / f"back{suffix}", feature_dims=layout.feature_dims)
    assert layout.match(back) is None
    assert back.sample_dims == data.sample_dims
    if (times := sample_times(data)) is not None:
        np.testing.assert_array_equal(sample_times(back).values, times.values)


def test_real_grids_give_weights_and_months(shared):
    (path,) = shared.glob("sic_SImon_*.nc")
    with xr.open_dataset(path) as file:
        np.testing.assert_allclose(feature_weights("area", read(path)) ** 2, file.areacello.values.ravel())
        cosine = np.cos(np.deg2rad(file.latitude.values.ravel()))
        np.testing.assert_allclose(feature_weights("coslat", read(path)) ** 2, cosine)
    assert sample_groups(read(shared / "nemo_split"), "month")[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(3),
        pd.Index(["a", "b", "b"], name="state"),
        pd.CategoricalIndex(["a", "b", "b"]),
        pd.date_range("2000", periods=3, tz="Asia/Tokyo"),
        pd.period_range("2000-01", periods=3, freq="M"),
        pd.MultiIndex.from_arrays([[1, 1, 2], ["a", "b", "a"]], names=["run", "site"]),
        pd.MultiIndex.from_arrays([[1, 1, 2], ["a", "b", "a"]]),
    ],
)
@pytest.mark.parametrize(
    "columns",
    [pd.Index(["x", "y"]), pd.Index([7, "y"]), pd.MultiIndex.from_product([["u"], [1, 2]]), pd.RangeIndex(2)],
)
def test_a_dataframe_comes_back_as_it_was(index, columns):
    frame = pd.DataFrame(np.arange(6.0).reshape(3, 2), index, columns)
    data = read(frame)
    scores = scores_like(data, np.ones((3, 1)))
    pd.testing.assert_index_equal(scores.index, index)
    back = Layout.of(data).fields_like(read(scores, feature_dims=["mode"]), [frame.to_numpy()])
    pd.testing.assert_frame_equal(back, frame)


def test_a_dataframe_matches_a_model_of_a_csv(tmp_path):
    frame = pd.DataFrame({"day": pd.date_range("2000-01-31", periods=2), "a": [1.0, 2], "b": [3.0, 5]})
    frame.to_csv(tmp_path / "table.csv", index=False)
    table = read(tmp_path / "table.csv")
    layout = Layout.of(table)
    other = read(frame[["b", "day", "a"]].rename_axis(columns="gauge"), feature_dims=layout.feature_dims)
    assert layout.match(other).tolist() == [1, 0]
    for data in (table, other):
        assert sample_groups(data, "month")[0].tolist() == [0, 1]
