"""From labelled data to the data matrix and back.

`features.Layout` says what each column is, and labels results. `align` matches new data to it. `labels` holds
coordinates and labels the rows. `times` and `weights` give vectors in the order of the matrix, and `storage`
converts labels to what files can hold.
"""

from streampca.layout.features import Layout
from streampca.layout.labels import describe_sample, label_samples, scores_like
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
