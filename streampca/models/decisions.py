"""From a fitted model to decisions: how many modes, how sure, and which samples are abnormal."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from streampca import inference, scoring, selection
from streampca.eigensystem import Eigensystem
from streampca.errors import InputError
from streampca.layout import label_samples
from streampca.layout.samples import series_like
from streampca.models.anomalies import Anomalies, SamplePasses
from streampca.models.derived import Derivable
from streampca.models.display import as_html
from streampca.models.fitted import FitResult
from streampca.models.linear import Density
from streampca.models.measuring import Contributions, Distances
from streampca.models.model import Location, StorageOptions, on_one_result, source_dtype
from streampca.readers import Source
from streampca.shared_settings import keeping_warning_filters
from streampca.solvers import Problem, Stream, Window


class Deciding(Derivable, Density):
    @property
    def _sampled(self) -> Eigensystem:
        """For sampling theory, where what counts is that scales were estimated, whatever weights followed."""
        return replace(self._principal.eigensystem, standardized=self._fitted.standardize is True)

    @on_one_result
    def select(
        self, rule: str, data: Any = None, *, storage_options: StorageOptions = None, **options: Any
    ) -> int:
        """The number of modes that a rule keeps, which is 0 where it finds only noise.

        Args:
            rule: "cumulative", "kaiser", "elbow", "broken_stick", "parallel", "aic", "bic", "minka" (or
                "mle"), "marchenko_pastur", or "cv", which alone reads the fitted `data`.
            options: `threshold` for "cumulative"; `quantile`, `replicates` and `random_state` for
                "parallel"; `folds` and `random_state` for "cv".
        """
        passes = self._passes(data, storage_options) if rule in selection.NEED_DATA else None
        return selection.select(self._principal.eigensystem, rule, passes, **options)

    def _cross_validate(self, source: Source, weights: Any) -> tuple[int, int]:
        """The count for n_components="cv", and the passes that it took along with the fit so far."""
        fitted = self._fitted
        anomalies = Anomalies.of(
            fitted, None, fitted.inputs.time_settings.samples(source, weights), np.float64
        )
        passes = SamplePasses(source, anomalies, fitted, self._resources(source))
        count = selection.select(fitted.eigensystem, "cv", passes)
        return max(1, count), fitted.report.passes + passes.count

    def _new_stream(self, problem: Problem) -> Stream | Window:
        stream = super()._new_stream(problem)
        forgets = isinstance(stream, Window) or stream.half_life is not None
        if problem.n_components == "cv" or (forgets and self.n_components == "cv"):
            raise InputError(
                "n_components='cv' reads all the samples again, which a stream, `window` or `half_life` "
                "does not allow: give a count, or a rule such as 'parallel'"
            )
        return stream

    @on_one_result
    def uncertainty(
        self,
        method: str,
        data: Any = None,
        *,
        level: float = 0.95,
        n_effective: float | None = None,
        vectors: bool = False,
        storage_options: StorageOptions = None,
    ) -> xr.Dataset:
        """Each eigenvalue's `standard_error`, `lower` and `upper` bounds, and whether it is `separated`.

        Args:
            method: "anderson", "north", or "bootstrap", which reads the fitted `data` once.
            n_effective: the number of independent samples, where neighbours are correlated.
            vectors: with "anderson", add `component_error`, shaped like the components.
        """
        self._require_principal("uncertainty")
        system = self._sampled
        if n_effective is not None:
            if not 1 < n_effective <= system.n_samples:
                raise InputError(f"n_effective={n_effective} is not valid: give 2 to {system.n_samples:g}")
            if method != "bootstrap":
                system = replace(system, n_effective=n_effective)
        if vectors and method != "anderson":
            raise InputError("only 'anderson' gives errors of the vectors: use it, or leave out vectors=True")
        if method in ("anderson", "north"):
            intervals = (inference.anderson if method == "anderson" else inference.north)(system, level)
        elif method != "bootstrap":
            raise InputError(f"unknown method {method!r}: choose anderson, north or bootstrap")
        elif (passes := self._passes(data, storage_options)) is None:
            raise InputError("the bootstrap reads the samples again: call uncertainty('bootstrap', data)")
        else:
            intervals = inference.bootstrap(system, passes, level, n_effective)
        columns = {
            "explained_variance": self.explained_variance_,
            **intervals._asdict(),
            "separated": inference.separated(system, intervals.standard_error),
        }
        result = xr.Dataset(
            {name: ("mode", values) for name, values in columns.items()},
            {"mode": self._modes},
            {"method": method, "level": level},
        )
        if vectors:
            errors = self._fitted.unmask(inference.vector_errors(system))
            result.update(
                _named(self._fitted.layout.unflatten(errors, {"mode": self._modes}), "component_error")
            )
        return result

    def _limits(self, alpha: float) -> scoring.Limits:
        cache = self._fitted.cache
        if ("limits", alpha) not in cache:
            cache["limits", alpha] = scoring.control_limits(self._sampled, alpha)
        limits: scoring.Limits = cache["limits", alpha]
        if limits.reason:
            warnings.warn(limits.reason, stacklevel=5)
        return limits

    @property
    def _monitored(self) -> FitResult:
        """The fit, with a scale of 1 for the constant features that `standardize` left out of it.

        They have no part in any mode, so all of their anomaly is residual.
        """
        fitted = self._principal
        if "monitored" not in fitted.cache:
            pre, system = fitted.preprocessor, fitted.eigensystem
            if pre.weights is None:
                return fitted
            varying = pre.multiplier > 0
            fitted.cache["monitored"] = replace(
                fitted,
                preprocessor=replace(pre, multiplier=np.where(varying, pre.multiplier, pre.weights)),
                eigensystem=replace(system, vectors=system.vectors * varying),
            )
        monitored: FitResult = fitted.cache["monitored"]
        return monitored

    @on_one_result
    @keeping_warning_filters()
    def monitor(
        self,
        data: Any,
        *,
        alpha: float = 0.01,
        contributions: bool = False,
        out: Location | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> xr.Dataset | None:
        """Each sample's `t2` and `q`, with `t2_limit`, `q_limit`, and `alarm` where either is exceeded.

        Paths and lazy data give a lazy result. With `out`, it is written there instead, in bounded memory.

        Args:
            alpha: the rate at which fresh Gaussian samples exceed each limit.
            contributions: add `t2_contribution` and `q_contribution`, shaped like the data.
        """
        fitted = self._monitored
        source, order = fitted.inputs.open(data, storage_options)
        limits, dtype = self._limits(alpha), source_dtype(source)
        job = Distances.of(fitted, order, fitted.samples(source), dtype)
        both = self._map(source, job, "monitor", out)
        t2, q = _clear_of_statistics(label_samples(source, both[..., 0], {}, "t2")), both[..., 1]
        columns = {
            "q": (t2.dims, q),
            "t2_limit": limits.t2,
            "q_limit": limits.q,
            "alarm": (t2.dims, (t2.data > limits.t2) | (q > limits.q)),
        }
        result: xr.Dataset = t2.to_dataset().assign(columns).assign_attrs(alpha=alpha)
        if limits.reason:
            result.attrs["comment"] = limits.reason
        jobs = Contributions.each(fitted, job, dtype) if contributions else []
        parts = self._map_layers(source, jobs, "contributions", out, as_kind=False) if jobs else []
        for name, fields in zip(["t2_contribution", "q_contribution"], parts, strict=False):
            result.update(_named(_clear_of_statistics(fields), name))
        if out is None:
            return result.compute() if source.kind in ("array", "dataframe") else result
        self._write(result, source, jobs[0] if jobs else job, out, overwrite, storage_options)
        return None

    @on_one_result
    @keeping_warning_filters()
    def score_samples(self, data: Any, *, storage_options: StorageOptions = None) -> Any:
        """Each sample's log-density under probabilistic PCA, in the data's own units. A gap gives NaN."""
        fitted = self._unrotated
        system, multiplier = fitted.eigensystem, fitted.preprocessor.multiplier
        counted = multiplier > 0
        peak, weight = scoring.log_density(replace(system, feature_variance=system.feature_variance[counted]))
        source, order = fitted.inputs.open(data, storage_options)
        if fitted.missing != "raise":
            fitted = replace(fitted, missing="drop_samples")
        job = Distances.of(fitted, order, fitted.samples(source), source_dtype(source))
        both = self._map(source, job, "score", None)
        values = peak + np.log(multiplier[counted]).sum() - (both[..., 0] + weight * both[..., 1]) / 2
        return series_like(source, values, "log_likelihood")

    def _repr_html_(self) -> str:
        return as_html(self, self._derivation)


def _clear_of_statistics(result: Any) -> Any:
    """Rename the data's own labels, such as a column `alarm`, where a statistic takes their name."""
    taken = {"t2", "q", "t2_limit", "q_limit", "alarm"} & {*result.coords, *result.dims}
    return result.rename({name: f"{name}_label" for name in taken}) if taken else result


def _named(fields: xr.DataArray | xr.Dataset, name: str) -> dict[str, xr.DataArray]:
    """As variables called `name`, or `name_<variable>` for several, less the data's units."""
    each = {name: fields} if isinstance(fields, xr.DataArray) else dict(fields.data_vars)
    return {
        name if len(each) == 1 else f"{name}_{key}": field.drop_attrs(deep=False)
        for key, field in each.items()
    }
