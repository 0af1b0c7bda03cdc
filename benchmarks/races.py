"""Every race. To add one, add a row."""

from functools import partial

from benchmarks import (
    archive,
    counts,
    coupled,
    embeddings,
    floors,
    gaps_and_sparsity,
    grid,
    kernel_robust,
    lags,
    loading,
    nao,
    ours,
    peers,
    reference,
    waves,
)
from benchmarks.clusters import on_cluster
from benchmarks.race import Race, unchecked
from benchmarks.workloads import DAILY, SQUARE, TALL, WIDE_NETCDF, WIDE_ZARR, Workload

READ = {"read only": floors.read}
FLOOR = READ | {"products only": floors.products}

# The whole job: modes and scores.
WHOLE_FLOOR = READ | {"products only": partial(floors.products, scores=True)}
EVERYONE = {
    "streampca": ours.fit(scores=True),
    "scikit-learn": peers.scikit_learn(scores=True),
    "oneDAL": peers.streamed(peers.new_onedal, scores=True),
    "dask-ml": peers.dask_ml(scores=True),
    "dask-ml, rescaled": partial(peers.dask_ml_rescaled, scores=True),
} | WHOLE_FLOOR

MILLION_CELLS = {"memory": "1.5GB"}
HEADLINE = {
    "tall": (TALL, {}),
    "wide-zarr": (WIDE_ZARR, {}),
    "wide-netcdf": (WIDE_NETCDF, {}),
    "square": (SQUARE, {}),
    "daily": (DAILY, MILLION_CELLS),
}
# Other shapes, spectra, types and layouts, of about 0.5 GB each.
ROWS, MAPS, STEEP = (330_000, 384), (600, 300, 640), {"rank": 500, "decay": 1.5}
SWEEP = {
    "12-features": (Workload((10_000_000, 12), (500_000,)), {"n_components": 3}),
    "3000-features": (Workload((60_000, 3000), (2500,), **STEEP), {}),
    "150-modes": (Workload((80_000, 1500), (5000,)), {"n_components": 150}),
    "2-modes": (Workload(MAPS, (24,), **STEEP), {"n_components": 2}),
    "oblong": (Workload((9000, 14_000), (450,), decay=0.7), {"n_components": 12}),
    "long-record": (Workload((3400, 140, 280), (100,)), {"n_components": 8}),
    "float64": (Workload((180_000, 320), (12_000,), dtype="float64"), {}),
    "packed-int16": (Workload(MAPS, (1,), "nc", "int16", level=4), {}),
    "shards": (Workload(ROWS, (1500,), "sharded.zarr"), {}),
    "chunks-by-space": (Workload(MAPS, (600, 60, 80)), {}),
    "100kB-chunks": (Workload(ROWS, (64,), "blosc.zarr"), {}),
    "one-chunk": (Workload(ROWS, ROWS), {"memory": "2GB"}),
    "1000-files": (Workload((1000, 150, 300), (1,), "files"), {}),
    "npy": (Workload((130_000, 1024), (130_000,), "npy"), {"n_components": 64}),
    "parquet": (Workload(ROWS, (25_000,), "parquet"), {"n_components": 32}),
    "csv": (Workload((600_000, 60), (50_000,), "csv", "float64"), {"n_components": 5}),
}


