"""From stored values to weighted anomalies and back: mask, regress, scale and weight."""

from streampca.preprocess.baseline import Baseline, BaselineMap
from streampca.preprocess.design import DecayingSamples, Design, SampleMetadata
from streampca.preprocess.missing import GapsFound, GapTreatment, InfinityFound, drop_missing, regress_block
from streampca.preprocess.preprocessor import BlockPreprocessor, InversePreprocessor, Preprocessor, Scaling
from streampca.preprocess.regression import Regression, Residuals, column_squares

__all__ = [
    "Baseline",
    "BaselineMap",
    "BlockPreprocessor",
    "DecayingSamples",
    "Design",
    "GapTreatment",
    "GapsFound",
    "InfinityFound",
    "InversePreprocessor",
    "Preprocessor",
    "Regression",
    "Residuals",
    "SampleMetadata",
    "Scaling",
    "column_squares",
    "drop_missing",
    "regress_block",
]
