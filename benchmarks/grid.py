"""Every operation through every interface that it has: the races `grid/OPERATION.INTERFACE`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial

from benchmarks import floors, loading, operations, peer_operations, reference
from benchmarks.clusters import on_cluster
from benchmarks.interfaces import FIELD, INTERFACES, PATHS, large, small
from benchmarks.race import Race, unchecked


@dataclass(frozen=True)
class Operation:
    """Attributes:
    python, command: streampca's contenders, as functions of an interface and a job.
    peers: the peers for an interface.
    products: the floor of BLAS work, as a function of a job and a source of its matrix.
    reads: the quarters of the data that it has to read.
    family: its workload, as a function of whether that is gridded.
    dated: it needs samples with times.
    exact: the result has the eigenvalues of the data, which are checked.
    """

    python: Callable
    command: Callable | None = None
    peers: Callable = lambda way: {}
    products: Callable = floors.products
    reads: tuple[int, int] | None = (0, 4)
    family: Callable = large
    options: dict = field(default_factory=dict)
    dated: bool = False
    exact: bool = True


def applying(method, products):
    calls = (partial(call, method=method) for call in (operations.apply, operations.apply_command))
    return Operation(*calls, peer_operations.apply(getattr(peer_operations, method)), products)


def fitting(method, flaw, peers=lambda way: {}, products=floors.products, **options):
    calls = (partial(call, method=method) for call in (operations.fit, operations.fit_command))
    options = {"n_components": 5} | options
    return Operation(*calls, peers, products, family=small(flaw), options=options, exact=False)


WITH_DATA = {
    "fit": Operation(operations.fit, operations.fit_command, peer_operations.fit),
    "partial_fit": Operation(operations.partial_fit, None, peer_operations.partial_fit),
    "update": Operation(
        operations.update,
        operations.update_command,
        peer_operations.update,
        partial(floors.products, quarters=(3, 4)),
        reads=(3, 4),
        dated=True,
    ),
    # Q follows from the lengths of a sample and of its scores, so monitoring needs no second product.
    "transform": applying("transform", floors.projection),
    "monitor": applying("monitor", floors.projection),
    "inverse_transform": Operation(
        operations.inverse_transform,
        operations.reconstruct_command,
        peer_operations.apply(peer_operations.inverse_transform),
        floors.reconstruction,
        reads=None,
    ),
    # On small data, as scikit-learn's rule takes a number of Python steps that is cubic in the features.
    "select_mle": fitting("pca", "noise", peer_operations.select, floors.gram, n_components="mle"),
    "select_cv": Operation(operations.cross_validate, family=small("noise")),
    "probabilistic": fitting("probabilistic", "gaps", peer_operations.probabilistic),
    "sparse": fitting("sparse", "noise", peer_operations.sparse, penalty=0.02),
    "kernel": fitting("kernel", "noise", peer_operations.kernel, floors.kernel, gamma=1e-3, n_landmarks=500),
    "robust": fitting("robust", "spikes"),
}

# These take models alone: (in Python, on the command line, the data of the model).
WITHOUT_DATA = {
    "merge": (operations.merge, operations.merge_command, large(gridded=False)),
    "select": (operations.select, partial(operations.info_command, flags=["--rules"]), large(gridded=False)),
    "save": (operations.save, None, FIELD),
    "load": (operations.load, operations.info_command, FIELD),
}

# One object for each floor, so that the runner measures it once for all the races that share it.
bound = cache(partial)


def _floors(operation, way):
    source = loading.tropics_matrix if way.format == "files" else loading.matrix
    found = {"products only": bound(operation.products, source=source)}
    if operation.reads and not way.held:
        found["read only"] = bound(floors.read, source=way.labelled, quarters=operation.reads)
    return found


def _race(name, operation, interface, way):
    if operation.dated and way is PATHS:
        way = replace(way, gridded=True)
    ours = operation.command if interface == "command" else operation.python
    if ours is None or (operation.dated and not way.gridded and interface != "dataframe"):
        return None
    contenders = {"streampca": partial(ours, way)} | operation.peers(way)
    options = operation.options
    if interface == "cluster":
        options = options | {"memory": "250MB"}  # The default for these workers.
        contenders = {"streampca": on_cluster(contenders["streampca"])} | {
            peer: on_cluster(contender, peer="dask_ml.decomposition")
            for peer, contender in contenders.items()
            if peer.startswith("dask-ml")
        }
    if not operation.exact:
        contenders = {who: unchecked(contender) for who, contender in contenders.items()}
    source = loading.tropics_matrix if way.format == "files" else loading.matrix
    return Race(
        f"grid/{name}.{interface}",
        way.workload(operation.family),
        contenders | _floors(operation, way),
        options,
        partial(reference.eigenvalues, source=source) if operation.exact else None,
        forked=True,
    )


def races():
    for name, operation in WITH_DATA.items():
        yield from filter(None, (_race(name, operation, *pair) for pair in INTERFACES.items()))
    for name, (python, command, workload) in WITHOUT_DATA.items():
        for interface, ours in (("python", python), ("command", command)):
            if ours is not None:
                contenders = {
                    "streampca": partial(ours, PATHS),
                    "read only": bound(operations.read_model, PATHS),
                }
                yield Race(f"grid/{name}.{interface}", workload, contenders, forked=True)
