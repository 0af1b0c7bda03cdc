"""Time one contender in this process: `python -m benchmarks.worker RACE CONTENDER SCRATCH [DATA]`."""

import gc
import json
import pkgutil
import re
import sys
import time
from functools import cache
from importlib import import_module
from pathlib import Path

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


def measure(run, loops):
    settle_blas()
    if loops > 1:
        run()
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the kernel's high-water mark.
    baseline, start = resident_bytes("VmRSS"), time.perf_counter()
    for _ in range(loops):
        result = run()
        eigenvalues = getattr(result, "explained_variance_", None)
    seconds = (time.perf_counter() - start) / loops
    growth = resident_bytes("VmHWM") - baseline
    report = getattr(result, "report_", None)
    return {
        "seconds": seconds,
        "growth": growth,
        "eigenvalues": None if eigenvalues is None else np.asarray(eigenvalues).ravel().tolist(),
        "quality": result.quality() if hasattr(result, "quality") else None,
        "solver": report and report.solver,
        "passes": report and report.passes,
    }


@cache
def import_everything():
    ours = [module.name for module in pkgutil.walk_packages(streampca.__path__, "streampca.")]
    for module in (*LATE_IMPORTS, *(name for name in ours if name.split(".")[1] not in ("plot", "__main__"))):
        import_module(module)
    xr.backends.list_engines()


def main(name, contender, scratch, path=None):
    import_everything()
    race = next(race for race in RACES if race.name == name)
    try:
        result = measure(race.contenders[contender](race.job(path and Path(path), Path(scratch))), race.loops)
    except Exception as error:
        result = {"failure": f"{type(error).__name__}: {' '.join(str(error).split())}"}
    Path(scratch, "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
