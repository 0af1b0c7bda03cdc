"""`streampca update` as cron runs it: killed, doubled, out of disk, and beside a writer."""

import json
import resource
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import reference
from click.testing import CliRunner

import streampca as sp
from streampca.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")
DATA = reference.field()


@pytest.fixture(autouse=True)
def one_thread_in_children(monkeypatch):
    """BLAS threads crawl when tests run side by side."""
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.setenv("DASK_NUM_WORKERS", "1")


# Forking after the imports puts each kill inside the update, and keeps the test quick.
KILLER = """
import os, random, signal, sys, time
import h5py, netCDF4, filelock, streampca as sp, streampca.models.storage, streampca.readers.hdf5
from streampca.cli import main
model, files = sys.argv[1], sys.argv[2:]
def run(count, delay):
    if not (child := os.fork()):
        try:
            main(["update", model, *files[:count], "--json"], standalone_mode=False)
        finally:
            os._exit(0)
    if delay is not None:
        time.sleep(delay)
        os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    assert sp.load(model).n_samples_seen_ % 10 == 0
sp.load(model)
start = time.monotonic()
run(2, None)
whole, _ = time.monotonic() - start, random.seed(0)
for count in range(3, len(files) + 1):
    run(count, whole * random.random())
"""

GROWTH = """
import re, sys, warnings, numpy as np, streampca as sp
warnings.simplefilter("ignore")
def resident(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
rows, features, batches, window = map(int, sys.argv[1:])
random = np.random.default_rng(0)
sp.PCA(2).partial_fit(random.random((2000, 600))).components_
batch, model = np.empty((rows, features)), sp.PCA(10, memory="100MB", window=window or None)
random.random(out=batch)
open("/proc/self/clear_refs", "w").write("5")
before = resident("VmRSS")
for _ in range(batches):
    model.partial_fit(random.random(out=batch))
model.components_
print(resident("VmHWM") - before)
"""


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"sst{number:02}.nc" for number in range(12)]
    for number, path in enumerate(paths):
        DATA[10 * number : 10 * number + 10].to_netcdf(path)
    sp.PCA(3).fit(paths[0]).save(tmp_path / "model.nc")
    return [str(path) for path in paths]


def command(*arguments):
    return [sys.executable, "-m", "streampca", *map(str, arguments)]


def update(model, *inputs):
    return CliRunner().invoke(main, ["update", str(model), *map(str, inputs), "--json"])


def assert_complete(model, *inputs):
    result = update(model, *inputs)
    assert json.loads(result.stdout)["n_samples"] == 120, result.output
    reference.assert_within(sp.load(model), reference.eigenvalues(DATA), 1e-9)


def test_second_run_leaves_the_file_alone(tmp_path, files):
    model = tmp_path / "model.nc"
    assert_complete(model, *files)
    before = model.stat()
    assert_complete(model, *files)
    assert (model.stat().st_ino, model.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_killed_at_random_moments(tmp_path, files):
    model = tmp_path / "model.nc"
    subprocess.run([sys.executable, "-c", KILLER, model, *files], check=True, stdout=subprocess.DEVNULL)
    (tmp_path / ".model.nc.0123456789ab.tmp").touch()
    assert_complete(model, *files)
    assert not list(tmp_path.glob(".*"))


def test_no_room_to_write(tmp_path, files):
    model = tmp_path / "model.nc"
    before, limit = model.read_bytes(), model.stat().st_size // 2
    result = subprocess.run(
        command("update", model, *files),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
    )
    assert result.returncode and b"Traceback" not in result.stderr
    assert model.read_bytes() == before
    assert_complete(model, *files)


def test_two_updates_at_once(tmp_path, files):
    model = tmp_path / "model.nc"
    runs = [
        subprocess.Popen(command("update", model, *some), stdout=subprocess.DEVNULL)
        for some in (files[:5], files[5:])
    ]
    assert [run.wait() for run in runs] == [0, 0]
    reference.assert_within(sp.load(model), reference.eigenvalues(DATA), 1e-9)


@pytest.mark.parametrize("fill", [np.nan, 0.0])
def test_updates_during_appends(tmp_path, fill):
    store, model = tmp_path / "sst.zarr", tmp_path / "model.nc"
    DATA[:15].to_zarr(
        store,
        encoding={"sst": {"chunks": (4, 3, 4), "fill_value": fill, "_FillValue": None}},
        consolidated=False,
    )
    sp.PCA(3).fit(store).save(model)

    def write():
        for start in range(15, 120, 7):
            DATA[start : start + 7].to_zarr(store, append_dim="time", consolidated=False)
            time.sleep(0.02)

    writer = threading.Thread(target=write)
    writer.start()
    while writer.is_alive():
        update(model, store)
    assert_complete(model, store)


def test_merge_command(tmp_path, files):
    sp.PCA(3).fit(files[1:]).save(tmp_path / "rest.nc")
    models = [str(tmp_path / name) for name in ("model.nc", "rest.nc", "all.nc")]
    assert not CliRunner().invoke(main, ["merge", *models[:2], "-o", models[2]]).exit_code
    assert_complete(models[2], *files)
    again = CliRunner().invoke(main, ["merge", *models[1:], "-o", str(tmp_path / "twice.nc")])
    assert again.exit_code and "twice" in again.output


@pytest.mark.parametrize(
    "stream",
    [
        (500, 1000, 8, 0),
        (300, 1480, 8, 0),
        (30, 20_000, 12, 0),
        (1, 20_000, 300, 0),
        (400, 30_000, 2, 0),
        (500, 500, 30, 4800),
    ],
)
def test_stream_stays_inside_its_budget(stream):
    result = subprocess.run(
        [sys.executable, "-c", GROWTH, *map(str, stream)], check=True, capture_output=True
    )
    assert int(result.stdout) <= 100e6
