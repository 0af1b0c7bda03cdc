"""How much a fresh process grows by."""

import subprocess
import sys

import pytest

SCRIPT = """
import re, sys
from pathlib import Path
import dask.array, numpy as np, streampca as sp, xarray as xr

def resident(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

path, memory = sys.argv[2], int(float(sys.argv[3]))
sp.PCA(2).fit(np.random.default_rng(0).normal(size=(2000, 300)))  # loads the libraries and their buffers
sp.open(path)
Path("/proc/self/clear_refs").write_text("5")
before = resident("VmRSS")
exec(sys.argv[1])
print(resident("VmHWM") - before)
"""


def growth_of(code, path, memory):
    """The peak growth of the resident set, in bytes, while `code` runs with `path` and `memory`."""
    if sys.platform != "linux":
        pytest.skip("only Linux can reset the high-water mark")
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, code, path, str(memory)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return int(done.stdout)
