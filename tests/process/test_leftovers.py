"""What a process leaves behind when it is hung up or killed."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager

import dask
import numpy as np
import pytest
import xarray as xr

import streampca as sp

# Holds a scratch folder, and the chunks that a transform has put aside, until its input ends.
HOLDER = """
import sys
import dask.array as da, numpy as np
import streampca as sp
from streampca.engine.spill import scratch_folder

def wait(scores):
    print(flush=True)
    sys.stdin.read()
    return scores

data = np.random.default_rng(0).normal(size=(2000, 60))
model = sp.ProbabilisticPCA(2).fit(data).set_params(memory="1MB")
with scratch_folder() as folder:
    (folder / "tiles").write_text("values")
    scores = model.transform(da.from_array(data, (-1, 5)))
    scores.map_blocks(wait, meta=data[:0]).compute(scheduler="sync")
    assert (folder / "tiles").exists()
"""

# Stops the command when its scratch folder is full. A second hangup arrives during the clean-up.
HANGUP = """
import signal, sys
from streampca.cli import main

def hook(event, arguments):
    if event == "open" and "streampca-" in str(arguments[0]) and arguments[1] == "r" and not seen:
        seen.append(event)
        signal.raise_signal(signal.SIGHUP)
    if event == "shutil.rmtree":
        signal.raise_signal(signal.SIGHUP)

seen = []
signal.signal(signal.SIGHUP, getattr(signal, sys.argv.pop(1)))
sys.addaudithook(hook)
main()
"""

# Waits inside a pass, with its progress bar showing, on a terminal of its own.
ON_A_TERMINAL = """
import fcntl, os, signal, termios, time
import streampca as sp
from streampca.cli import main
from streampca.engine.progress import progress_bar
from streampca.engine.spill import scratch_folder

def fit(*_, **__):
    with scratch_folder(), progress_bar(None, "read", 1):
        os.write(1, b"\\n")
        while True:
            time.sleep(0.01)

fcntl.ioctl(2, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
sp.PCA.fit = fit
main()
"""
DATA = np.random.default_rng(0).normal(size=(20, 3))


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DASK_TEMPORARY_DIRECTORY", str(folder))
    np.save("data.npy", DATA)
    with dask.config.set({"temporary-directory": folder}):
        yield folder


@contextmanager
def holding():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as process:
        assert process.stdout.readline()
        yield process


def temporary(scratch):
    return sorted(scratch.rglob("*"))


def later_run():
    sp.PCA(2).fit("data.npy")


def test_a_later_run_clears_what_the_dead_left_and_not_what_the_living_use(scratch):
    with holding() as living:
        theirs = temporary(scratch)
        assert any(path.suffix == ".chunk" for path in theirs)
        with holding() as dead:
            assert len(temporary(scratch)) == 2 * len(theirs) > 0
            dead.kill()
        later_run()
        assert temporary(scratch) == theirs
        living.communicate()
    assert living.returncode == 0
    assert not temporary(scratch)


@pytest.mark.parametrize(
    ("host", "kernel", "before_boot", "cleared"),
    [
        pytest.param("other", None, False, True, id="another container"),
        pytest.param(None, "other", True, True, id="before a reboot"),
        pytest.param("other", "other", True, False, id="another host, whose locks may not show here"),
        pytest.param(None, "other", False, False, id="another host of the same name"),
    ],
)
def test_only_this_machines_folders_are_cleared(scratch, host, kernel, before_boot, cleared):
    with holding() as process:
        process.kill()
    before = temporary(scratch)
    for lock in scratch.glob("*.lock"):
        own_host, own_kernel = lock.read_text().splitlines()
        lock.write_text(f"{host or own_host}\n{kernel or own_kernel}")
        if before_boot:
            os.utime(lock, (1, 1))
    later_run()
    assert before and temporary(scratch) == ([] if cleared else before)


def test_a_folder_that_is_not_marked_is_kept(scratch):
    for name in ("streampca-notes", "streampca-0123"):
        (scratch / name).mkdir()
    (scratch / "streampca-0123.lock").touch()
    later_run()
    assert len(list(scratch.iterdir())) == 3


@pytest.mark.parametrize(("handler", "status"), [("SIG_DFL", 129), ("SIG_IGN", 0)])
def test_a_hangup_cleans_up_unless_it_is_ignored(scratch, handler, status):
    values = np.random.default_rng(0).standard_normal((400, 30_000), "f4")
    encoding = {"v": {"chunksizes": (1, 30_000)}}
    xr.DataArray(values, dims=["time", "x"], name="v").to_netcdf("wide.nc", encoding=encoding)
    options = ["fit", "wide.nc", "-o", "model.nc", "-k", "5", "--solver", "gram", "--memory", "30MB"]
    result = subprocess.run([sys.executable, "-c", HANGUP, handler, *options], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (status, "Error: hung up\n" if status else "")
    assert not temporary(scratch)
    assert os.path.exists("model.nc") == (not status)


def test_a_terminal_that_closes(scratch):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", ON_A_TERMINAL, "fit", "data.npy", "-o", "model.nc"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, start_new_session=True) as process:
        assert process.stdout.readline() and temporary(scratch)
        os.close(theirs)
        os.close(ours)
    assert process.returncode == 128 + signal.SIGHUP
    assert not temporary(scratch)
