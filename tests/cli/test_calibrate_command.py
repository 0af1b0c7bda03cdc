import numpy as np
import pandas as pd
import pytest

import streampca as sp

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(RANDOM.standard_t(4, (900, 5)) * [5, 3, 1, 1, 1], columns=list("abcde"))


@pytest.fixture(autouse=True)
def files(cli):
    for name, rows in ("train", TABLE[:200]), ("normal", TABLE[200:800]), ("new", TABLE[800:]):
        rows.to_csv(f"{name}.csv", index=False)


def test_limits_are_kept_in_place_and_through_an_update(cli):
    cli("fit", "train.csv", "-k", 2, "-o", "model.nc")
    expected = sp.PCA(2).fit(TABLE[:200]).calibrate(TABLE[200:800]).monitor(TABLE[800:])
    calibrated = cli.json("calibrate", "model.nc", "normal.csv")
    assert (calibrated["n_samples"], calibrated["q_limit"]) == (600, pytest.approx(expected.q_limit.item()))
    assert cli.json("monitor", "model.nc", "new.csv")["n_alarms"] == expected.alarm.sum()
    cli("update", "model.nc", "new.csv")
    TABLE[800:].assign(c=np.nan).to_csv("gappy.csv", index=False)
    assert cli.json("monitor", "model.nc", "new.csv")["q_limit"] == calibrated["q_limit"]
    assert (
        cli.json("monitor", "model.nc", "gappy.csv", "--missing", "project")["q_limit"]
        < calibrated["q_limit"]
    )


@pytest.mark.parametrize("method", ["probabilistic", "kernel", "robust"])
def test_other_models_are_calibrated_and_drawn(cli, method):
    cli("fit", "train.csv", "--method", method, *(["-k", 2] if method != "robust" else []), "-o", "model.nc")
    cli("calibrate", "model.nc", "normal.csv", "-o", "calibrated.nc")
    assert "overwrite" in cli.error("calibrate", "model.nc", "normal.csv", "-o", "calibrated.nc")
    assert cli.json("monitor", "calibrated.nc", "new.csv")["n_alarms"] < 10
    assert cli.json("plot", "calibrated.nc", "new.csv", "-o", "model.png", "--dpi", 30) == {
        "output": "model.png"
    }
