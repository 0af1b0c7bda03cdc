"""Time one contender in this process: `python -m benchmarks.worker RACE CONTENDER SCRATCH [DATA]`."""

import gc
import json
import pkgutil
import re
import sys
import time
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from threading import Event, Thread

import numpy as np
import xarray as xr
from threadpoolctl import threadpool_limits

import streampca
from benchmarks.races import RACES

# Libraries that load on first use, which would otherwise happen inside the timing.
LATE_IMPORTS = ("distributed", "scipy.linalg", "netCDF4", "h5py", "cftime", "fsspec.implementations.local")


def resident_bytes(counter):
    return 1024 * int(re.search(rf"{counter}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def settle_blas():
    """A fork ends the BLAS threads. New ones spin for a while, which a user's process has behind it."""
    with threadpool_limits(1, "blas"):
        pass
    time.sleep(0.15)


@contextmanager
def clock_readings():
    """Yield a list that gains the wall time and the process's CPU time, 20 times a second."""
    readings, done = [], Event()

    def read():
        readings.append((time.perf_counter(), time.process_time()))

    def keep_reading():
        while not done.wait(0.05):
            read()

    read()
    (thread := Thread(target=keep_reading)).start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()
        read()


def one_thread_share(readings):
    """In each interval, the CPU time that is short of two busy threads was spent on one, or on none."""
    wall, cpu = np.diff(readings, axis=0).T
    return float(np.clip(2 * wall - cpu, 0, wall).sum() / wall.sum())


def measure(run, loops, sampled):
    settle_blas()
    if loops > 1:
        run()
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the kernel's high-water mark.
    with clock_readings() if sampled else nullcontext() as readings:
        baseline, start = resident_bytes("VmRSS"), time.perf_counter()
        for _ in range(loops):
            result = run()
            eigenvalues = getattr(result, "explained_variance_", None)
        seconds = (time.perf_counter() - start) / loops
    growth = resident_bytes("VmHWM") - baseline
    report, scores = getattr(result, "report_", None), getattr(result, "scores", None)
    return {
        "seconds": seconds,
        "growth": growth,
        "eigenvalues": None if eigenvalues is None else np.asarray(eigenvalues).ravel().tolist(),
        "variances": scores.var(0, np.float64, ddof=1).tolist() if isinstance(scores, np.ndarray) else None,
        "one_thread": readings and one_thread_share(readings),
        "quality": result.quality() if hasattr(result, "quality") else None,
        "solver": report and report.solver,
        "passes": report and report.passes,
    }


@cache
def import_everything():
    ours = [module.name for module in pkgutil.walk_packages(streampca.__path__, "streampca.")]
    for module in (*LATE_IMPORTS, *(name for name in ours if name.split(".")[1] not in ("plot", "__main__"))):
        with suppress(ModuleNotFoundError):  # The readers of extras that no race uses.
            import_module(module)
    xr.backends.list_engines()


def main(name, contender, scratch, path=None):
    import_everything()
    race = next(race for race in RACES if race.name == name)
    try:
        run = race.contenders[contender](race.job(path and Path(path), Path(scratch)))
        result = measure(run, race.loops, race.sampled)
    except Exception as error:
        result = {"failure": f"{type(error).__name__}: {' '.join(str(error).split())}"}
    Path(scratch, "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
