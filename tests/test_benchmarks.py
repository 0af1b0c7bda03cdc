"""The benchmarks have true references, and their table says what its rows say."""

from dataclasses import replace

import numpy as np
import xarray as xr

from benchmarks import archive, reference, table
from benchmarks.race import Race


def row(race, contender, seconds, error=None, growth=1e6, data="full"):
    return {"race": race, "data": data, "contender": contender} | (
        {"seconds": seconds, "error": error, "growth": growth} if seconds else {"failure": "stopped"}
    )


def tabulated(*rows):
    races = [Race(name, None, {"streampca": None}) for name in sorted({each["race"] for each in rows})]
    return [dict(zip(table.HEADINGS, line, strict=True)) for line in table.lines(races, rows)]


def test_a_line_has_the_fastest_peer_and_the_larger_floor():
    [line] = tabulated(
        row("a", "streampca", 2, 1e-9, growth=600e6),
        row("a", "threads", 0.1, 1e-9),
        row("a", "scikit-learn", 1, 1e-3),
        row("a", "oneDAL", 4, 1e-7),
        row("a", "dask-ml", None),
        row("a", "read only", 0.25),
        row("a", "products only", 0.5),
    )
    assert table.markdown([line.values()]).splitlines()[2] == (
        "| a | 2 | 1e-09 | 600 / 512 OVER | scikit-learn | 1 | 2.00 | no, 1.0e-03 | 0.50 | 0.5 | 4.0 |"
    )


def test_the_worst_comes_first():
    lines = tabulated(
        *(row(race, "streampca", 1) for race in "abcde"),
        row("b", "read only", 0.5),
        row("c", "read only", 0.01),
        row("d", "scikit-learn", 2),
        row("e", "scikit-learn", 0.5),
        row("f", "streampca", None),
    )
    assert [line["race"] for line in lines] == list("fedcba")


def test_later_rows_win_and_other_sizes_are_left_out():
    [line] = tabulated(
        row("a", "streampca", 9),
        row("a", "scikit-learn", 6),
        row("a", "oneDAL", 0.1, data="scaled"),
        row("a", "streampca", 3),
    )
    assert (line["fastest peer"], line["ours / peer"]) == ("scikit-learn", "0.50")


def test_the_reference_is_that_of_an_svd(tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "SLAB", 16)
    for shape in (50, 7), (7, 50):
        values = np.random.default_rng(0).integers(0, 256, shape, "uint8")
        np.save(path := tmp_path / f"{len(values)}.npy", values)
        expected = np.linalg.svdvals(values - values.mean(axis=0))[:3] ** 2 / (len(values) - 1)
        np.testing.assert_allclose(reference.eigenvalues(path, 3), expected, rtol=1e-12)


def test_the_archive_knows_the_eigenvalues_of_its_repeated_steps(tmp_path):
    path = replace(archive.ARCHIVE, shape=(100, 9, 30), rank=20).make(tmp_path)
    data = xr.concat([xr.load_dataarray(file) for file in sorted(path.iterdir())], "time").astype(float)
    months = data.groupby("time.month")
    anomalies = ((months - months.mean()) * np.sqrt(np.cos(np.radians(data.lat)))).values.reshape(100, -1)
    expected = np.linalg.svdvals(anomalies)[:5] ** 2 / 99
    np.testing.assert_allclose(archive.eigenvalues(path, 5), expected, rtol=1e-5)  # xarray unpacks to float32
