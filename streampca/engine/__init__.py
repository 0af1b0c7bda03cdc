"""Passes over data as Dask graphs, inside a memory budget.

A caller says what to do to each block, with a `Reduction` or a `RowMap`, and how many bytes that takes, with
a `Footprint`. The `Executor` cuts the source into blocks, rechunks it if need be, and runs the graph.
"""

from streampca.engine.cache import BlockCache
from streampca.engine.cluster import connect, local_cluster
from streampca.engine.executor import Executor
from streampca.engine.iterates import Iterates, stored_iterates
from streampca.engine.memory import (
    COPIES,
    SMALL,
    USABLE,
    BlockPlan,
    Cost,
    Footprint,
    block_plans,
    enough_memory,
)
from streampca.engine.panels import CACHE, TEAM, Panel, joined_panels
from streampca.engine.partition import Axis, Partition
from streampca.engine.progress import WARM_START
from streampca.engine.reduction import FusedSum, Reduction, RowMap, WholeRowMap
from streampca.engine.resources import Resources
from streampca.engine.spill import scratch_folder, scratch_root, scratch_space
from streampca.engine.team import WIDE_TILE, Team

__all__ = [
    "CACHE",
    "COPIES",
    "SMALL",
    "TEAM",
    "USABLE",
    "WARM_START",
    "WIDE_TILE",
    "Axis",
    "BlockCache",
    "BlockPlan",
    "Cost",
    "Executor",
    "Footprint",
    "FusedSum",
    "Iterates",
    "Panel",
    "Partition",
    "Reduction",
    "Resources",
    "RowMap",
    "Team",
    "WholeRowMap",
    "block_plans",
    "connect",
    "enough_memory",
    "joined_panels",
    "local_cluster",
    "scratch_folder",
    "scratch_root",
    "scratch_space",
    "stored_iterates",
]
