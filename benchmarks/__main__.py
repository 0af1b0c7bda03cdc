"""The command that runs the races."""

import json
import os
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

import click
from rich import box
from rich.console import Console
from rich.table import Table

# These would hold OpenBLAS to older kernels than the processor has. It reads them when NumPy is imported.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)

COLUMNS = {
    "seconds": ("seconds", "{:.3g}".format),
    "ratio": ("ratio", "{:.2f}".format),
    "growth": ("memory", lambda size: f"{size / 1e6:,.0f} MB"),
    "error": ("error", "{:.1e}".format),
    "scores_error": ("scores", "{:.1e}".format),
    "one_thread": ("one thread", "{:.0%}".format),
    "quality": ("quality", str),
    "solver": ("solver", str),
    "passes": ("passes", "{:g}".format),
}


def select(races, names):
    chosen = {}
    for name in names:
        found = [race for race in races if name in race.name.split("/") or fnmatchcase(race.name, name)]
        if not found:
            raise click.UsageError(f"no race is called {name!r}: see --list")
        chosen |= {race.name: race for race in found}
    return chosen.values()


def show(rows, console):
    table = Table("contender", box=box.SIMPLE_HEAD)
    columns = {
        key: column
        for key, column in COLUMNS.items()
        if key == "seconds" or any(row.get(key) is not None for row in rows)
    }
    for heading, _ in columns.values():
        table.add_column(heading, justify="right")
    for row in rows:
        cells = ["" if row.get(key) is None else form(row[key]) for key, (_, form) in columns.items()]
        table.add_row(row["contender"], *(["failed"] if "failure" in row else cells))
    console.print(f"{rows[0]['race']}  {rows[0]['data'] or ''}", style="bold", soft_wrap=True)
    console.print(table)
    for row in rows:
        if "failure" in row:
            console.print(f"  {row['contender']}: {row['failure']}\n", soft_wrap=True)


def show_table(races, rows, markdown):
    from benchmarks import table

    lines = table.lines(races, rows)
    if markdown:
        click.echo(table.markdown(lines))
        return
    shown = Table(*(heading.replace(" ", "\n", 1) for heading in table.HEADINGS), box=box.SIMPLE_HEAD)
    for line in lines:
        shown.add_row(*line)
    Console(markup=False, highlight=False, width=200).print(shown)


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1)
@click.option(
    "--data",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=Path(tempfile.gettempdir(), "streampca-benchmarks"),
    envvar="STREAMPCA_BENCHMARK_DATA",
    show_envvar=True,
    help="Where workloads and their references are kept.",
)
@click.option("--only", multiple=True, help="A contender to run; 'ours' is each race's first. Repeatable.")
@click.option("--repeat", type=click.IntRange(1), default=1, help="Runs of each; the median is shown.")
@click.option(
    "--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Relative size of the data."
)
@click.option("--timeout", default=180.0, help="Seconds that a contender may take, with its preparation.")
@click.option("--prepare", is_flag=True, help="Make the data and references, and run nothing.")
@click.option("--list", "list_only", is_flag=True, help="Name the races and their contenders.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line in place of tables.")
@click.option("--markdown", is_flag=True, help="Print the closing table as Markdown.")
@click.option(
    "--from",
    "saved",
    type=click.File(),
    multiple=True,
    help="Run nothing: make the table from saved --json lines, of which later ones win. Repeatable.",
)
def main(names, prepare, list_only, as_json, markdown, saved, **options):
    """Race streampca against its peers, on Linux.

    NAMES are races (tall), groups (sweep) or patterns ('grid/fit.*'); the default is all but archive.
    Each race is shown as it ends, on standard error. One table of them all follows, worst first.

    Each contender runs in a fresh process, with the data in the page cache. Seconds include opening the
    files and exclude imports. Ratio is to the first contender. Memory is the peak growth of the resident set
    (on a cluster, the client's). Error is the largest relative error of an eigenvalue against float64, and
    scores that of their variances. One thread is the share of the time in which fewer than two were busy.
    """
    from benchmarks import runner
    from benchmarks.races import RACES

    if as_json and (markdown or saved):
        raise click.UsageError("save the --json lines first, then make the table with --from")
    races = select(RACES, names) if names else [race for race in RACES if list_only or saved or not race.cold]
    if saved:
        show_table(races, [json.loads(line) for file in saved for line in file if line.strip()], markdown)
        return
    settings, gathered = runner.Settings(**options), []
    console = Console(markup=False, highlight=False, stderr=True)
    for race in races:
        if list_only:
            click.echo(f"{race.name}: {'; '.join(race.contenders)}")
        elif prepare:
            if race.workload and not race.cold:
                with runner.prepared(race, settings) as path:
                    if race.reference:
                        runner.true_eigenvalues(race, path)
        elif rows := runner.run(race, settings):
            gathered += rows
            if as_json:
                click.echo("\n".join(map(json.dumps, rows)))
            else:
                show(rows, console)
    if gathered and not as_json:
        show_table(races, gathered, markdown)


if __name__ == "__main__":
    main()
