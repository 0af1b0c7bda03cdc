"""Every race. To add one, add a row."""

import subprocess
import sys
from functools import partial

from benchmarks import (
    archive,
    clusters,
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
    operations,
    ours,
    oversized,
    peer_operations,
    peers,
    reference,
    waves,
)
from benchmarks.clusters import on_cluster
from benchmarks.interfaces import PATHS
from benchmarks.race import Race, unchecked
from benchmarks.workloads import DAILY, SQUARE, TALL, WIDE_NETCDF, WIDE_ZARR, Workload


def python(*arguments):
    return lambda job: lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


OURS = {"streampca": ours.fit()}
IN_MEMORY = {"scikit-learn": peers.scikit_learn()}
DASK_ML = {"dask-ml": peers.dask_ml()}
ONEDAL = {"oneDAL": peers.streamed(peers.new_onedal)}
INCREMENTAL = {"IncrementalPCA": peers.streamed(peers.new_incremental)}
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
    "IncrementalPCA": peers.streamed(peers.new_incremental, scores=True),
    "xeofs": peers.xeofs,
} | WHOLE_FLOOR

MILLION_CELLS = {"memory": "1.5GB"}
HEADLINE = {
    "tall": (TALL, {}),
    "wide-zarr": (WIDE_ZARR, {}),
    "wide-netcdf": (WIDE_NETCDF, {}),
    "square": (SQUARE, {}),
    "daily": (DAILY, MILLION_CELLS),
}
# The headline's kinds in other shapes, spectra and compression levels, at up to 2 GB.
STEEP = {"rank": 500, "decay": 1.5}
UNTUNED = {
    "long": (Workload((2_000_000, 240), (50_000,), level=1), {}),
    "broad-steep": (Workload((600_000, 800), (7500,), level=6, **STEEP), {}),
    "zarr-level-7": (Workload((2400, 300, 640), (12,), level=7, **STEEP), {}),
    "netcdf-level-1": (Workload((1920, 340, 720), (1,), "nc"), {}),
    "netcdf-level-4": (Workload((1500, 400, 800), (1,), "nc", level=4, **STEEP), {}),
    "oblong-steep": (Workload((18_000, 26_000), (500,), level=1, **STEEP), {}),
    "fine-grid": (Workload((640, 640, 1200), (1,), "blosc.zarr", level=9, decay=0.7), MILLION_CELLS),
}

# From here on, about 0.5 GB each, but for the first two shapes of the sweep.
ROWS = Workload((250_000, 512), (20_000,))
ROWS_NPY = Workload(ROWS.shape, ROWS.chunks, "npy")
MAPS = (480, 360, 720)
SMALL_FILES = Workload((2000, 180, 360), (1,), "files")
YEARLY_FILES = Workload(MAPS, (12,), "files")
SWEEP = {
    "8-features": (Workload((50_000_000, 8), (1_000_000,)), {"n_components": 4}),
    "4000-features": (Workload((200_000, 4000), (2000,)), {}),
    "200-modes": (Workload((64_000, 2000), (4000,)), {"n_components": 200}),
    "float64": (Workload((125_000, 512), (10_000,), dtype="float64"), {}),
    "packed-int16": (Workload(MAPS, (1,), "nc", "int16"), {}),
    "blosc": (Workload(ROWS.shape, ROWS.chunks, "blosc.zarr"), {}),
    "shards": (Workload(ROWS.shape, (1000,), "sharded.zarr"), {}),
    "chunks-by-space": (Workload(MAPS, (480, 90, 90)), {}),
    "100kB-chunks": (Workload(ROWS.shape, (50,)), {}),
    "one-chunk": (Workload(ROWS.shape, ROWS.shape), {"memory": "2GB"}),
    "2000-files": (SMALL_FILES, {}),
}


def solver_grid():
    shapes = {
        "tall": (ROWS, ["covariance", "tsqr", "randomized"]),
        "tall-by-columns": (Workload(ROWS.shape, (125_000, 32)), ["covariance", "tsqr", "randomized"]),
        "broad": (Workload((50_000, 2500), (2000,)), ["covariance", "randomized"]),
        "both-large": (Workload((12_000, 10_000), (800,)), ["randomized"]),
        "long-record": (Workload((2500, 50_000), (100,)), ["gram", "randomized"]),
        "wide": (Workload(MAPS, (30,)), ["gram", "randomized"]),
        "wide-by-space": (Workload(MAPS, (480, 90, 90)), ["gram", "randomized"]),
    }
    for name, (workload, solvers) in shapes.items():
        contenders = {"auto": ours.fit()} | {solver: ours.fit(solver=solver) for solver in solvers}
        for memory in ("256MB", "2GB"):
            yield Race(f"solvers/{name}-{memory}", workload, contenders, {"memory": memory})


