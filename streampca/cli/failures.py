"""How a command ends when something goes wrong: one line on standard error, after cleaning up."""

import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

import click

from streampca.errors import InputError


class Stopped(KeyboardInterrupt):
    """SIGTERM, raised so that it unwinds through the same clean-up as Ctrl-C."""


class TidyGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _sigterm_raises(), warnings.catch_warnings():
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
        except Stopped:
            _fail(ctx, "terminated", 128 + signal.SIGTERM)
        except KeyboardInterrupt:
            _fail(ctx, "interrupted", 128 + signal.SIGINT)


def _fail(ctx: click.Context, message: object, status: int) -> NoReturn:
    click.echo(f"Error: {_one_line(message)}", err=True)
    ctx.exit(status)


def _show_warning(message: object, *_: object, **__: object) -> None:
    click.echo(f"Warning: {_one_line(message)}", err=True)


def _one_line(message: object) -> str:
    return " ".join(str(message).splitlines())


@contextmanager
def _sigterm_raises() -> Iterator[None]:
    def stop(number: int, frame: FrameType | None) -> NoReturn:
        raise Stopped

    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
