"""The command line. Its modules import the library only inside commands, so that `--help` is quick."""

import click

from streampca import __version__
from streampca.cli.apply import reconstruct, transform
from streampca.cli.decompose import decompose
from streampca.cli.failures import TidyGroup
from streampca.cli.fit import fit
from streampca.cli.grow import merge, refine, update
from streampca.cli.impute import impute
from streampca.cli.info import info
from streampca.cli.monitor import monitor
from streampca.cli.plot import plot


@click.group(
    cls=TidyGroup,
    commands=[fit, update, refine, merge, transform, reconstruct, impute, decompose, monitor, info, plot],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="streampca")
def main() -> None:
    """Exact, labelled principal component analysis of data larger than memory.

    \b
    streampca fit "sst/*.nc" -o model.nc -k 10 --weights coslat --climatology month
    streampca transform model.nc "sst/*.nc" -o scores.zarr
    """
