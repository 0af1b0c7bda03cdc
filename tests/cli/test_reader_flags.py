"""The flags that say how a table is read."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import streampca as sp

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=["a", "b", "°C"])
VARIANCES = np.linalg.eigvalsh(FRAME.cov())[::-1]


def test_following_the_advice_of_each_refusal(cli, tmp_path):
    lines = FRAME.to_csv(sep=" ", index=False) + "1 ? 2\n3 -999 4\n"
    (tmp_path / "t.txt").write_bytes(("Weather\n" + lines).encode("cp1252"))
    fit = ["fit", "t.txt", "-k", 3, "-o", "model.nc", "--missing", "drop_samples"]
    fit += re.search(r"--encoding \w+", cli.error(*fit))[0].split()
    fit += shlex.split(re.search(r"--sep '.*?'", cli.error(*fit))[0])
    assert "--skip-rows" in cli.error(*fit)
    fit += ["--skip-rows", 1]
    assert "--missing-values" in cli.error(*fit)
    cli(*fit, "--missing-values", "?", "--missing-values", -999)
    assert_allclose(sp.load("model.nc").explained_variance_, VARIANCES)

    cli("transform", "model.nc", "t.txt", "-o", "remembered.csv")
    FRAME.to_csv("t.tsv", sep="\t", index=False)
    cli(
        "transform",
        "model.nc",
        "t.tsv",
        "-o",
        "other.csv",
        "--sep",
        r"\t",
        "--skip-rows",
        0,
        "--encoding",
        "utf-8",
    )
    for name in ("remembered.csv", "other.csv"):
        assert_allclose(pd.read_csv(name).filter(like="mode_").var(), VARIANCES)


def test_a_sheet_whose_name_is_a_number(cli):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter("t.xlsx") as book:
        for name, factor in (("2023", 2), ("2024", 1)):
            (factor * FRAME).to_excel(book, sheet_name=name, index=False)
    assert "set --sheet to one of '2023', '2024'" in cli.error("fit", "t.xlsx", "-k", 3)
    cli("fit", "t.xlsx", "-k", 3, "-o", "model.nc", "--sheet", 2024)
    assert_allclose(sp.load("model.nc").explained_variance_, VARIANCES)
