"""One pass over the data as one Dask graph, inside a memory budget."""

from streampca.graph.executor import Executor
from streampca.graph.fold import fold
from streampca.graph.rowmap import RowJob, map_rows, row_resources
from streampca.graph.scratch import scratch_space
from streampca.graph.shuffle import Shuffled, shuffled
from streampca.graph.tiling import Cut, Load, Side, cut, smallest_strip
from streampca.graph.turn import turned

__all__ = [
    "Cut",
    "Executor",
    "Load",
    "RowJob",
    "Shuffled",
    "Side",
    "cut",
    "fold",
    "map_rows",
    "row_resources",
    "scratch_space",
    "shuffled",
    "smallest_strip",
    "turned",
]
