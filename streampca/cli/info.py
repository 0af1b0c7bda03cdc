"""`streampca info`."""

from typing import Any

import click

import streampca as sp
from streampca.cli import files, options, show


@click.command()
@options.model
@click.option("--rules", is_flag=True, help="Show how many modes each rule would keep.")
@options.storage
@options.as_json
def info(model: str, rules: bool, storage_options: dict[str, Any] | None, as_json: bool) -> None:
    """Describe a saved model."""
    pca = sp.load(model, storage_options=storage_options)
    if rules:
        _show_rules(pca, as_json)
    else:
        show.model(pca, model, as_json)


def _show_rules(pca: Any, as_json: bool) -> None:
    """Each rule's count of modes, or why it has none."""
    from streampca.stats.selection import NEED_DATA, RULES

    files.require(pca, "select", "apply rules")
    counts: dict[str, int | None] = {}
    reasons = {}
    for rule in (rule for rule in RULES if rule not in (*NEED_DATA, "mle")):
        try:
            counts[rule] = pca.select(rule)
        except sp.InputError as error:
            counts[rule], reasons[rule] = None, str(error)
    if as_json:
        show.print_json({"rules": counts, "refused": reasons})
    else:
        show.facts({rule: reasons.get(rule, count) for rule, count in counts.items()})
