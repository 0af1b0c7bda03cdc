"""An archive lives through random changes, and its model must hold each distinct sample once."""

import itertools
import os
import shutil

import numpy as np
import pandas as pd
import pytest
import reference
import xarray as xr
import zarr

import streampca as sp

SEEDS = int(os.environ.get("STREAMPCA_SEEDS", "2"))
COLUMNS = list("abcdef")
TIMES = pd.date_range("2020", periods=4000, freq="h", name="time")


class Archive:
    """Files, each a list of sample numbers."""

    def __init__(self, folder, suffix, dated, random):
        self.folder, self.suffix, self.dated, self.random = folder, suffix, dated, random
        self.values = (reference.decaying(len(TIMES), 6) + 50).astype(random.choice(["f4", "f8"]))
        self.files, self.used, self.names = {}, 0, itertools.count()
        folder.mkdir()

    def fresh(self):
        count = int(self.random.integers(1, 25))
        self.used += count
        return list(range(self.used - count, self.used))

    def new_path(self):
        return self.folder / f"{self.random.integers(100)}-{next(self.names)}.{self.suffix}"

    def pick(self):
        return list(self.files)[self.random.integers(len(self.files))]

    def labelled(self, rows, values):
        coords = {"time": TIMES[rows]} if self.dated else {}
        return xr.DataArray(values, coords, ("time" if self.dated else "sample", "x"), "v")

    def remove(self, path):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def write(self, path, rows, shift=0):
        """In a random layout, so that every rewrite is a rechunk too."""
        self.remove(path)
        self.files[path], values = rows, self.values[rows] + np.asarray(shift, self.values.dtype)
        chunks = (int(self.random.integers(1, len(rows) + 1)), int(self.random.choice([3, 6])))
        frame = pd.DataFrame(values, TIMES[rows] if self.dated else None, COLUMNS)
        if self.suffix == "npy":
            np.save(path, values)
        elif self.suffix == "csv":
            frame.astype(float).to_csv(path, index=self.dated)
        elif self.suffix == "parquet":
            frame.to_parquet(path, index=self.dated, row_group_size=chunks[0])
        elif self.suffix == "zarr":
            self.labelled(rows, values).to_zarr(path, encoding={"v": {"chunks": chunks}}, consolidated=False)
        else:
            times = {"units": "days since 2000-01-01", "dtype": "f8"}
            encoding = {"v": {"chunksizes": chunks}} | ({"time": times} if self.dated else {})
            self.labelled(rows, values).to_netcdf(path, encoding=encoding)

    def append(self, path, new):
        if self.suffix != "zarr":
            return self.write(path, self.files[path] + new)
        data = self.labelled(new, self.values[new])
        data.to_zarr(path, append_dim=data.dims[0], consolidated=False)
        self.files[path] = self.files[path] + new

    def half_write(self, path, new):
        """Returns the samples that are complete."""
        rows = self.files[path]
        if self.suffix == "zarr":
            data = self.labelled(new, self.values[new])
            (data * np.nan).to_zarr(path, append_dim=data.dims[0], consolidated=False)
            done = len(new) // 2
            zarr.open_array(path / "v", mode="r+")[len(rows) : len(rows) + done] = data.values[:done]
            self.files[path] = rows + new
            return rows + new[:done]
        size = path.stat().st_size
        self.write(path, rows + new)
        if self.suffix != "csv":
            os.truncate(path, path.stat().st_size // 2)
            return rows
        os.truncate(path, self.random.integers(size, path.stat().st_size))
        return (rows + new)[: path.read_bytes().count(b"\n") - 1]

    def through_xarray(self, path):
        if self.suffix == "zarr":
            return xr.open_zarr(path, consolidated=False)
        return xr.load_dataset(path).chunk() if self.suffix == "nc" else sp.open(path)


class Life:
    def __init__(self, folder, suffix, dated, seed):
        self.random = np.random.default_rng(seed)
        self.archive = archive = Archive(folder / "data", suffix, dated, self.random)
        self.path, self.log = folder / f"model.{self.random.choice(['nc', 'zarr'])}", []
        archive.write(
            archive.new_path(), archive.fresh() + archive.fresh() + archive.fresh() + archive.fresh()
        )
        self.model, self.held = sp.PCA(2).fit(list(archive.files)), set(range(archive.used))

    def check(self):
        assert self.model.n_samples_seen_ == len(self.held), self.log
        truth = reference.eigenvalues(self.archive.values[sorted(self.held)].astype(float))
        reference.assert_within(self.model, truth, 1e-6)

    def update(self, path=None, complete=None, **options):
        """With the whole archive, or with one file by its path or through xarray."""
        files, door = self.archive.files, self.random.choice(["all", "all", "one", "xarray"])
        self.log.append(str(door))
        rows = {**files, **({} if complete is None else {path: complete})}
        if path is None or door == "all":
            source, offered = list(files), set().union(*rows.values())
        else:
            source, offered = path if door == "one" else self.archive.through_xarray(path), set(rows[path])
        self.model.update(source, **options)
        assert self.model.report_.added_samples == len(offered - self.held), self.log
        self.held |= offered

    def new_file(self):
        self.archive.write(path := self.archive.new_path(), self.archive.fresh())
        self.update(path)

    def append(self):
        self.archive.append(path := self.archive.pick(), self.archive.fresh())
        self.update(path)

    def rename(self):
        old, new = self.archive.pick(), self.archive.new_path()
        self.archive.files[old.rename(new)] = self.archive.files.pop(old)
        if self.random.random() < 0.5:
            self.archive.append(new, self.archive.fresh())
        self.update(new)

    def copy(self):
        old, new = self.archive.pick(), self.archive.new_path()
        (shutil.copytree if old.is_dir() else shutil.copy)(old, new)
        self.archive.files[new] = self.archive.files[old]
        self.update(new)

    def rechunk(self):
        path = self.archive.pick()
        self.archive.write(path, self.archive.files[path])
        self.update(path)

    def split(self):
        path = self.archive.pick()
        if len(rows := self.archive.files[path]) > 5:
            cut = int(self.random.integers(2, len(rows) - 2))
            self.archive.write(path, rows[:cut])
            self.archive.write(self.archive.new_path(), rows[cut:])
            self.update()

    def delete(self):
        if len(self.archive.files) > 1:
            self.archive.remove(path := self.archive.pick())
            del self.archive.files[path]
            self.update()

    def revise(self):
        rows = self.archive.files[path := self.archive.pick()]
        shift = np.zeros((len(rows), 6))
        shift[self.random.integers(len(rows)), self.random.integers(6)] = 0.01
        self.archive.write(path, rows, shift)
        with pytest.raises(sp.InputError):
            self.model.update(path)
        self.check()
        assert self.model.update(path, revised="keep").report_.revised_samples == 1, self.log
        self.archive.write(path, rows)
        self.update(path)

    def half_write(self):
        path = self.archive.pick()
        complete = self.archive.half_write(path, self.archive.fresh())
        if self.archive.suffix in ("csv", "zarr"):
            self.update(path, complete)
        else:
            with pytest.raises(sp.InputError):
                self.model.update(path)
        self.check()
        self.archive.write(path, self.archive.files[path])
        self.update(path)

    def save_and_load(self):
        self.model.save(self.path)
        self.model = sp.load(self.path)

    def merge(self):
        rows = [row for _ in range(4) for row in self.archive.fresh()]
        self.archive.write(path := self.archive.new_path(), rows)
        self.model, self.held = sp.merge([self.model, sp.PCA(2).fit(path)]), self.held | set(rows)
        with pytest.raises(sp.InputError, match="twice"):
            sp.merge([self.model, sp.PCA(2).fit(self.archive.through_xarray(path))])
        self.update(path)


STEPS = [
    *("new_file", "append", "append", "rename", "copy", "rechunk"),
    *("split", "delete", "revise", "half_write", "save_and_load", "merge"),
]
KINDS = [*itertools.product(["nc", "zarr", "csv", "parquet"], [True, False]), ("npy", False)]


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize(("suffix", "dated"), KINDS)
def test_each_distinct_sample_counts_once(tmp_path, suffix, dated, seed):
    life = Life(tmp_path, suffix, dated, [seed, KINDS.index((suffix, dated))])
    for step in life.random.permutation(STEPS + STEPS[:6]):
        life.log.append(str(step))
        getattr(life, step)()
        life.check()
