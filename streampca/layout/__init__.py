"""Labels to matrix and back: alignment, weights, sample times and labelled results."""

from streampca.layout.features import Layout
from streampca.layout.samples import describe_sample, label_samples, scores_like
from streampca.layout.times import Times, group_label, sample_groups, sample_times, substitute_groups
from streampca.layout.weights import feature_weights, sample_weights

__all__ = [
    "Layout",
    "Times",
    "describe_sample",
    "feature_weights",
    "group_label",
    "label_samples",
    "sample_groups",
    "sample_times",
    "sample_weights",
    "scores_like",
    "substitute_groups",
]
