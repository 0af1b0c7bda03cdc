"""Run a race: make its data, start each contender in a fresh process, and compare the results."""

import contextlib
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.launcher import launch
from benchmarks.race import is_floor

_floors = {}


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
        for turn in range(settings.repeat):
            for name, done in trials.items():
                if not any("failure" in trial for trial in done):
                    done.append(_trial(race, name, path, settings, turn))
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
    truth = true_eigenvalues(race, path) if last["eigenvalues"] else None

    def error(key):
        return last[key] and float(np.abs(np.array([trial[key] for trial in trials]) / truth - 1).max())

    return {
        "seconds": median(trial["seconds"] for trial in trials),
        "runs": [trial["seconds"] for trial in trials],
        "growth": max(trial["growth"] for trial in trials),
        "error": error("eigenvalues"),
        "scores_error": error("variances"),
        "one_thread": median(trial["one_thread"] for trial in trials) if race.sampled else None,
        "quality": last["quality"],
        "solver": last["solver"],
        "passes": last["passes"],
    }


def _files(path):
    return filter(Path.is_file, [path, *path.rglob("*")])


def _evict(path):
    for file in _files(path):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())  # Pages that are not yet on the disk would stay.
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _warm(path):
    buffer = bytearray(2**22)
    for file in _files(path):
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def _trial(race, name, path, settings, turn):
    if not is_floor(name):
        return _measure(race, name, path, settings)
    key = (race.contenders[name], path, race.job(path, None).k, turn)
    if key not in _floors:
        _floors[key] = _measure(race, name, path, settings)
    return _floors[key]


def _measure(race, name, path, settings):
    if path:
        (_evict if race.cold else _warm)(path)
    with tempfile.TemporaryDirectory(dir=settings.data) as scratch:
        arguments = [race.name, name, scratch, *([str(path)] if path else [])]
        ending = launch(arguments, scratch, settings.timeout * (10 if race.cold else 1), race.forked)
        result = Path(scratch, "result.json")
        return json.loads(result.read_text()) if result.exists() else {"failure": ending}
