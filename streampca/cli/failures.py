"""How a command ends when something goes wrong: one line on standard error, after cleaning up."""

import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn

import click

from streampca.errors import InputError

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Stopped(KeyboardInterrupt):
    """SIGTERM or SIGHUP, raised with its number so that it unwinds through the same clean-up as Ctrl-C."""


class TidyGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _signals_raise(), warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except click.UsageError as error:
            _fail(ctx, f"{error.format_message()} (see {(error.ctx or ctx).command_path} --help)", 2)
        except BrokenPipeError:
            raise  # click ends quietly, as a reader such as `head` expects.
        except (InputError, OSError, ImportError) as error:
            _fail(ctx, error, 1)
        except MemoryError:
            _fail(ctx, "out of memory: close other programs or lower --memory", 1)
        except Stopped as stopped:
            (number,) = stopped.args
            _fail(ctx, "terminated" if number == signal.SIGTERM else "hung up", 128 + number)
        except KeyboardInterrupt:
            _fail(ctx, "interrupted", 128 + signal.SIGINT)


def _fail(ctx: click.Context, message: object, status: int) -> NoReturn:
    with suppress(OSError):  # after a hangup there is no terminal
        click.echo(f"Error: {_one_line(message)}", err=True)
    ctx.exit(status)


def _show_warning(message: object, *_: object, **__: object) -> None:
    click.echo(f"Warning: {_one_line(message)}", err=True)


def _one_line(message: object) -> str:
    return " ".join(str(message).splitlines())


@contextmanager
def _signals_raise() -> Iterator[None]:
    received: list[int] = []

    def stop(number: int, frame: FrameType | None) -> None:
        # The terminal and the shell each send a hangup, and the second must not cut the clean-up short.
        if number == signal.SIGTERM or not received:
            received.append(number)
            raise Stopped(number)

    # A signal that is ignored, as under nohup, stays so.
    heeded = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, stop) for number in heeded}
    try:
        yield
    except OSError:
        if received:  # the progress bar fails to erase itself from a closed terminal
            raise Stopped(received[0]) from None
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
