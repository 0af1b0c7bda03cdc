"""The one reversible transform of a block: mask, regress, scale, weight."""

from streampca.preprocess.design import DecayingSamples, Design, SampleMetadata
from streampca.preprocess.gaps import GapsFound, GapTreatment, InfinityFound, drop_missing, regress_block
from streampca.preprocess.preprocessor import Preprocessor
from streampca.preprocess.regression import Regression, Residuals, column_squares
from streampca.preprocess.scaling import Scaling

__all__ = [
    "DecayingSamples",
    "Design",
    "GapTreatment",
    "GapsFound",
    "InfinityFound",
    "Preprocessor",
    "Regression",
    "Residuals",
    "SampleMetadata",
    "Scaling",
    "column_squares",
    "drop_missing",
    "regress_block",
]
