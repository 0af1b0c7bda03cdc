import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import streampca as sp


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fit absent.nc -o m.nc", "absent.nc"),
        ("fit none*.nc -o m.nc", "none*.nc"),
        ("fit sst.nc -o m.nc --var salt", "sst"),
        ("fit sst.nc -o m.nc --dim depth", "depth"),
        ("fit sst.nc -o m.nc -k 500", "500"),
        ("fit sst.nc -o m.nc -k many", "kaiser"),
        ("fit sst.nc -o m.nc -k 1.5", "1.5"),
        ("fit sst.nc -o m.nc --memory 1kB", "memory"),
        ("fit sst.nc -o m.nc --memory plenty", "plenty"),
        ("fit sst.nc -o m.nc --climatology fortnight", "month"),
        ("fit sst.nc -o m.nc --ddof two", "ddof"),
        ("fit sst.nc -o nowhere/m.nc", "nowhere"),
        ("info sst.nc", "model"),
        ("info absent.nc", "absent.nc"),
        ("transform sst.nc sst.nc -o s.nc", "model"),
        ("update absent.nc sst.nc", "absent.nc"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(cli, field, arguments, cause):
    before = contents()
    assert cause in cli.error(*arguments.split())
    assert contents() == before


@pytest.mark.parametrize("arguments", ["fit sst.nc -o m.nc --missing guess", "fits", "info"])
def test_bad_usage_is_one_line(cli, arguments):
    assert "--help" in cli.error(*arguments.split(), status=2)


@pytest.mark.parametrize("option", ["hunter2", 'client_kwargs={"secret": "hunter2"'])
def test_a_bad_storage_option_is_not_echoed(cli, option):
    assert "hunter2" not in cli.error("info", "m.nc", "--storage-option", option, status=2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fit sst.nc -o model.nc", "--overwrite"),
        ("fit sst.nc -o sst.nc --overwrite", "input"),
        ("fit ss*.nc -o link.nc --overwrite", "input"),
        ("fit sst.nc -o scores.nc --overwrite", "model"),
        ("fit sst.nc -o model.csv", ".nc"),
        ("transform model.nc sst.nc -o scores.nc", "--overwrite"),
        ("transform model.nc sst.nc -o scores.txt", ".zarr"),
        ("transform model.nc sst.nc -o model.nc --overwrite", "input"),
        ("transform model.nc ss*.nc -o sst.nc --overwrite", "input"),
        ("transform model.nc sst.nc -o sst.nc --overwrite --no-valid-range", "input"),
        ("reconstruct model.nc scores.nc -o scores.nc --overwrite", "input"),
        ("reconstruct model.nc scores.nc -o sst.nc", "--overwrite"),
        ("merge model.nc model.nc -o model.nc --overwrite", "input"),
    ],
)
def test_outputs_are_refused_before_fitting(cli, field, monkeypatch, arguments, cause):
    cli("fit", "sst.nc", "-o", "model.nc", "-k", 2)
    cli("transform", "model.nc", "sst.nc", "-o", "scores.nc")
    Path("link.nc").symlink_to("sst.nc")
    monkeypatch.setattr(sp.PCA, "fit", lambda *_, **__: pytest.fail("the fit began"))
    before = contents()
    assert cause in cli.error(*arguments.split())
    assert contents() == before


def test_overwrite_replaces_an_earlier_result(cli, field):
    for k in (2, 3):
        cli("fit", "sst.nc", "-o", "model.nc", "-k", k, "--overwrite")
        cli("transform", "model.nc", "sst.nc", "-o", "scores.csv", "--overwrite")
    assert Path("scores.csv").read_text().splitlines()[0].count(",") == 3


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OSError("disk\nfull"), "disk full"),
        (ImportError("no pyarrow"), "pyarrow"),
        (MemoryError(), "--memory"),
    ],
)
def test_faults_of_the_machine_are_one_line(cli, field, monkeypatch, error, cause):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(sp.PCA, "fit", fail)
    assert cause in cli.error("fit", "sst.nc", "-o", "model.nc")


# The signal comes when the scores are written and about to take their name.
SIGNAL_AT_RENAME = """
import os, signal, sys
from streampca.cli import main

def hook(event, arguments):
    if event in ("os.rename", "os.link") and str(arguments[1]).endswith("scores.nc"):
        signal.raise_signal(int(os.environ["SIGNAL"]))

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(hook)
main()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_partial_output(cli, field, number):
    cli("fit", "sst.nc", "-o", "model.nc", "-k", 2)
    before = contents()
    command = [sys.executable, "-c", SIGNAL_AT_RENAME, "transform", "model.nc", "sst.nc", "-o", "scores.nc"]
    result = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, "SIGNAL": f"{number:d}"}
    )
    assert (result.returncode, len(result.stderr.splitlines())) == (128 + number, 1)
    assert contents() == before


def test_an_infinity_is_named(cli, field):
    field[3, 1, 1] = np.inf
    field.to_netcdf("bad.nc")
    assert "infinit" in cli.error("fit", "bad.nc", "-o", "model.nc")
