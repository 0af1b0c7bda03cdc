"""Opening a command's inputs, and checking its output before the long work."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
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
    pca: PCA = sp.load(model, storage_options=storage_options)
    pca.set_params(progress=progress, **given({"memory": memory}))
    return pca


def require(pca: Any, name: str, action: str, method: str = "pca") -> None:
    if not hasattr(type(pca), name):
        raise sp.InputError(f"a {type(pca).__name__} cannot {action}: fit a model with --method {method}")


def data_for(
    pca: PCA, inputs: Sequence[str], reader: dict[str, Any], storage_options: dict[str, Any] | None
) -> Any:
    """A model reads paths with the reader options of its fit, which flags override one by one."""
    paths = one_or_many(inputs)
    if not reader:
        return paths
    fitted = pca._fitted.inputs
    return replace(fitted, reader={**fitted.reader, **reader}).open(paths, storage_options)[0]


def check_output(
    out: str, overwrite: bool, inputs: Iterable[str], storage_options: dict[str, Any] | None
) -> None:
    from streampca import writers

    writers.check_output(out, overwrite=overwrite, inputs=inputs, storage_options=storage_options)


def check_model_output(
    out: str, overwrite: bool, inputs: Iterable[str], storage_options: dict[str, Any] | None
) -> None:
    from streampca import writers
    from streampca.models.storage import check_model_path

    writers.check_output(
        out, overwrite=overwrite, inputs=inputs, storage_options=storage_options, default_format="netcdf"
    )
    check_model_path(out, storage_options)
