"""Separators, and damage that a table file can detect."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import streampca as sp

VALUES = np.random.default_rng(0).normal(size=(30, 3))


@pytest.mark.parametrize("separator", ",;|\t")
@pytest.mark.parametrize("name", ["|v|", "a;b", "x, y", "a|b;c,d"])
def test_a_mark_in_a_name_is_not_the_separator(tmp_path, separator, name):
    pd.DataFrame(VALUES, columns=[name, "b", "c"]).to_csv(tmp_path / "t.csv", sep=separator, index=False)
    data = sp.open(tmp_path / "t.csv")
    assert data.feature.values.tolist() == [name, "b", "c"]
    assert_allclose(data["data"], VALUES)


@pytest.mark.parametrize("header", [None, False, True])
@pytest.mark.parametrize("first_line", ["", "a b c"])
def test_numbers_parted_by_spaces(tmp_path, header, first_line):
    np.savetxt(tmp_path / "t.txt", VALUES, header=first_line, comments="")
    with pytest.raises(sp.InputError, match=r"separator.*sep=r'\\s\+'"):
        sp.open(tmp_path / "t.txt", header=header)
    assert_allclose(sp.open(tmp_path / "t.txt", sep=r"\s+", header=bool(first_line))["data"], VALUES)


@pytest.mark.parametrize("stored", [VALUES[5, 0].tobytes(), b"row 17"])
def test_parquet_page_checksums_are_verified(tmp_path, stored):
    pytest.importorskip("pyarrow")
    path, frame = tmp_path / "t.parquet", pd.DataFrame(VALUES, columns=list("abc"))
    frame["name"] = [f"row {row}" for row in range(30)]
    frame.to_parquet(path, compression=None, write_page_checksum=True, write_statistics=False)
    assert_allclose(sp.open(path)["data"], VALUES)
    path.write_bytes(path.read_bytes().replace(stored, stored[::-1]))
    with pytest.raises(sp.InputError, match=r"t\.parquet.*checksum"):
        sp.PCA(2).fit(path)


@pytest.mark.parametrize("door", ["DataFrame", "t.csv", "t.parquet"])
def test_a_column_of_dates_in_digits_is_no_feature(tmp_path, door):
    frame = pd.DataFrame(VALUES, columns=["a", "time_spent", "day"])
    frame["obs_date"] = pd.date_range("2000-01-20", periods=30).strftime("%Y%m%d").astype(int)
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    data = frame if door == "DataFrame" else tmp_path / door
    with pytest.raises(sp.InputError, match=r"20000120.*dim='obs_date'"):
        sp.PCA(2).fit(data)
    for options in {"dim": "obs_date"}, {"variables": list(frame)[:3]}:
        model = sp.PCA(2, **options).fit(data)
        assert_allclose(model.mean_, VALUES.mean(axis=0))
        assert len(model.transform(data)) == 30
    assert sp.PCA(2, variables=list(frame)).fit(data).n_features_in_ == 4
