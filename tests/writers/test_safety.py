import os
import stat
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from writers.results import SUFFIXES, failing, read_scores, scores

from streampca.errors import InputError
from streampca.writers import check_output, target, write
from streampca.writers.target import Target, stage


@pytest.mark.parametrize("error", [RuntimeError("unreadable"), KeyboardInterrupt()])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failure_leaves_things_as_they_were(suffix, error, tmp_path):
    path = tmp_path / f"out{suffix}"
    with pytest.raises(type(error)):
        write(failing(error), path)
    assert not list(tmp_path.iterdir())
    write(scores(4), path)
    with pytest.raises(type(error)):
        write(failing(error), path, overwrite=True)
    with pytest.raises(InputError, match="overwrite=True"):
        write(scores(), path)
    np.testing.assert_array_equal(read_scores(path), scores(4))
    write(scores(2), path, overwrite=True)
    np.testing.assert_array_equal(read_scores(path), scores(2))
    assert list(tmp_path.iterdir()) == [path]


def test_a_store_is_replaced_where_paths_cannot_be_swapped(tmp_path, monkeypatch):
    monkeypatch.setattr(target, "_RENAME_EXCHANGE", -1)
    for rows in (4, 2):
        write(scores(rows), tmp_path / "out.zarr", overwrite=True)
    np.testing.assert_array_equal(read_scores(tmp_path / "out.zarr"), scores(2))
    assert len(list(tmp_path.iterdir())) == 1


def test_inputs_are_never_replaced(tmp_path):
    store, file = tmp_path / "in.zarr", tmp_path / "in.nc"
    write(scores(), store)
    write(scores(), file)
    (tmp_path / "link.zarr").symlink_to(store)
    (tmp_path / "hard.nc").hardlink_to(file)
    (store / "pointer.nc").symlink_to(file)
    for out, given, relation in [
        (file, f"file://{file}", "is also"),
        (tmp_path / "link.zarr", store, "is also"),
        (store, tmp_path / "link.zarr", "is also"),
        (tmp_path / "hard.nc", file, "is also"),
        (tmp_path / "link.zarr" / "out.nc", store, "lies inside"),
        (store, store / "scores", "holds"),
        (store, store / "pointer.nc", "holds"),
    ]:
        with pytest.raises(InputError, match=relation):
            check_output(out, overwrite=True, inputs=[given])
    check_output(tmp_path / "in.zarr2.nc", inputs=[store, "s3://bucket/in.zarr"])


def test_other_refusals(tmp_path):
    for name in ("photos.zarr", "photos.nc"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "cat.jpg").touch()
    for name, message in [
        ("photos.zarr", "not a Zarr store"),
        ("photos.nc", "is a folder"),
        ("absent/out.nc", "no folder"),
        ("out.xlsx", "format"),
    ]:
        with pytest.raises(InputError, match=message):
            write(scores(), tmp_path / name, overwrite=True)
    write(scores(), tmp_path / "model", default_format="netcdf")
    assert xr.load_dataset(tmp_path / "model", engine="netcdf4").scores.shape == (10, 3)


def test_an_output_that_appears_meanwhile_is_kept(tmp_path):
    path, lazy = tmp_path / "out.nc", scores(chunks=-1)

    def intrude(block):
        path.write_text("theirs")
        return block

    with pytest.raises(InputError, match="exists"):
        write(lazy.copy(data=lazy.data.map_blocks(intrude, meta=np.empty((0, 0), "f4"))), path)
    assert path.read_text() == "theirs"


def test_staging_keeps_permissions_and_links(tmp_path):
    path, link, usual = tmp_path / "model.nc", tmp_path / "latest.nc", tmp_path / "usual"
    usual.touch()
    with stage(Target.of(path, None)) as temporary:
        temporary.write_text("first")
        assert not list(tmp_path.glob("*.nc"))
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(0o600)
    link.symlink_to(path)
    with stage(Target.of(link, None)) as temporary:
        temporary.write_text("second")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode), link.is_symlink()) == ("second", 0o600, True)


FULL_DISK = """
import resource, sys, numpy as np, xarray as xr
from streampca.writers import write
data = xr.DataArray(np.random.default_rng(0).normal(size=(20_000, 5)), name="scores")
for limit in (100, 200_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    for path in sys.argv[1:]:
        try:
            write(data, path, overwrite=True)
        except OSError:
            print("refused")
"""


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file size")
def test_a_full_disk_is_an_error_and_the_old_output_stays(tmp_path):
    paths = [tmp_path / f"out{suffix}" for suffix in SUFFIXES]
    for path in paths:
        write(scores(), path)
    run = subprocess.run([sys.executable, "-Bc", FULL_DISK, *paths], capture_output=True, text=True)
    assert (run.returncode, run.stdout.split()) == (0, ["refused"] * 2 * len(paths)), run.stderr
    assert sorted(tmp_path.iterdir()) == sorted(paths)
    for path in paths:
        np.testing.assert_array_equal(read_scores(path), scores())


KILLED = """
import os, signal, sys, dask.array as da, numpy as np, xarray as xr
from streampca.writers import write
data = da.ones((4, 3)).map_blocks(lambda block: os.kill(os.getpid(), signal.SIGKILL), meta=np.empty((0, 0)))
write(xr.DataArray(data, name="scores"), sys.argv[1], overwrite=True)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_a_killed_write_leaves_the_old_output_and_nothing_that_a_glob_finds(suffix, tmp_path):
    path = tmp_path / f"out{suffix}"
    write(scores(), path)
    assert subprocess.run([sys.executable, "-c", KILLED, path]).returncode == -9
    np.testing.assert_array_equal(read_scores(path), scores())
    assert len(list(tmp_path.iterdir())) == 2
    assert list(tmp_path.rglob(f"*{suffix}")) == [path]
