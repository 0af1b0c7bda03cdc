"""Embeddings in Parquet shards, reduced to whitened vectors in Parquet beside their keys.

faiss trains on at most 1,000 rows for each dimension, so its eigenvalues are those of a sample. No contender
spends time on a dictionary for the scores.
"""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import streampca as sp
from benchmarks.race import Race
from benchmarks.workloads import Workload

SHARDS, KEYS, BATCH = 8, ["id", "url"], 8192


def _as_lists(values):
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


def _as_matrix(column):
    return column.flatten().to_numpy().reshape(len(column), -1)


def _shards(path):
    return sorted(path.glob("*.parquet"))


def _batches(path, columns=None):
    for shard in _shards(path):
        with pq.ParquetFile(shard) as file:
            yield from file.iter_batches(BATCH, columns=columns)


class Shards(Workload):
    """A folder of files as pyarrow writes them by default, with a number and a text as each row's keys."""

    def scaled(self, scale):
        return Shards((max(4096, round(self.shape[0] * scale)), self.shape[1]), self.chunks, self.format)

    def make(self, folder):
        if not (path := Path(folder) / self.filename).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            data = self.generate()
            with tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder) as unfinished:
                (shards := Path(unfinished, path.name)).mkdir()
                for number, rows in enumerate(np.array_split(np.arange(self.shape[0]), SHARDS)):
                    table = {
                        "id": rows + 2**60,
                        "url": [f"https://example.org/documents/{row:x}" for row in rows],
                        "emb": _as_lists(data[rows[0] : rows[-1] + 1].values),
                    }
                    pq.write_table(pa.table(table), shards / f"{number}.parquet", self.chunks[0])
                shards.rename(path)
        return path


def eigenvalues(path, k):
    count, total, scatter = 0, 0, 0
    for batch in _batches(path, ["emb"]):
        values = _as_matrix(batch["emb"]).astype(float)
        count, total, scatter = count + len(values), total + values.sum(axis=0), scatter + values.T @ values
    return np.linalg.eigvalsh(scatter - np.outer(total, total) / count)[::-1][:k] / (count - 1)


def _quality(job):
    """Whether the keys are intact, and how far the written vectors are from white."""
    same = pq.read_table(job.scratch / "0.parquet", columns=KEYS) == pq.read_table(job.path, columns=KEYS)
    count, scatter = 0, np.zeros((job.k, job.k))
    for batch in _batches(job.scratch, ["emb"]):
        values = _as_matrix(batch["emb"])
        count, scatter = count + len(values), scatter + values.T @ values
    error = np.abs(scatter / (count - 1) - np.eye(job.k)).max()
    return f"keys {'intact' if same else 'CHANGED'}, white to {error:.0e}"


def _outcome(job, variances, report=None):
    return SimpleNamespace(explained_variance_=variances, report_=report, quality=lambda: _quality(job))


def ours(job):
    def run():
        pca = sp.PCA(**job.options, whiten=True)
        pca.fit_transform(job.path, out=job.scratch / "0.parquet", column="emb")
        return _outcome(job, pca.explained_variance_, pca.report_)

    return run


def _trained(model, values):
    """Train faiss's model, and return the variances of its modes."""
    import faiss

    model.train(values)
    # It whitens by the scatter matrix of the rows that it used, and not by their covariance.
    count = min(len(values), model.max_points_per_d * model.d_in)
    variances = faiss.vector_to_array(model.eigenvalues) / np.float32(count)
    faiss.copy_array_to_vector(variances, model.eigenvalues)
    model.prepare_Ab()
    return variances[: model.d_out]


def faiss_loaded(job):
    """As the two libraries' manuals have it: read the table, train, apply, and write the table."""
    import faiss

    def run():
        table = pq.read_table(job.path)
        values = np.concatenate([_as_matrix(chunk) for chunk in table["emb"].chunks])
        table = table.select(KEYS)
        model = faiss.PCAMatrix(values.shape[1], job.k, -0.5)
        variances = _trained(model, values)
        table = table.append_column("emb", _as_lists(model.apply(values)))
        pq.write_table(table, job.scratch / "0.parquet", use_dictionary=KEYS)
        return _outcome(job, variances)

    return run


def faiss_in_batches(job):
    """Read only the first rows to train on, and then apply and write a batch at a time."""
    import faiss

    def run():
        files = [pq.ParquetFile(shard) for shard in _shards(job.path)]
        schema = files[0].schema_arrow
        model = faiss.PCAMatrix(schema.field("emb").type.list_size, job.k, -0.5)
        count = min(sum(file.metadata.num_rows for file in files), model.max_points_per_d * model.d_in)
        sample, filled = np.empty((count, model.d_in), np.float32), 0
        for batch in _batches(job.path, ["emb"]):
            values = _as_matrix(batch["emb"])[: count - filled]
            sample[filled : filled + len(values)] = values
            if (filled := filled + len(values)) == count:
                break
        variances = _trained(model, sample)
        del sample
        schema = schema.set(2, pa.field("emb", pa.list_(pa.float32(), job.k)))
        with pq.ParquetWriter(job.scratch / "0.parquet", schema, use_dictionary=KEYS) as writer:
            for batch in _batches(job.path):
                scores = model.apply(_as_matrix(batch["emb"]))
                writer.write_batch(batch.set_column(2, "emb", _as_lists(scores)))
        return _outcome(job, variances)

    return run


RACES = [
    Race(
        "embeddings/whiten",
        Shards((2_000_000, 768), (10_000,), "shards"),
        {"streampca": ours, "faiss": faiss_loaded, "faiss in batches": faiss_in_batches},
        {"n_components": 256},
        reference=eigenvalues,
    )
]