def stream(name, shape, rows):
    contenders = {
        "streampca": ours.stream(rows),
        "streampca, labelled": ours.stream(rows, loading.loaded),
        "IncrementalPCA": peers.incremental_stream(rows),
    }
    return Race(f"streaming/{name}", Workload(shape, (min(shape[0], 2**23 // shape[1]),)), contenders)


def sweep(name, workload, options):
    chosen = ["streampca", "scikit-learn", *WHOLE_FLOOR]
    # oneDAL forms the covariance of the features, which wide data has no room for.
    if workload.shape[0] > 10 * workload.shape[1] and len(workload.shape) == 2 and workload.format != "csv":
        chosen.append("oneDAL")
    return Race(f"sweep/{name}", workload, {who: EVERYONE[who] for who in chosen}, options, forked=True)


def headline(name, workload, options):
    # dask-ml's power iterations overflow on the matrices. It and oneDAL cannot hold what the others need.
    others = {"tall": ["oneDAL", "dask-ml, rescaled"], "square": ["dask-ml, rescaled"], "daily": []}
    chosen = ["streampca", "scikit-learn", *others.get(name, ["dask-ml"]), *WHOLE_FLOOR]
    return Race(f"headline/{name}", workload, {who: EVERYONE[who] for who in chosen}, options, sampled=True)


def in_memory(name, workload, source, loops=1, scores=False, **options):
    contenders = {
        "streampca": ours.fit(source, preload=True, scores=scores),
        "scikit-learn": peers.scikit_learn(source, preload=True, scores=scores),
    }
    floor = {"products only": (WHOLE_FLOOR if scores else FLOOR)["products only"]}
    return Race(name, workload, contenders | floor, options, loops=loops)


def on_workers(name):
    # Each worker has the budget of the threads, and twice that as its limit. The peers lose such workers.
    contenders = {"streampca": on_cluster(EVERYONE["streampca"]), "threads": EVERYONE["streampca"]}
    return Race(f"cluster/{name}-on-workers", HEADLINE[name][0], contenders)


def npy(*shape, dtype="float64", **signal):
    return Workload(shape, shape[:1], "npy", dtype, **signal)


RACES = [
    *(headline(name, *case) for name, case in HEADLINE.items()),
    *(
        in_memory(
            f"in-memory/{name}{suffix}", data, loading.matrix, scores=scores, n_components=k, memory=None
        )
        for name, data, k in (
            ("256-modes", npy(160_000, 768, dtype="float32", rank=500), 256),
            ("uint8", npy(60_000, 784, dtype="uint8"), 50),
        )
        for suffix, scores in (("", False), ("-with-scores", True))
    ),
    stream("single-rows", (5000, 256), 1),
    stream("batches-of-32", (64_000, 256), 32),
    stream("batches-of-1000", (200_000, 256), 1000),
    stream("wide-stream", (1800, 100_000), 30),
    Race("streaming/update", WIDE_ZARR, {"streampca": ours.update(30), "refit": ours.refit}),
    Race(
        "workflow/anomalies",
        WIDE_ZARR,
        {
            "streampca": ours.fit(weights="coslat", climatology="month", detrend=1),
            "plain fit": unchecked(ours.fit()),
        },
        reference=partial(reference.eigenvalues, prepare=reference.anomalies),
    ),
    *grid.races(),
    in_memory("small/150x4", npy(150, 4), loading.matrix, loops=500, n_components=2, memory=None),
    in_memory("small/1000x50", npy(1000, 50), loading.matrix, loops=200, n_components=10, memory=None),
    in_memory(
        "small/1000x50-all-modes", npy(1000, 50), loading.matrix, loops=200, n_components=50, memory=None
    ),
    in_memory(
        "small/1000x50-dataframe", npy(1000, 50), loading.frame, loops=200, n_components=10, memory=None
    ),
    in_memory("small/20000x100", npy(20_000, 100), loading.matrix, loops=20, n_components=10, memory=None),
    Race(
        "small/20000x100-transform",
        npy(20_000, 100),
        {
            "streampca": ours.transform_rows(None),
            "scikit-learn": peers.scikit_learn_rows(None),
            "products only": floors.projection,
        },
        {"n_components": 10, "memory": None},
        loops=50,
    ),
    Race(
        "small/one-row",
        npy(1000, 50),
        {"streampca": ours.transform_rows(1), "scikit-learn": peers.scikit_learn_rows(1)},
        loops=2000,
    ),
    *(sweep(name, *case) for name, case in SWEEP.items()),
    *map(on_workers, ("tall", "wide-zarr", "square")),
    *gaps_and_sparsity.RACES,
    *kernel_robust.RACES,
    *waves.RACES,
    *nao.RACES,
    *counts.RACES,
    *lags.RACES,
    *embeddings.RACES,
    *coupled.RACES,
    Race(
        "archive/10000-days",
        archive.ARCHIVE,
        {"streampca": EVERYONE["streampca"], "decode only": archive.decode},
        {"weights": "coslat", "climatology": "month", "memory": "2GB"},
        reference=archive.eigenvalues,
        cold=True,
        sampled=True,
    ),
]
