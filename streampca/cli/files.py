"""Opening a command's inputs, and checking its output before the long work."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import streampca as sp
from streampca.cli.options import given

if TYPE_CHECKING:
    from streampca import PCA


def one_or_many(inputs: Sequence[str]) -> str | list[str]:
    return inputs[0] if len(inputs) == 1 else list(inputs)


def shown(path: str, storage_options: dict[str, Any] | None) -> str:
    """The path without any credentials that a URL holds."""
    from streampca.writers.target import Target

    return Target.of(path, storage_options).shown


def load(model: str, storage_options: dict[str, Any] | None, memory: Any, progress: bool | None) -> PCA:
    pca = sp.load(model, storage_options=storage_options)
    pca.set_params(progress=progress, **given({"memory": memory}))
    return pca


def data_for(pca: PCA, inputs: Sequence[str], reader: dict[str, Any]) -> Any:
    """A model reads paths with the reader options that it was fitted with, unless others are given."""
    paths = one_or_many(inputs)
    return sp.open(paths, pca.variables, dim=pca.dim, **reader) if reader else paths


def check_output(
    out: str, overwrite: bool, inputs: Iterable[str], storage_options: dict[str, Any] | None
) -> None:
    from streampca import writers

    writers.check_output(out, overwrite=overwrite, inputs=inputs, storage_options=storage_options)


def check_model_output(
    out: str, overwrite: bool, inputs: Iterable[str], storage_options: dict[str, Any] | None
) -> None:
    from streampca.writers import check_output

    check_output(
        out, overwrite=overwrite, inputs=inputs, storage_options=storage_options, default_format="netcdf"
    )
