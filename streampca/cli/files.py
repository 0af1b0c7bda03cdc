"""Opening a command's inputs, and checking its output before the long work."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import streampca as sp
from streampca.cli.options import given, take_reader


def one_or_many(inputs: Sequence[str]) -> str | list[str]:
    return inputs[0] if len(inputs) == 1 else list(inputs)


def load(model: str, storage_options: dict[str, Any] | None, memory: Any, progress: bool | None) -> Any:
    pca = sp.load(model, storage_options=storage_options)
    return pca.set_params(progress=progress, **given({"memory": memory}))


def require(pca: Any, name: str, action: str, method: str = "pca") -> None:
    if not hasattr(type(pca), name):
        raise sp.InputError(f"a {type(pca).__name__} cannot {action}: fit a model with --method {method}")


def data_for(
    pca: Any,
    inputs: Sequence[str],
    reader: dict[str, Any],
    storage_options: dict[str, Any] | None,
    *,
    adding: bool = False,
) -> Any:
    """A model reads paths with the reader options of its fit, which flags override one by one."""
    paths, reader = one_or_many(inputs), dict(reader)
    if not reader:
        return paths
    variables, fitted = reader.pop("variables", None), pca._fitted.inputs
    flagged = fitted.reading(**reader, growing=adding)
    if variables is None:
        return flagged.open(paths, storage_options, adding=adding)[0]
    return flagged.read(paths, variables, storage_options)


def model_and_data(
    model: str, inputs: Sequence[str], out: str | None, overwrite: bool, settings: dict[str, Any], *needs: str
) -> tuple[Any, Any, dict[str, Any]]:
    """The model and data of a command that scores, and its output options. `needs` go to `require`."""
    reader, storage_options = take_reader(settings, "variables"), settings.pop("storage_options")
    if out is not None:
        check_output(out, overwrite, [model], storage_options)
    pca = load(model, storage_options, **settings)
    if needs:
        require(pca, *needs)
    output = {"out": out, "overwrite": overwrite, "storage_options": storage_options}
    return pca, data_for(pca, inputs, reader, storage_options), output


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
