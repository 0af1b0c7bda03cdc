"""What a race is.

A contender is a function of a `Job`. It imports and prepares whatever it needs, and returns the function to
time. Where that returns a model, the model's `explained_variance_` is read inside the timing and checked.
Where it has a method `quality`, that is called after the timing, and its text is shown. Where it returns
`with_scores(model, scores)`, the variances of the scores are checked too, after the timing.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks import reference
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Job:
    """The data, an empty folder for output, and the options of `streampca.PCA`."""

    path: Path | None
    scratch: Path
    options: Mapping[str, Any]

    @property
    def k(self):
        return self.options["n_components"]


@dataclass(frozen=True)
class Race:
    """One table of results.

    Attributes:
        name: "group/race". Either half selects it on the command line.
        contenders: by name. Ratios are to the first.
        options: for `streampca.PCA`, over the defaults of 20 modes in 512 MB.
        reference: the true eigenvalues, as a function of the data's path and the number of modes; or None.
        loops: for short calls, how many to average over, after one that is not timed.
        cold: the data is not kept, and is dropped from the page cache before each trial.
        sampled: the share of the time that is spent on one thread is measured.
        forked: each trial's process is forked with its imports done, which starts sooner.
    """

    name: str
    workload: Workload | None
    contenders: Mapping[str, Callable[[Job], Callable[[], Any]]]
    options: Mapping[str, Any] = field(default_factory=dict)
    reference: Callable | None = reference.eigenvalues
    loops: int = 1
    cold: bool = False
    forked: bool = False
    sampled: bool = False

    def job(self, path, scratch):
        return Job(path, scratch, {"n_components": 20, "memory": "512MB", "progress": False, **self.options})


def is_floor(contender):
    return contender.endswith(" only")


def with_scores(model, scores, factor=1):
    """A model and its scores, which are computed now if they are lazy. The data was divided by `factor`."""
    return SimpleNamespace(
        explained_variance_=np.asarray(model.explained_variance_) * factor**2,
        report_=getattr(model, "report_", None),
        scores=np.asarray(scores) if factor == 1 else np.asarray(scores) * factor,
    )


def unchecked(contender):
    """For a contender that solves another problem than the race's: keep its report, drop its eigenvalues."""

    def prepare(job):
        run = contender(job)
        return lambda: SimpleNamespace(report_=getattr(run(), "report_", None))

    return prepare
