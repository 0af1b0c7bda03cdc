"""Reading and writing hold little at a time where the budget is small."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import streampca as sp
from streampca.readers import arrow, parquet


@pytest.mark.parametrize("suffix", ["nc", "npy"])
def test_a_reconstruction_is_written_within_the_budget(tmp_path, suffix):
    random = np.random.default_rng(0)
    pca = sp.PCA(2, memory="16MB").fit(random.normal(size=(20, 400)))
    scores = random.normal(size=(10_000, 2))
    pca.inverse_transform(scores[:2], out=tmp_path / f"first.{suffix}")  # loads the libraries
    tracemalloc.start()
    try:
        pca.inverse_transform(scores, out=tmp_path / f"all.{suffix}")
        assert tracemalloc.get_traced_memory()[1] < 16e6
    finally:
        tracemalloc.stop()


def test_a_row_group_is_decoded_a_few_columns_at_a_time(tmp_path, monkeypatch):
    pytest.importorskip("pyarrow")
    values = np.random.default_rng(0).normal(size=(100, 10))
    pd.DataFrame(values).add_prefix("x").to_parquet(tmp_path / "x.parquet")
    widths, batches = [], parquet.ParquetTable.batches

    def counted(table, group, columns, height):
        widths.append(len(columns))
        return batches(table, group, columns, height)

    monkeypatch.setattr(arrow, "BATCH_BYTES", 3 * values[:, 0].nbytes)
    monkeypatch.setattr(parquet.ParquetTable, "batches", counted)
    np.testing.assert_array_equal(sp.open(tmp_path / "x.parquet")["data"], values)
    assert max(widths) == 3
