"""One bar follows a whole job."""

import io
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event

import dask.array as da
import numpy as np
import pandas as pd
import pytest

import streampca as sp
from streampca.engine import WARM_START, progress
from streampca.engine.progress import Job, expect, progress_bar, progress_job

DATA = np.random.default_rng(0).normal(size=(60, 4))


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    return now


def test_the_time_left_covers_the_passes_to_come(clock):
    job = Job("fit", start=0)
    assert job.status(2) == ("fit: opening", None, "0:02")
    job.expect(4, 8 * 10**9)
    with job.stage(WARM_START, 5):
        assert job.status(3) == ("fit: warm start", None, "0:03")
    clock[0] = 10
    with job.stage("multiply", 100) as advance:
        assert job.status(10) == ("fit: pass 1 of about 4", 0, "0:10")
        advance(advance=50)
        assert job.status(15) == ("fit: pass 1 of about 4", 1 / 8, "800 MB/s, 0:35 left")
        clock[0] = 20
    with job.stage("multiply", None) as advance:
        advance(completed=1, total=4)
        assert job.status(22.5) == ("fit: pass 2 of about 4", 5 / 16, "800 MB/s, 0:28 left")
        job.expect(0, 8 * 10**9)
        assert job.status(22.5) == ("fit: pass 2 of about 2", 5 / 8, "800 MB/s, 0:08 left")
        clock[0] = 30
    assert job.status(31).heading == "fit: computing"
    with job.stage("project", 2) as advance:
        advance(advance=1)
        assert job.status(35) == ("fit: pass 3", 1 / 2, "800 MB/s, 0:05 left in this pass")
    assert job.summary(3700) == ("fit: 3 passes (multiply, project)", 1, "1:01:40")


def test_a_stage_of_steps_hides_the_passes_inside_it(clock):
    job = Job("fit", start=0)
    with job.stage("pursuit", None) as advance:
        advance(advance=2)
        with job.stage("sweep", 10) as inner:
            inner(advance=5)
            assert job.status(1) == ("fit: pursuit, step 3", None, "0:01")
    assert job.summary(1).heading == "fit"


class Terminal(io.StringIO):
    def __init__(self, *awaited):
        super().__init__()
        self.awaited, self.shown = awaited, Event()

    def isatty(self):
        return True

    def write(self, text):
        if self.awaited and all(part in text for part in self.awaited):
            self.shown.set()
        return super().write(text)


@pytest.fixture
def terminal(monkeypatch):
    def install(*awaited):
        monkeypatch.setattr(sys, "stderr", stream := Terminal(*awaited))
        return stream

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_REDRAW", 0.01)
    monkeypatch.setattr(progress, "_DELAY", 0)
    return install


def test_the_bar_shows_while_the_data_is_opened(terminal, monkeypatch):
    from streampca.models import first_data

    stream, read = terminal("fit: opening"), first_data.read
    monkeypatch.setattr(
        first_data, "read", lambda *args, **kwargs: stream.shown.wait(30) and read(*args, **kwargs)
    )
    sp.PCA(2).fit(DATA)
    assert sys.stderr is stream and "\x1b[?25h" in stream.getvalue()  # the cursor is back


def test_jobs_in_threads_have_a_line_each(terminal):
    stream, both = terminal("first: pass 1 of about 2", "second: pass 1 of about 3"), Barrier(2)

    def work(label, passes):
        with progress_job(None, label):
            both.wait(30)
            expect(passes, 1000)
            with progress_bar(None, "read", 10):
                return stream.shown.wait(30)

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(work, ["first", "second"], [2, 3]))
    assert sys.stderr is stream


def test_a_short_job_draws_nothing_and_one_row_starts_none(terminal, monkeypatch):
    stream = terminal()
    monkeypatch.setattr(progress, "_DELAY", 1000)
    pca = sp.PCA(2).fit(DATA)
    monkeypatch.setattr(progress, "_wanted", lambda show: pytest.fail("a bar was considered"))
    for row in DATA[:3, None]:
        pca.partial_fit(row)
    pca.transform(DATA[:1])
    assert not stream.getvalue()


def test_a_failed_job_is_erased_and_the_next_one_shows(terminal):
    stream = terminal("fit: opening")
    with pytest.raises(ZeroDivisionError), progress_job(True, "fit"):
        assert stream.shown.wait(30)
        raise ZeroDivisionError
    assert sys.stderr is stream and "100%" not in stream.getvalue()
    stream = terminal("update: opening")
    with progress_job(None, "update"):
        assert stream.shown.wait(30)


@pytest.mark.parametrize("stream", [None, object()])
def test_a_fit_needs_no_standard_error(stream, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream)
    assert sp.PCA(2).fit(DATA).n_components_ == 2


@pytest.mark.parametrize("broken_pipe", [False, True])
def test_a_fit_outlives_its_standard_error(broken_pipe, monkeypatch):
    class Broken(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    stream = Broken() if broken_pipe else io.StringIO()
    if not broken_pipe:
        stream.close()
    monkeypatch.setattr(sys, "stderr", stream)
    assert sp.PCA(2, progress=True).fit(DATA).n_components_ == 2


def test_each_call_leaves_one_line(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 1000)
    lazy, pca = da.from_array(DATA, (20, -1)), sp.PCA(2, progress=True)
    table = pd.DataFrame(DATA, pd.date_range("2000", periods=60, name="time"))
    pca.fit_transform(lazy, out=tmp_path / "a.nc")
    pca.transform(lazy, out=tmp_path / "b.nc")
    pca.fit(table[:50]).update(table).refine(table)
    pca.fit(iter([lazy, lazy]))
    sp.KernelPCA(2, n_landmarks=20, progress=True).fit(lazy)
    sp.SparsePCA(2, n_nonzero=1, progress=True).fit(lazy)
    sp.ProbabilisticPCA(2, progress=True).fit(lazy)
    sp.RobustPCA(tol=1e-2, progress=True).fit(lazy)
    sp.PCA(2, progress=False).fit(lazy)
    labels = re.findall(r"(?m)^\w+", capsys.readouterr().err)
    assert labels == ["fit", "transform", "fit", "update", "refine", *["fit"] * 5]
