"""`streampca info`."""

from typing import Any

import click

import streampca as sp
from streampca.cli import files, options, show


@click.command()
@options.model
@options.storage
@options.as_json
def info(model: str, storage_options: dict[str, Any] | None, as_json: bool) -> None:
    """Describe a saved model."""
    show.model(sp.load(model, storage_options=storage_options), files.shown(model, storage_options), as_json)
