"""Every kind of Arrow table gives the float64 answer, and its keys come back beside their scores."""

import pickle
import tracemalloc
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import eigenvalues

import streampca as sp
from streampca.readers import arrow, label_columns, read

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
dd = pytest.importorskip("dask.dataframe")
ds, feather = pytest.importorskip("pyarrow.dataset"), pytest.importorskip("pyarrow.feather")
N = 60
VALUES = np.random.default_rng(0).normal(size=(N, 4)) * [4, 3, 2, 1] + 10
KEYS = {"id": np.arange(N) + 2**60, "url": [f"doc/{i}" for i in range(N)]}
PLAIN = pa.table({**KEYS, **dict(zip("abcd", VALUES.T, strict=True))})
VECTORS = pa.table({**KEYS, "emb": pa.FixedSizeListArray.from_arrays(VALUES.ravel(), 4)})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["loaded", "streamed"])
def either_route(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(label_columns, "LOADED_BYTES", 0)
        monkeypatch.setattr(label_columns, "_BATCH_BYTES", 1000)
        for name, value in {"BATCH_BYTES": 200, "WHOLE_GROUP_BYTES": 400, "HEAD_ROWS": 2}.items():
            monkeypatch.setattr(arrow, name, value)


def assert_scores(found):
    left, lengths, _ = np.linalg.svd(VALUES - VALUES.mean(axis=0), full_matrices=False)
    expected = (left * lengths)[:, :2]
    assert_allclose(found * np.sign(found[0] * expected[0]), expected, atol=1e-9)


def polars(table):
    return pytest.importorskip("polars").from_arrow(table)


def parquet_file(table):
    pq.write_table(table, "in.parquet", row_group_size=25)
    return "in.parquet"


def ipc_file(table, compression):
    feather.write_feather(table, "in.arrow", compression, chunksize=25)
    return "in.arrow"


def ipc_stream(table):
    with pa.ipc.new_stream("in.arrow", table.schema) as writer:
        writer.write_table(table, 7)
    return "in.arrow"


def written_by_polars(table, method):
    getattr(polars(table), method)("in.arrow")
    return "in.arrow"


DOORS = {
    "table": lambda table: pa.concat_tables([table[:7], table[7:]]),
    "batch": lambda table: table.to_batches()[0],
    "pandas": lambda table: table.to_pandas(),
    "pandas of arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": polars,
    "lazy polars": lambda table: polars(table).lazy(),
    "dask": lambda table: dd.read_parquet(parquet_file(table), split_row_groups=True),
    "dataset": lambda table: ds.dataset(parquet_file(table)),
    "ipc dataset": lambda table: ds.dataset(ipc_file(table, "lz4"), format="ipc"),
    "filtered dataset": lambda table: ds.dataset(parquet_file(table)).filter(ds.field("id") > 0),
    "parquet": parquet_file,
    "ipc": lambda table: ipc_file(table, "uncompressed"),
    "feather": lambda table: ipc_file(table, "lz4"),
    "stream": ipc_stream,
    "polars ipc": lambda table: written_by_polars(table, "write_ipc"),
    "polars stream": lambda table: written_by_polars(table, "write_ipc_stream"),
}


@pytest.mark.parametrize("table", [PLAIN, VECTORS], ids=["plain", "vectors"])
@pytest.mark.parametrize("door", DOORS)
def test_every_door(door, table, either_route):
    data = DOORS[door](table)
    pca = sp.PCA(2, labels="id")
    pca.fit_transform(data, out="out.parquet", column="z")
    assert_allclose(pca.explained_variance_, eigenvalues(VALUES)[:2])
    written = pq.read_table("out.parquet")
    assert written.column_names == ["id", "url", "z"]
    assert written.select(["id", "url"]).to_pydict() == table.select(["id", "url"]).to_pydict()
    assert_scores(np.stack(written["z"].to_numpy()))


def test_tables_in_memory_give_their_own_kind_and_are_matched_by_name():
    pca = sp.PCA(4, labels="id").fit(PLAIN)
    for data in PLAIN, polars(PLAIN):
        scores = pca.transform(data.select(["d", "url", "b", "a", "id", "c"]))
        assert type(scores) is type(data)
        assert scores["id"].equals(data["id"])
        assert_scores(np.c_[scores["mode_1"], scores["mode_2"]])
        back = pca.inverse_transform(scores)
        assert type(back) is type(data)
        assert_allclose(back["c"], VALUES[:, 2])
        assert_allclose(pca.inverse_transform(pca.transform(data, column="z"))["c"], VALUES[:, 2])
    assert_allclose(sp.PCA(4, labels="id").fit(iter(PLAIN.to_batches(9))).components_, pca.components_)


def test_set_output_polars():
    pl = pytest.importorskip("polars")
    for data in VALUES, polars(VECTORS), VECTORS.to_pandas():
        scores = sp.PCA(2).set_output(transform="polars").fit_transform(data)
        assert isinstance(scores, pl.DataFrame)
        assert scores.columns == ["pca0", "pca1"]
        assert_scores(scores.to_numpy())


def test_a_dataframe_of_vectors():
    frame = VECTORS.to_pandas().set_axis(np.arange(N) % 7)
    pca = sp.PCA(2).fit(frame)
    reduced = pca.transform(frame, column="emb")
    pd.testing.assert_frame_equal(reduced[["id", "url"]], frame[["id", "url"]])
    assert_scores(np.stack(reduced["emb"]))
    frame = pd.DataFrame({"emb": [None, [1, 2.5], [3, 4]]})
    assert_array_equal(read(frame).fields[0].array[...], [[np.nan, np.nan], [1, 2.5], [3, 4]])
    with pytest.raises(sp.InputError, match="same length"):
        sp.PCA(1).fit(pd.DataFrame({"emb": [[1.0, 2], [3], [4, 5]]}))
    with pytest.raises(sp.InputError, match="variables='emb'"):
        sp.PCA(1).fit(frame.assign(price=0.5))


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_hive_folders(format, either_route):
    keys = {"year": np.repeat([2019, 2020], 30), "zone": ["a/b"] * 20 + ["007"] * 30 + [None] * 10}
    table = pa.table({**keys, "url": KEYS["url"], **{name: PLAIN[name] for name in "abcd"}})
    ds.write_dataset(table, "hive", format=format, partitioning=list(keys), partitioning_flavor="hive")
    for data in "hive", ds.dataset("hive", format=format, partitioning="hive"):
        pca = sp.PCA(2).fit(data)
        assert_allclose(pca.explained_variance_, eigenvalues(VALUES)[:2])
        pca.transform(data, out="out.parquet", overwrite=True)
        written = pd.read_parquet("out.parquet").set_index("url").loc[KEYS["url"]]
        assert written["year"].tolist() == keys["year"].tolist()
        assert [None if pd.isna(zone) else zone for zone in written["zone"]] == keys["zone"]
        assert_scores(written[["mode_1", "mode_2"]].to_numpy())
    assert sp.PCA(2, sel={"year": [2020]}).fit("hive").n_samples_seen_ == 30


def test_one_long_batch_of_an_ipc_file_is_not_read_whole():
    table = pa.table({**KEYS, "emb": pa.FixedSizeListArray.from_arrays(np.ones(N * 1000), 1000)})
    feather.write_feather(table, "in.arrow", "uncompressed")
    assert read("in.arrow").read_buffer == 0
    feather.write_feather(table, "in.arrow", "lz4")
    assert read("in.arrow").read_buffer >= 8 * N * 1000


def test_a_dataset_is_not_overwritten():
    data = ds.dataset(parquet_file(VECTORS))
    with pytest.raises(sp.InputError, match="input"):
        sp.PCA(2).fit_transform(data, out="in.parquet", overwrite=True)


ODD = {
    "text": pa.array([None, "", "_", "=1+1"] * 15),
    "bytes": pa.array([b"ab"] * 59 + [b"\xff"]),
    "long": pa.array([2**60 + 1] * 59 + [None]),
    "flag": pa.array([True, None, False] * 20),
    "kind": pa.array(["x", None, "y"] * 20).dictionary_encode(),
    "price": pa.array([1.5, None] * 30, pa.float32()),
    "exact": pa.array([Decimal("1.10"), None] * 30),
    "tags": pa.array([["a", "b"], None, []] * 20),
    "meta": pa.array([{"page": 2**60 + 1}, {"page": None}] * 30),
    "uuid": pa.array([uuid.UUID(int=i).bytes for i in range(N)], pa.uuid()),
    "nothing": pa.nulls(N, pa.string()),
}


def test_keys_of_every_type_are_untouched(either_route):
    path = parquet_file(pa.table({**ODD, "emb": VECTORS["emb"]}))
    pca = sp.PCA(4, labels=["price", "exact"]).fit(path)
    for out in "out.csv", "out.nc", "out.zarr":
        pca.transform(path, out=out)
    pca.transform(path, out="out.parquet", column="emb")
    written, given = (pq.read_table(file, columns=list(ODD)) for file in ("out.parquet", path))
    assert written.schema.types == given.schema.types
    assert written.to_pydict() == given.to_pydict()
    assert_allclose(pca.inverse_transform("out.parquet"), VALUES)
    text = pd.read_csv("out.csv", dtype=str, keep_default_na=False)
    assert text["text"].tolist() == ["", "", "_", "'=1+1"] * 15
    assert text["flag"].tolist() == ["True", "", "False"] * 20
    assert text["long"].tolist() == [str(2**60 + 1)] * 59 + [""]
    for out in "out.nc", "out.zarr":
        back = xr.load_dataset(out)
        assert back["bytes"].values.tolist() == text["bytes"].tolist() == ["6162"] * 59 + ["ff"]
        assert back["text"].fillna("null").values.tolist() == ["null", "", "_", "=1+1"] * 15
        for name, column in ODD.items():
            assert pd.isna(back[name].values).tolist() == column.is_null().to_pylist(), name


@pytest.mark.parametrize("as_index", [False, True])
def test_a_text_key_as_the_dimension(as_index, either_route):
    frame = PLAIN.drop_columns("id").to_pandas()
    (frame.set_index("url") if as_index else frame).to_parquet("in.parquet")
    pca = sp.PCA(2, dim=None if as_index else "url").fit("in.parquet")
    scores = pickle.loads(pickle.dumps(pca.transform("in.parquet")))
    assert_allclose(scores.sel(url="doc/7"), scores[7])
    for out in "out.parquet", "out.nc", "out.zarr":
        pca.transform("in.parquet", out=out)
        back = pd.read_parquet(out) if out == "out.parquet" else xr.load_dataset(out)
        assert back["url"].values.tolist() == KEYS["url"]


@given(st.lists(st.lists(st.integers(0, N - 1), max_size=20), max_size=5))
def test_streamed_labels_in_any_order(picks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(label_columns, "LOADED_BYTES", 0)
        patch.setattr(label_columns, "_BATCH_BYTES", 500)
        label = read(VECTORS).labels.variables["url"]
    for rows in picks:
        assert label[np.array(rows, int)].values.tolist() == [KEYS["url"][row] for row in rows]


@pytest.mark.parametrize(
    "given, out", [("parquet", "parquet"), ("parquet", "zarr"), ("parquet", "nc"), ("csv", "parquet")]
)
def test_long_keys_are_never_all_in_memory(given, out):
    n, length = 3000, 25_000
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(n, 2)), columns=["a", "b"])
    frame["text"] = [f"w{i}".ljust(length, "x") for i in range(n)]
    path = f"in.{given}"
    frame.to_parquet(path) if given == "parquet" else pytest.importorskip("pyarrow.csv").write_csv(
        pa.table(frame), path
    )
    sp.PCA(1).fit_transform(frame[:9], out=f"imports.{out}")
    tracemalloc.start()
    try:
        sp.PCA(1, dim="text").fit_transform(path, out=f"out.{out}")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < n * length / 2
    if out == "parquet":
        assert pd.read_parquet("out.parquet")["text"].tolist() == frame["text"].tolist()


def test_npy_output():
    pca = sp.PCA(2).fit(path := parquet_file(VECTORS))
    pca.transform(path, out="scores.npy")
    assert_scores(np.load("scores.npy"))
    grid = xr.DataArray(VALUES.reshape(15, 4, 4), dims=("time", "y", "x")).chunk(time=4, x=3)
    sp.PCA(2).fit(grid).anomalies(grid, out="grid.npy")
    assert_allclose(np.load("grid.npy"), grid - grid.mean("time"), atol=1e-12)
    with pytest.raises(sp.InputError, match="holds one array"):
        pca.monitor(path, out="alarms.npy")


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"column": "z"}, r"ends in \.parquet"),
        ({"column": "z", "out": "out.csv"}, r"end it in \.parquet"),
        ({"column": "url", "out": "out.parquet"}, "another name"),
        ({"column": "z", "out": "out.parquet", "append": True}, "leave out `column`"),
        ({"out": "out.npy", "append": True}, "cannot append"),
    ],
)
def test_outputs_that_are_refused(arguments, message):
    pca = sp.PCA(2).fit(path := parquet_file(VECTORS))
    with pytest.raises(sp.InputError, match=message):
        pca.transform(path, **arguments)
