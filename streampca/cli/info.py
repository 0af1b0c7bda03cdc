"""`streampca info`."""

from typing import Any

import click

import streampca as sp
from streampca.cli import files, options, show
from streampca.cli.decide import show_rules


@click.command()
@options.model
@click.option("--rules", is_flag=True, help="Show how many modes each rule would keep.")
@options.storage
@options.as_json
def info(model: str, rules: bool, storage_options: dict[str, Any] | None, as_json: bool) -> None:
    """Describe a saved model."""
    pca = sp.load(model, storage_options=storage_options)
    if rules:
        show_rules(pca, as_json)
    else:
        show.model(pca, files.shown(model, storage_options), as_json)
