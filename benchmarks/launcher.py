"""A process that starts each trial as a child of its own, and stops it at the limits.

It never computes, so it has no threads at work and is safe to fork. The runner, which makes data, is not.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import cache
from importlib import import_module
from pathlib import Path

import psutil

PEERS = (
    "sklearn.decomposition",
    "sklearnex.preview.decomposition",
    "dask_ml.decomposition",
    "statsmodels.multivariate.pca",
)


@cache
def _launcher():
    return subprocess.Popen(
        [sys.executable, "-m", "benchmarks.launcher"],
        cwd=Path(__file__).parents[1],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def launch(arguments, scratch, timeout, forked):
    """Run the worker with these arguments, and return how it ended."""
    print(json.dumps([arguments, scratch, timeout, forked]), file=_launcher().stdin, flush=True)
    return json.loads(_launcher().stdout.readline())


@cache
def _preload():
    import_module("benchmarks.worker").import_everything()
    for peer in PEERS:
        with contextlib.suppress(ImportError):  # Its own trials report that.
            import_module(peer)


def _become_worker(arguments, scratch, forked):
    os.setsid()
    for stream in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    if forked:
        import_module("benchmarks.worker").main(*arguments)
    else:
        os.execv(sys.executable, [sys.executable, "-m", "benchmarks.worker", *arguments])


def _watch(process, timeout):
    deadline, room = time.monotonic() + timeout, 0.75 * psutil.virtual_memory().available
    while time.monotonic() < deadline:
        if process.memory_info().rss > room:
            return f"stopped at {room / 1e9:.0f} GB of memory"
        with contextlib.suppress(psutil.TimeoutExpired):
            return f"ended with status {process.wait(0.2)}"
    return f"stopped after {timeout:g} s"


def _supervise(arguments, scratch, timeout, forked):
    if forked:
        _preload()
    if not (pid := os.fork()):
        try:
            _become_worker(arguments, scratch, forked)
        finally:
            os._exit(1)
    process = psutil.Process(pid)
    try:
        return _watch(process, timeout)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)  # With any workers that it started.
        process.wait()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        for line in sys.stdin:
            print(json.dumps(_supervise(*json.loads(line))), flush=True)
