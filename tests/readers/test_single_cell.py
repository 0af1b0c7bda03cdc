"""AnnData objects, their files and those of 10x Genomics, against a float64 SVD and against scanpy."""

import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from reference import assert_within, eigenvalues

import streampca as sp
from streampca.readers import cell_files, read
from streampca.readers.sparse import SparseArray

anndata = pytest.importorskip("anndata")
pytestmark = pytest.mark.filterwarnings("ignore:::anndata")

GENES = [f"g{number}" for number in range(12)]
VARIABLE = np.arange(12) % 3 > 0


def cells(seed=0, n=40, layout=scipy.sparse.csr_matrix):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(5 * np.arange(1, 13), (n, 12)) * (rng.random((n, 12)) < 0.4)
    obs = {"good": np.arange(n) % 4 > 0, "kind": pd.Categorical(["B", "T"] * (n // 2)), "time": "day 3"}
    return anndata.AnnData(
        layout(np.log1p(counts)),
        pd.DataFrame(obs, [f"cell-{number}" for number in range(n)]),
        pd.DataFrame({"highly_variable": VARIABLE, "mean": counts.mean(axis=0)}, GENES),
        layers={"counts": layout(counts), "data": layout(2.0 * counts)},
    )


def dense(matrix):
    return matrix.toarray() if scipy.sparse.issparse(matrix) else np.asarray(matrix)


def written(adata, path):
    (adata.write_zarr if str(path).endswith(".zarr") else adata.write_h5ad)(path)
    return path


def is_sparse(source):
    return isinstance(source.fields[0].array, SparseArray)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


DOORS = {
    "memory": lambda adata: adata,
    "view": lambda adata: adata[:, :],
    "h5ad": lambda adata: written(adata, "a.h5ad"),
    "zarr": lambda adata: written(adata, "a.zarr"),
    "opened": lambda adata: sp.open(written(adata, "a.h5ad")),
    "backed": lambda adata: anndata.read_h5ad(written(adata, "a.h5ad"), backed="r"),
    "lazy": lambda adata: anndata.experimental.read_lazy(written(adata, "a.h5ad")),
}


@pytest.mark.parametrize("layout", [scipy.sparse.csr_matrix, scipy.sparse.csc_matrix, np.asarray])
@pytest.mark.parametrize("door", DOORS)
def test_every_door(door, layout):
    adata = cells(layout=layout)
    data, values = DOORS[door](adata), dense(adata.X)
    model = sp.PCA(3, sel={"var": "highly_variable", "obs": "good", "kind": "T"})
    scores, fitted = model.fit_transform(data), values[adata.obs["good"] & (adata.obs["kind"] == "T")]
    assert_within(model, eigenvalues(fitted[:, VARIABLE]))
    assert list(model.feature_names_in_) == list(adata.var_names[VARIABLE])
    assert list(scores.indexes["obs"]) == list(adata.obs_names)
    np.testing.assert_allclose(
        scores, (values - fitted.mean(0))[:, VARIABLE] @ model.components_.T, atol=1e-9
    )
    if layout is not np.asarray and door != "lazy":
        assert is_sparse(model._fitted.inputs.open(data, adding=True)[0])


@pytest.mark.parametrize("choice", ["column", "array", "series", "names"])
def test_chosen_genes_are_found_by_name_in_other_data(choice):
    adata, other = cells(), cells(1)
    series = adata.var["highly_variable"]
    wanted = {"column": series.name, "array": VARIABLE, "series": series, "names": adata.var_names[VARIABLE]}
    sp.PCA(3, sel={"var": wanted[choice]}).fit(adata).save("model.nc")
    model = sp.load("model.nc")
    expected = (dense(other.X)[:, VARIABLE] - model.mean_) @ model.components_.T
    shuffled = other[:, ::-1].copy()
    shuffled.var["highly_variable"] = True
    bare = other[:, VARIABLE].copy()
    del bare.var
    for data in other, shuffled, written(shuffled, "b.h5ad"), bare:
        np.testing.assert_allclose(model.transform(data), expected, atol=1e-9)
    with pytest.raises(sp.InputError, match="g11"):
        model.transform(other[:, :-1])
    model.partial_fit(shuffled)
    assert_within(model, eigenvalues(np.vstack([dense(adata.X), dense(other.X)])[:, VARIABLE]))


def test_faulty_selections():
    adata = cells()
    for sel, message in [
        ({"var": "variable"}, "columns are 'highly_variable', 'mean'"),
        ({"obs": "kind"}, "for a mask.*holds B, T"),
        ({"kind": "NK"}, "holds B, T"),
        ({"type": "B"}, "'kind'"),
    ]:
        with pytest.raises(sp.InputError, match=message):
            sp.PCA(2, sel=sel).fit(adata)
    model, bare = sp.PCA(2, sel={"obs": "good"}).fit(adata), anndata.AnnData(adata.X, var=adata.var)
    assert model.transform(bare).shape == (40, 2)
    with pytest.raises(sp.InputError, match="obs='good'"):
        model.partial_fit(bare)


@pytest.mark.parametrize("layer", ["counts", "data"])
def test_a_model_keeps_to_its_layer(layer):
    adata = cells()
    path, values = written(adata, "a.h5ad"), dense(adata.layers[layer])
    sp.PCA(3).fit(sp.open(path, layer=layer)).save("model.nc")
    model = sp.load("model.nc")
    assert_within(model, eigenvalues(values))
    for data in path, adata:
        np.testing.assert_allclose(model.transform(data), model.transform(values), atol=1e-9)
    moved = anndata.AnnData(values, var=adata.var)
    for data in moved, written(moved, "b.h5ad"):
        with pytest.raises(sp.InputError, match=f"no layer '{layer}'"):
            model.transform(data)
        picked = sp.open(data, layer="X")["X"]
        np.testing.assert_allclose(model.transform(picked), model.transform(values), atol=1e-9)
    with pytest.raises(sp.InputError, match="fitted on 'X'"):
        sp.PCA(3).fit(path).update(sp.open(path, layer="counts"))
    with pytest.raises(sp.InputError, match="only 'X', 'counts', 'data'"):
        sp.open(path, layer="spliced")


def test_raw_has_its_own_genes():
    whole = cells()
    whole.raw = whole
    adata = whole[:, VARIABLE].copy()
    backed = anndata.read_h5ad(written(adata, "a.h5ad"), backed="r")
    for data in adata, "a.h5ad", written(adata, "a.zarr"), backed:
        model = sp.PCA(3).fit(sp.open(data, layer="raw"))
        assert_within(model, eigenvalues(dense(whole.X)))
    model.annotate(adata)
    np.testing.assert_array_equal(adata.varm["PCs"], model.components_.T[VARIABLE])
    view = sp.open(backed[5:30, :3], layer="raw")
    np.testing.assert_array_equal(view["raw.X"], dense(whole.X)[5:30])


@pytest.mark.parametrize("layout", [scipy.sparse.csr_matrix, np.asarray])
def test_a_backed_view_is_streamed(layout):
    adata = cells(layout=layout)
    backed = anndata.read_h5ad(written(adata, "a.h5ad"), backed="r")
    view = backed[backed.obs["good"], 2:9]
    assert not read(view).in_memory
    assert_within(sp.PCA(3).fit(view), eigenvalues(dense(adata.X)[adata.obs["good"], 2:9]))
    with pytest.raises(sp.InputError, match="to_memory"):
        sp.PCA(3).fit(backed[[5, 2, 7, 9]])


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_many_files_and_updates(suffix, tmp_path):
    layouts = scipy.sparse.csr_matrix, scipy.sparse.csc_matrix, np.asarray
    parts = [cells(seed, layout=layout) for seed, layout in enumerate(layouts)]
    values = np.vstack([dense(part.X) for part in parts])[:, VARIABLE]
    model, folder = sp.PCA(3, sel={"var": "highly_variable"}), tmp_path / "runs"
    folder.mkdir()
    for number, part in enumerate(parts):
        written(part[:, np.roll(GENES, 5 * number)].copy(), folder / f"{number}.{suffix}")
        assert model.update(folder).report_.added_samples == 40
        assert model.update(folder).report_.added_samples == 0
    assert is_sparse(read(folder))
    for fitted in model, sp.PCA(3, sel={"var": "highly_variable"}).fit(folder):
        assert_within(fitted, eigenvalues(values))
    scores = model.transform(folder)
    np.testing.assert_allclose(scores, model.transform(values), atol=1e-9)
    assert scores.sel(obs="cell-3")["file"].values.tolist() == [f"{number}.{suffix}" for number in range(3)]
    shutil.move(folder / f"0.{suffix}", folder / f"renamed.{suffix}")
    assert model.update(folder).report_.added_samples == 0
    parts[1].X.data[:] += 1
    written(parts[1], folder / f"1.{suffix}")
    with pytest.raises(sp.InputError, match="1." + suffix):
        model.update(folder)


@pytest.mark.parametrize("prefix", ["", "cell-"])
def test_a_fit_leaves_the_names_of_cells_unread(prefix, monkeypatch):
    adata, lengths, as_text = cells(), [], cell_files._as_text
    adata.obs_names = [f"{prefix}{number}" for number in range(40)]
    monkeypatch.setattr(cell_files, "_as_text", lambda names: lengths.append(len(names)) or as_text(names))
    model = sp.PCA(3, sel={"var": "highly_variable", "obs": "good"}).fit(written(adata, "a.h5ad"))
    assert max(lengths) == len(GENES)
    model.transform("a.h5ad")
    assert lengths.count(40) == 1


def test_dense_files_stay_dense():
    parts = [cells(seed, layout=np.asarray) for seed in range(2)]
    paths = [written(parts[0], "a.h5ad"), written(parts[1], "b.zarr")]
    assert not is_sparse(read(paths))
    assert_within(sp.PCA(3).fit(paths), eigenvalues(np.vstack([part.X for part in parts])))


def test_files_that_do_not_go_together():
    other = cells(1)
    other.var["highly_variable"] = True
    written(cells(), "a.h5ad"), written(other, "b.h5ad"), written(other[:, 1:].copy(), "c.h5ad")
    np.save("d.npy", dense(other.X))
    for paths, message in [
        (["a.h5ad", "b.h5ad"], "'highly_variable' differs between"),
        (["a.h5ad", "c.h5ad"], "12 genes .* 11, of which 1 are in only one, such as 'g0'"),
        (["a.h5ad", "d.npy"], "d.npy is not single-cell"),
        (["d.npy", "a.h5ad"], "d.npy is not single-cell"),
        ([other, other], "list of AnnData"),
    ]:
        with pytest.raises(sp.InputError, match=message):
            sp.PCA(2, sel={"var": "highly_variable"}).fit(paths)


def test_damaged_files(tmp_path):
    written(cells(), "a.zarr"), written(cells(), "a.h5ad")
    for path in (tmp_path / "a.zarr/X/indices").rglob("0"):
        path.unlink()
    with pytest.raises(sp.InputError, match=r"X/indices.*lacks chunks"):
        sp.open("a.zarr")
    with h5py.File("a.h5ad", "r+") as file:
        file["X/indices"][5] = 12
    with pytest.raises(sp.InputError, match="damaged"):
        sp.PCA(2).fit("a.h5ad")


def write_10x(path, counts, names, ids, types=None):
    matrix = scipy.sparse.csc_array(counts.T)
    features = {"gene_names": names, "genes": ids}
    if types is not None:
        features = {"features/name": names, "features/id": ids, "features/feature_type": types}
    with h5py.File(path, "w") as file:
        group = file.create_group("GRCh38" if types is None else "matrix")
        for name in "data", "indices", "indptr", "shape":
            group[name] = getattr(matrix, name)
        for name, text in {"barcodes": [f"AC{row}-1" for row in range(len(counts))], **features}.items():
            group[name] = np.array(text, "S")
    return path


def test_10x_files_with_repeated_names():
    counts, names = dense(cells().layers["counts"]), ["twin", "twin", *GENES[2:]]
    model = sp.PCA(3).fit(write_10x("v2.h5", counts, names, GENES))
    assert_within(model, eigenvalues(counts))
    adata = anndata.AnnData(counts, var=pd.DataFrame({"gene_ids": GENES}, names))
    np.testing.assert_allclose(model.transform(adata), model.transform(counts), atol=1e-9)
    with pytest.raises(sp.InputError, match="repeated_gene"):
        model.transform(adata[:, ::-1])
    with pytest.raises(sp.InputError, match="several genes are named 'twin'"):
        sp.open(["v2.h5", write_10x("back.h5", counts[:, ::-1], names[::-1], GENES[::-1])])
    adata.var_names_make_unique()
    np.testing.assert_allclose(model.transform(adata[:, ::-1]), model.transform(counts), atol=1e-9)
    write_10x("v3.h5", counts, names, GENES, ["Gene Expression"] * 9 + ["Antibody Capture"] * 3)
    np.testing.assert_array_equal(sp.open("v3.h5")["X"], counts[:, :9])
    assert_within(sp.PCA(2).fit(sp.open("v3.h5", layer="Antibody Capture")), eigenvalues(counts[:, 9:]))


def test_annotate_puts_each_gene_in_its_place():
    adata, other = cells(), cells(1)[:, ::-1].copy()
    model = sp.PCA(3, sel={"var": "highly_variable"}).fit(adata)
    model.annotate(other)
    stored = anndata.read_h5ad(written(other, "a.h5ad"))
    expected = np.zeros((12, 3))
    expected[VARIABLE] = model.components_.T
    np.testing.assert_array_equal(stored.varm["PCs"], expected[::-1])
    np.testing.assert_allclose(stored.obsm["X_pca"], model.transform(other))
    for lazy in anndata.read_h5ad("a.h5ad", backed="r"), anndata.experimental.read_lazy("a.h5ad"):
        del lazy.obsm["X_pca"]
        model.annotate(lazy)
        np.testing.assert_allclose(lazy.obsm["X_pca"], stored.obsm["X_pca"])
    with pytest.raises(sp.InputError, match="read_h5ad"):
        model.annotate("a.h5ad")


def test_scanpy_agrees_and_goes_on_from_there(shared):
    scanpy, path = pytest.importorskip("scanpy"), shared / "pbmc.h5ad"
    pytest.importorskip("matplotlib").use("Agg")
    ours, theirs = anndata.read_h5ad(path), anndata.read_h5ad(path)
    sp.PCA(20, sel={"var": "highly_variable"}).fit(path).annotate(ours)
    scanpy.pp.pca(theirs, 20)
    assert ours.uns["pca"]["params"] == theirs.uns["pca"]["params"]
    for name in "variance", "variance_ratio":
        np.testing.assert_allclose(ours.uns["pca"][name], theirs.uns["pca"][name], rtol=1e-5)
    signs = np.sign((ours.varm["PCs"] * theirs.varm["PCs"]).sum(axis=0))
    np.testing.assert_allclose(ours.varm["PCs"] * signs, theirs.varm["PCs"], atol=1e-3)
    np.testing.assert_allclose(ours.obsm["X_pca"] * signs, theirs.obsm["X_pca"], atol=1e-2)
    scanpy.pp.neighbors(ours, method="gauss")  # the default compiles for seconds
    assert ours.obsp["distances"].nnz >= 14 * ours.n_obs
    assert len(scanpy.pl.pca(ours, show=False).collections[0].get_offsets()) == ours.n_obs
    scanpy.pl.pca_variance_ratio(ours, show=False)
    assert_within(sp.PCA(5).fit(sp.open(path, layer="raw")), eigenvalues(dense(ours.raw.X).astype(float)))

    path = shared / "filtered_feature_bc_matrix.h5"
    model, adata = sp.PCA(5).fit(path), scanpy.read_10x_h5(path)
    assert_within(model, eigenvalues(dense(adata.X).astype(float)))
    assert list(model.feature_names_in_) == list(adata.var_names)
    assert list(model.transform(path).indexes["obs"]) == list(adata.obs_names)


@pytest.mark.filterwarnings("ignore")  # anndata advises against such names, but writes them
@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
def test_names_that_are_stored_as_categories(tmp_path, name):
    cells, genes = ["c", "a", "d", "b"], ["z", "x", "y"]
    adata = anndata.AnnData(scipy.sparse.csr_matrix(np.arange(12.0).reshape(4, 3)))
    adata.obs.index, adata.var.index = pd.CategoricalIndex(cells), pd.CategoricalIndex(genes)
    (adata.write_zarr if name.endswith("zarr") else adata.write_h5ad)(tmp_path / name)
    opened = sp.open(tmp_path / name)
    assert (opened["obs"].values.tolist(), opened["var"].values.tolist()) == (cells, genes)