def stream(name, shape, rows):
    contenders = {
        "streampca": ours.stream(rows),
        "streampca, labelled": ours.stream(rows, loading.loaded),
        "IncrementalPCA": peers.incremental_stream(rows),
    }
    return Race(f"streaming/{name}", Workload(shape, (min(shape[0], 2**23 // shape[1]),)), contenders)


def sweep(name, workload, options):
    # oneDAL forms the covariance of the features, which wide data has no room for.
    tall = workload.shape[0] > 10 * workload.shape[1] and len(workload.shape) == 2
    contenders = OURS | IN_MEMORY | (ONEDAL if tall else {}) | DASK_ML | FLOOR
    yield Race(f"sweep/{name}", workload, contenders, options)
    contenders = {"streampca": partial(operations.apply, PATHS, method="transform")}
    contenders |= peer_operations.apply(peer_operations.transform)(PATHS)
    floor = READ | {"products only": floors.projection}
    yield Race(f"sweep-transform/{name}", workload, contenders | floor, options, reference=None, forked=True)


def in_memory(name, workload, source, loops=1, scores=False, **options):
    contenders = {
        "streampca": ours.fit(source, preload=True, scores=scores),
        "scikit-learn": peers.scikit_learn(source, preload=True, scores=scores),
    }
    floor = {"products only": (WHOLE_FLOOR if scores else FLOOR)["products only"]}
    return Race(name, workload, contenders | floor, options, loops=loops)


def on_workers(name):
    workload, options = HEADLINE[name]
    # Each worker has the budget of the threads, and twice that as its limit. The default is a quarter of it.
    cluster = partial(on_cluster, limit="3GB" if options else "1GB")
    fit = ours.fit(scores=True)
    contenders = {
        "streampca": cluster(fit),
        "streampca, default budget": cluster(ours.fit(scores=True, memory=None)),
        **({"one worker": cluster(fit, workers=1)} if name == "tall" else {}),
        "threads": EVERYONE["streampca"],
        "dask-ml": cluster(EVERYONE["dask-ml"], peer="dask_ml.decomposition"),
        "dask-ml, rescaled": cluster(EVERYONE["dask-ml, rescaled"], peer="dask_ml.decomposition"),
        "xeofs": cluster(peers.xeofs, peer="xeofs"),
    }
    return Race(f"cluster/{name}-on-workers", workload, contenders | WHOLE_FLOOR, options)


def interface(name, workload, contender):
    return Race(f"interfaces/{name}", workload, {"streampca": contender} | IN_MEMORY | DASK_ML | FLOOR)


def npy(*shape, dtype="float64", **signal):
    return Workload(shape, shape[:1], "npy", dtype, **signal)


RACES = [
    *(
        Race(f"{group}/{name}", workload, EVERYONE, options, sampled=True)
        for group, workloads in {"headline": HEADLINE, "untuned": UNTUNED}.items()
        for name, (workload, options) in workloads.items()
    ),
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
    Race("solvers/tsqr", TALL, {"streampca": ours.fit(solver="tsqr"), "dask-ml": peers.dask_ml("full")}),
    *solver_grid(),
    Race("scaling/100000-rows", Workload((100_000, 512), TALL.chunks), OURS),
    Race("scaling/1000000-rows", TALL, OURS),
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
    *(
        Race(
            f"workflow/{kind}", Workload((650_000, 768), (10_000,), kind), OURS | ONEDAL | INCREMENTAL | READ
        )
        for kind in ("parquet", "npy")
    ),
    Race(
        "operations/transform",
        TALL,
        {
            "streampca": partial(operations.apply, PATHS, method="transform"),
            "dask-ml": peers.dask_ml_transform,
            "read and write only": floors.read_and_write,
        },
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
    Race(
        "small/help",
        None,
        {
            "streampca": python("-m", "streampca", "--help"),
            "import xarray, dask.array": python("-c", "import xarray, dask.array"),
        },
        loops=3,
    ),
    *(race for name, (workload, options) in SWEEP.items() for race in sweep(name, workload, options)),
    in_memory("interfaces/numpy", ROWS_NPY, loading.matrix),
    in_memory("interfaces/dataframe", ROWS_NPY, loading.frame),
    interface("memmap", ROWS_NPY, ours.fit(loading.memmap)),
    interface("dask", ROWS, ours.fit(loading.lazy_matrix)),
    interface("open-zarr", Workload(MAPS, (30,)), ours.fit(loading.open_zarr)),
    interface("command-line", ROWS, partial(operations.fit_command, PATHS)),
    Race(
        "interfaces/open-mfdataset",
        YEARLY_FILES,
        {
            "streampca": ours.fit(loading.tropics),
            "scikit-learn": peers.scikit_learn(loading.tropics_matrix),
            "read only": partial(floors.read, source=loading.labelled_tropics),
            "products only": partial(floors.products, source=loading.tropics_matrix),
        },
        reference=partial(reference.eigenvalues, source=loading.tropics_matrix),
    ),
    *map(on_workers, ("tall", "wide-zarr", "square", "daily")),
    Race("cluster/s3-latency", ROWS, {"no delay": clusters.from_s3(0), "50 ms": clusters.from_s3(0.05)}),
    Race(
        "cluster/many-chunks",
        None,
        {
            "10,000 small": on_cluster(clusters.small_chunks(10_000)),
            "100,000 small": on_cluster(clusters.small_chunks(100_000)),
            "first of 100,000 large": on_cluster(clusters.first_work(100_000)),
        },
    ),
    *gaps_and_sparsity.RACES,
    *kernel_robust.RACES,
    *waves.RACES,
    *nao.RACES,
    *counts.RACES,
    *lags.RACES,
    *embeddings.RACES,
    *coupled.RACES,
    Race(
        "oversized/larger-than-memory",
        oversized.Oversized.for_this_machine(),
        OURS | READ,
        reference=oversized.eigenvalues,
        cold=True,
    ),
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
