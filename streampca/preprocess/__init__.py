"""The one reversible transform of a block: mask, regress, scale, weight."""

from streampca.preprocess.block import Block, Index, positions
from streampca.preprocess.design import AgedSamples, Design, Samples
from streampca.preprocess.gaps import GapsFound, InfinityFound, Repair, regress_block, screen
from streampca.preprocess.preprocessor import Preprocessor
from streampca.preprocess.regression import Regression, Residuals, column_squares
from streampca.preprocess.scaling import Scaling

__all__ = [
    "AgedSamples",
    "Block",
    "Design",
    "GapsFound",
    "Index",
    "InfinityFound",
    "Preprocessor",
    "Regression",
    "Repair",
    "Residuals",
    "Samples",
    "Scaling",
    "column_squares",
    "positions",
    "regress_block",
    "screen",
]
