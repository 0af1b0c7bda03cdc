"""Run a race: make its data, start each contender in a fresh process, and compare the results."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import psutil


@dataclass(frozen=True)
class Settings:
    data: Path
    scale: float
    repeat: int
    timeout: float
    only: tuple[str, ...]


@contextlib.contextmanager
def prepared(race, settings):
    """The path of the race's data."""
    settings.data.mkdir(parents=True, exist_ok=True)
    workload = race.workload and race.workload.scaled(settings.scale)
    if race.cold:
        with tempfile.TemporaryDirectory(dir=settings.data) as folder:
            yield workload.make(Path(folder))
    else:
        yield workload and workload.make(settings.data)


def true_eigenvalues(race, path):
    return race.reference(path, race.job(path, None).k)


def run(race, settings):
    """One row for each chosen contender."""
    wanted = {name.lower() for name in settings.only}
    first = next(iter(race.contenders))
    names = [
        name
        for name in race.contenders
        if not wanted or name.lower() in wanted or (name == first and "ours" in wanted)
    ]
    trials = {name: [] for name in names}
    if not trials:
        return []
    with prepared(race, settings) as path:
        # Contenders take turns, so that a change in the machine's speed falls on all of them alike.
        for _ in range(settings.repeat):
            for name, done in trials.items():
                if not any("failure" in trial for trial in done):
                    done.append(_trial(race, name, path, settings))
        rows = {name: _summary(done, race, path) for name, done in trials.items()}
    ours = rows.get(first, {}).get("seconds")
    for row in rows.values():
        if "seconds" in row:
            row["ratio"] = ours and row["seconds"] / ours
    about = {"race": race.name, "data": path and path.name}
    return [{**about, "contender": name, **row} for name, row in rows.items()]


def _summary(trials, race, path):
    last = trials[-1]
    if "failure" in last:
        return last
    error = None
    if last["eigenvalues"]:
        truth = true_eigenvalues(race, path)
        error = float(np.abs(np.array([trial["eigenvalues"] for trial in trials]) / truth - 1).max())
    return {
        "seconds": median(trial["seconds"] for trial in trials),
        "runs": [trial["seconds"] for trial in trials],
        "growth": max(trial["growth"] for trial in trials),
        "error": error,
        "quality": last["quality"],
        "solver": last["solver"],
        "passes": last["passes"],
    }


def _warm(path):
    buffer = bytearray(2**22)
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def _trial(race, name, path, settings):
    if path and not race.cold:
        _warm(path)
    with tempfile.TemporaryDirectory(dir=settings.data) as scratch:
        arguments = [race.name, name, scratch, *([path] if path else [])]
        process = psutil.Popen(
            [sys.executable, "-m", "benchmarks.worker", *arguments],
            cwd=Path(__file__).parents[1],
            env={**os.environ, "TMPDIR": scratch},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            failure = _watch(process, settings.timeout * (10 if race.cold else 1))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With any workers that it started.
            process.wait()
        result = Path(scratch, "result.json")
        if result.exists():
            return json.loads(result.read_text())
        return {"failure": failure or f"ended with status {process.returncode}"}


def _watch(process, timeout):
    """Wait for the process to end. The reason, if it has to be stopped."""
    deadline, room = time.monotonic() + timeout, 0.75 * psutil.virtual_memory().available
    while process.poll() is None:
        if time.monotonic() > deadline:
            return f"stopped after {timeout:g} s"
        if process.memory_info().rss > room:
            return f"stopped at {room / 1e9:.0f} GB of memory"
        time.sleep(0.2)
    return None
