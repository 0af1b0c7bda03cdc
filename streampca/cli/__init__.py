"""The command line: its group of commands, and how they end when something goes wrong.

The modules of this package import the library only inside commands, so that `--help` is quick.
"""

import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn

import click

from streampca import __version__
from streampca.cli.apply import anomalies, decompose, impute, info, monitor, reconstruct, transform
from streampca.cli.coupled import coupled
from streampca.cli.derive import calibrate, orient, rotate
from streampca.cli.fit import fit, merge, refine, update
from streampca.cli.flags import with_flags
from streampca.cli.plot import plot
from streampca.cli.regress import regress
from streampca.cli.report import contributions, cos2, loadings, report, spectrum
from streampca.errors import InputError

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class _Terminated(KeyboardInterrupt):
    """Raised with the number of SIGTERM or SIGHUP, so that they get the same clean-up as Ctrl-C."""


class _CommandGroup(click.Group):
    """Reports each warning or failure as one line on standard error, after the command has cleaned up."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _raising_on_signals(), warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except click.UsageError as error:
            _fail(ctx, f"{error.format_message()} (see {(error.ctx or ctx).command_path} --help)", 2)
        except BrokenPipeError:
            raise  # click ends quietly, as a reader such as `head` expects.
        except InputError as error:
            _fail(ctx, with_flags(str(error), self.commands.values()), 1)
        except (OSError, ImportError) as error:
            _fail(ctx, error, 1)
        except MemoryError:
            _fail(ctx, "out of memory: close other programs or lower --memory", 1)
        except _Terminated as terminated:
            (number,) = terminated.args
            _fail(ctx, "terminated" if number == signal.SIGTERM else "hung up", 128 + number)
        except KeyboardInterrupt:
            _fail(ctx, "interrupted", 128 + signal.SIGINT)


def _fail(ctx: click.Context, message: object, status: int) -> NoReturn:
    with suppress(OSError):  # after a hangup there is no terminal
        click.echo(f"Error: {_one_line(message)}", err=True)
    ctx.exit(status)


def _show_warning(message: object, *_: object, **__: object) -> None:
    click.echo(f"Warning: {_one_line(with_flags(str(message), main.commands.values()))}", err=True)


def _one_line(message: object) -> str:
    return " ".join(str(message).splitlines())


@contextmanager
def _raising_on_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into `_Terminated` for the length of the block."""
    received: list[int] = []

    def stop(number: int, frame: FrameType | None) -> None:
        # The terminal and the shell each send a hangup, and the second must not cut the clean-up short.
        if number == signal.SIGTERM or not received:
            received.append(number)
            raise _Terminated(number)

    # A signal that is ignored, as under nohup, stays so.
    handled = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, stop) for number in handled}
    try:
        yield
    except OSError:
        if received:  # the progress bar fails to erase itself from a closed terminal
            raise _Terminated(received[0]) from None
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@click.group(
    cls=_CommandGroup,
    commands=[
        fit,
        update,
        refine,
        merge,
        transform,
        reconstruct,
        anomalies,
        impute,
        decompose,
        monitor,
        info,
        plot,
        coupled,
        report,
        spectrum,
        loadings,
        contributions,
        cos2,
        orient,
        rotate,
        calibrate,
        regress,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="streampca")
def main() -> None:
    """Exact, labelled principal component analysis of data larger than memory.

    \b
    streampca fit "sst/*.nc" -o model.nc -k 10 --weights coslat --climatology month
    streampca transform model.nc "sst/*.nc" -o scores.zarr
    """
