"""The manual's snippets run as they are written. `make docs` runs the examples."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from reference import assert_within, decaying, eigenvalues, field

import streampca as sp
from streampca.solvers import fit

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_A_SERVICE = ("s3://", "tcp://", "dask_jobqueue")


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The files and names that the pages take for granted."""
    monkeypatch.chdir(tmp_path)
    data, values = field(120), decaying(200, 13, rank=3)
    cloudy = data.where(np.random.default_rng(0).random(data.shape) > 0.2)
    for folder, content in (("sst", data), ("cloudy", cloudy)):
        Path(folder).mkdir()
        content[:60].to_netcdf(f"{folder}/a.nc")
        content[60:].to_netcdf(f"{folder}/b.nc")
    for name in ("embeddings", "new", "frames"):
        xr.DataArray(values, name="x").to_zarr(f"{name}.zarr", consolidated=False)
    table = pd.DataFrame(values).add_prefix("sensor")
    table.to_parquet("sensors.parquet")
    given = {"data": data, "new": data, "batches": [data[:60], data[60:]], "batch": table}
    return given | {"sp": sp, "pca": sp.PCA(3).fit(data), "correlations": np.corrcoef(decaying(200, 13).T)}


@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if snippets(page, "python")], ids=lambda page: page.name
)
def test_python_snippets(page, workspace):
    if page.name == "single-cell.md":
        values, genes = decaying(200, 13), {"highly_variable": np.arange(13) > 3}
        cells = pytest.importorskip("anndata").AnnData(values, var=genes, layers={"counts": values.round()})
        cells.write_h5ad("cells.h5ad")
    if page.name == "tables.md":
        workspace["batch"].assign(id=range(200), year=2020).to_csv("plots.csv", index=False)
        Path("shards").mkdir()
        pd.DataFrame({"emb": list(decaying(400, 300))}).to_parquet("shards/0.parquet")
    if page.name == "kernel.md":
        for name in "clean", "noisy":
            xr.DataArray(decaying(300, 8), dims=("time", "x"), name="v").to_zarr(f"{name}.zarr")
    ran = 0
    for snippet in snippets(page, "python"):
        code = compile(snippet, page.name, "exec")
        if not any(sign in snippet for sign in NEEDS_A_SERVICE):
            exec(code, workspace)
            ran += 1
    assert ran or page.name == "clusters.md"


def start(number):
    """Run one of the README's starts with no names defined, and return those that it defines."""
    exec(snippets(PAGES[0], "python")[number], names := {})
    return names


def test_the_readme_s_starts_need_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    grid = start(0)
    sst = xr.load_dataset(grid["files"].replace("*", "monthly"))["surface_temperature"].astype(float)
    anomalies = sst.groupby("time.month") - sst.groupby("time.month").mean()
    index = grid["scores"].sel(mode=1)
    expected = xr.cov(anomalies, index / index.std(ddof=1), "time")
    np.testing.assert_allclose(grid["patterns"].sel(mode=1), expected, atol=1e-4)

    table = start(1)
    reduced, exact = pd.read_parquet("reduced.parquet"), eigenvalues(table["vectors"])
    kept = np.searchsorted(exact.cumsum() / exact.sum(), 0.95) + 1
    assert reduced["id"].tolist() == list(range(5000))
    np.testing.assert_allclose(np.stack(reduced["emb"]).var(axis=0, ddof=1), exact[:kept], rtol=1e-6)

    start(2)
    assert sp.load("stream.nc").explained_variance_.round().tolist() == [25, 9]


def test_the_readme_s_commands(workspace):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["sh", "-ec", snippets(PAGES[0], "sh")[1]], check=True, env=environment)
    assert sp.load("sst-model.nc").n_samples_seen_ == 120
    assert Path("summary.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_site_lists_every_public_name():
    listed = re.findall(r"^   ([\w.]+)$", (ROOT / "docs" / "api.rst").read_text(), re.MULTILINE)
    assert set(listed) == {*sp.__all__, *(f"plot.{name}" for name in sp.plot.__all__)} - {"plot"}


def test_the_package_and_its_metadata_have_one_version():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == sp.__version__


def test_the_architecture_s_solver_and_model_work(tmp_path, monkeypatch):
    names = {}
    for snippet in snippets(ROOT / "docs" / "architecture.md", "python"):
        exec(snippet, names)
    monkeypatch.setattr(fit, "SOLVERS", [*fit.SOLVERS, names["DenseSolver"]])
    for values in decaying(300, 20), decaying(30, 200):
        expected = eigenvalues(values, standardize=True)
        model = sp.PCA(4, solver="dense", standardize=True).fit(values)
        assert model.report_.solver == "dense"
        assert_within(model, expected)
        model = names["CorrelationPCA"](4).fit(values)
        np.testing.assert_allclose(model.transform(values).var(axis=0, ddof=1), expected[:4], rtol=1e-6)
        model.save(tmp_path / "model.nc")
