"""Labels come out with the type and values that they came in with, null and binary ones too."""

import datetime as dt
from decimal import Decimal

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from reference import eigenvalues
from writers.results import SUFFIXES

import streampca as sp

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
VALUES = np.random.default_rng(0).normal(size=(4, 3))
BINARY = [b"\x89\xff\x00", None, b"ab\x00", b"\x00\x00\x00"]
LONG = [2**60 + 1, None, -5, 2**60 + 3]
COLUMNS = {
    "binary": pa.array(BINARY),
    "fixed": pa.array(BINARY, pa.binary(3)),
    "text": pa.array([None, "", "NA", "é"]),
    "long": pa.array(LONG),
    "short": pa.array([1, None, 3, 4], pa.int16()),
    "unsigned": pa.array([2**63 + 1, None, 3, 4], pa.uint64()),
    "whole": pa.array([1, 2, 3, 4], pa.int32()),
    "kind": pa.array(["x", None, "y", "x"]).dictionary_encode(),
    "day": pa.array([dt.date(2000, 1, 1), None, dt.date(2000, 1, 3), dt.date(2000, 1, 4)]),
    "zoned": pa.array([None, 0, 3600_000, 7200_000], pa.timestamp("ms", "Asia/Tokyo")),
    "clock": pa.array([dt.time(1), None, dt.time(2), dt.time(3)]),
    "span": pa.array([1, None, 3, 4], pa.duration("ms")),
    "nothing": pa.array([None] * 4, pa.string()),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("as_dim", [False, True])
@pytest.mark.parametrize("name", COLUMNS)
def test_parquet_labels_through_every_format(name, as_dim):
    pq.write_table(pa.table({name: COLUMNS[name], "e": list(VALUES)}), "a.parquet")
    pca = sp.PCA(3, dim=name if as_dim else None).fit("a.parquet")
    assert_allclose(pca.explained_variance_, eigenvalues(VALUES))
    for suffix in SUFFIXES:
        pca.transform("a.parquet", out=f"s{suffix}")
        assert_allclose(pca.inverse_transform(f"s{suffix}"), VALUES)
    written = pq.read_table("s.parquet")[name]
    assert (written.type, written.to_pylist()) == (COLUMNS[name].type, COLUMNS[name].to_pylist())
    for out in "s.nc", "s.zarr":
        for back in xr.load_dataset(out), sp.open(out):
            assert pd.isna(back[name].values).tolist() == COLUMNS[name].is_null().to_pylist()


def test_bytes_and_long_keys_stay_exact_in_formats_that_lack_their_types():
    pq.write_table(pa.table({"sha": BINARY, "id": LONG, "e": list(VALUES)}), "a.parquet")
    pca = sp.PCA(2).fit("a.parquet")
    for out in "s.nc", "s.csv", "s.parquet":
        pca.transform("a.parquet", out=out)
    text = pd.read_csv("s.csv", dtype=str, keep_default_na=False)
    assert [bytes.fromhex(cell) or None for cell in text.sha] == BINARY
    assert [int(cell) if cell else None for cell in text.id] == LONG
    assert pd.read_parquet("s.parquet").id.dropna().tolist() == [key for key in LONG if key]
    with netCDF4.Dataset("s.nc") as file:
        assert file["id"][:].tolist() == LONG
        assert [bytes.fromhex(cell) or None for cell in file["sha"][:]] == BINARY


@pytest.mark.parametrize("as_index", [False, True])
@pytest.mark.parametrize(
    "label",
    [
        pd.Series(BINARY),
        pd.Series(LONG, dtype="Int64"),
        pd.Series([True, None, False, True], dtype="boolean"),
        pd.Series(["a", None, "b", "c"], dtype="string"),
        pd.Series(["b", None, "a", "b"], dtype=pd.CategoricalDtype(["b", "a"], ordered=True)),
        pd.Series([Decimal("1.10"), None, Decimal("2.25"), Decimal("3.00")]),
        pd.Series([dt.date(2000, 1, day) for day in (1, 2, 3, 4)]),
        pd.Series(pd.date_range("2000", periods=4, tz="Asia/Tokyo")),
    ],
)
def test_dataframe_labels_through_every_format(label, as_index):
    frame = pd.DataFrame(VALUES, columns=list("abc")).assign(key=label)
    frame = frame.set_index("key") if as_index else frame
    pca = sp.PCA(3, dim="key").fit(frame)
    if as_index:
        pd.testing.assert_index_equal(pca.transform(frame).index, frame.index)
    for suffix in SUFFIXES:
        pca.transform(frame, out=f"s{suffix}")
        assert_allclose(pca.inverse_transform(f"s{suffix}"), VALUES)
    assert pq.read_table("s.parquet")["key"].to_pylist() == pa.array(label).to_pylist()
    assert pd.isna(xr.load_dataset("s.nc").key.values).tolist() == label.isna().tolist()


@pytest.mark.parametrize("names", [[b"\xff\x01", b"\xfe\x01", b"a"], ["a", None, "c"], ["a", pd.NA, "c"]])
def test_features_with_null_or_binary_names(names):
    data = xr.DataArray(VALUES, {"name": ("x", np.array(names, object))}, ("n", "x"), "v")
    sp.PCA(3).fit(data).save("model.nc")
    pca = sp.load("model.nc")
    for suffix in SUFFIXES:
        pca.inverse_transform(pca.transform(data), out=f"back{suffix}")
    assert_allclose(xr.load_dataset("back.nc").v, VALUES)
    with pytest.raises(sp.InputError, match="'name'"):
        pca.transform(data.isel(x=[1, 0, 2]))


@pytest.mark.parametrize("header", ["id", ""])
@pytest.mark.parametrize("keys", [["007", "010", "5", "6"], [str(key or "") for key in LONG]])
def test_the_keys_of_a_csv(keys, header):
    pd.DataFrame(VALUES, pd.Index(keys, name=header), list("abc")).to_csv("a.csv")
    sp.PCA(2, dim=header or None).fit("a.csv").transform("a.csv", out="s.csv")
    assert pd.read_csv("s.csv", dtype=str, keep_default_na=False).iloc[:, 0].tolist() == keys
