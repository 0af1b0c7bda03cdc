"""The flags `--covariance` and `--mean`, with which `fit` takes a matrix in place of samples."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import click

from streampca.cli import options

if TYPE_CHECKING:
    from streampca.readers import Source


def check_flags(pca: Any, covariance: float | None, mean: str | None, **need_samples: object) -> None:
    """Refuse the flags that go only with a matrix, or only with samples."""
    if covariance is None:
        if mean is not None:
            raise click.UsageError("--mean needs --covariance, as samples have their own mean.")
    elif not hasattr(pca, "fit_covariance"):
        raise click.UsageError("--covariance needs --method pca or sparse.")
    elif flags := [f"--{name.replace('_', '-')}" for name in options.given(need_samples)]:
        raise click.UsageError(f"--covariance reads no samples: leave out {', '.join(flags)}.")


def mean(text: str | None) -> list[float] | str | None:
    """The value of `--mean`: numbers, or else a path."""
    try:
        return None if text is None else [float(word) for word in text.split(",")]
    except ValueError:
        return text


def mean_files(text: str | None) -> tuple[str, ...]:
    """The file that `--mean` names, if any."""
    return (path,) if isinstance(path := mean(text), str) else ()


def warn_of_matrix(source: Source) -> None:
    """Warn if a table of samples looks like a covariance matrix."""
    from streampca.models.covariance import rows_named_as_columns

    if source.n_samples == source.n_features > 1 and rows_named_as_columns(source) is not None:
        warnings.warn(
            "the rows have the columns' names, and are fitted as samples: for the covariance or correlation "
            "matrix of N samples, add --covariance N",
            stacklevel=1,
        )
