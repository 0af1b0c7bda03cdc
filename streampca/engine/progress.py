"""The progress bar: one line for a whole job, such as a fit, whose stages are mostly passes over the data.

A job only counts. One thread draws all the jobs that have run for a while, so a short call costs next to
nothing, and calls that overlap each have a line.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import Lock, RLock, Thread
from time import monotonic, sleep
from typing import TYPE_CHECKING, NamedTuple

from streampca.engine.scheduler import Advance
from streampca.readers import Source

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.live import Live

# The name of a reduction that reads only a fraction of the data, and so is not counted as a pass.
WARM_START = "warm start"

_DELAY = 0.3  # seconds before a job is first drawn
_REDRAW = 0.2  # and between frames on a terminal
_LOG_EVERY = 30  # or between lines in a file, where none can be redrawn
_CLOSED = (OSError, ValueError)  # from writing to a terminal that has gone, and to a closed file


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def _per_second(nbytes: float) -> str:
    if nbytes >= 1e9:
        return f"{nbytes / 1e9:.1f} GB/s"
    return f"{nbytes / 1e6:.0f} MB/s" if nbytes >= 1e7 else f"{nbytes / 1e6:.1f} MB/s"


class Status(NamedTuple):
    """A job's line: what it is doing, the share that is done if that is known, and the rate and time."""

    heading: str
    share: float | None
    details: str


@dataclass(eq=False)
class _Stage:
    """A part of a job. One with no `total` counts steps, and is not a pass."""

    label: str
    total: float | None
    nbytes: int
    start: float
    end: float | None = None
    completed: float = 0

    @property
    def is_pass(self) -> bool:
        return self.total is not None and self.label != WARM_START

    @property
    def share(self) -> float:
        return min(self.completed / self.total, 1) if self.total and self.end is None else 1

    def rate(self, now: float) -> str:
        seconds = (now if self.end is None else self.end) - self.start
        if not self.completed or seconds <= 0:
            return ""
        if self.nbytes:
            return _per_second(self.share * self.nbytes / seconds)
        return f"{self.completed / seconds:,.1f} blocks/s"


@dataclass(eq=False)
class Job:
    """The progress of one call, which any thread may advance or read.

    Attributes
    ----------
    label : str
        Such as "fit".
    lasting : bool
        Whether its line stays when it is done.
    running : _Stage or None
        The stage in hand.
    passes : list of _Stage
        The passes that have ended.
    expected : int
        About how many passes there will be in all; fewer than have started if that is not known.
    nbytes : int
        The decoded bytes of each pass to come; 0 if they are not known.
    opening : bool
        Whether the data is still being opened.
    """

    label: str
    lasting: bool = False
    start: float = field(default_factory=monotonic)
    running: _Stage | None = None
    passes: list[_Stage] = field(default_factory=list)
    expected: int = 0
    nbytes: int = 0
    opening: bool = True
    lock: Lock = field(default_factory=Lock)

    def _started(self) -> list[_Stage]:
        return self.passes + ([self.running] if self.running and self.running.is_pass else [])

    def expect(self, passes: int | None, nbytes: int) -> None:
        with self.lock:
            self.expected = 0 if passes is None else len(self._started()) + passes
            self.nbytes, self.opening = nbytes, False

    @contextmanager
    def stage(self, label: str, total: int | None) -> Iterator[Advance]:
        """Run a stage. One that lies inside another is only a part of that, and is not shown."""
        if self.running is not None:
            yield _ignore
            return
        stage = _Stage(label, total, self.nbytes, monotonic())

        def advance(advance: float = 0, completed: float | None = None, total: float | None = None) -> None:
            with self.lock:
                stage.completed = advance + (stage.completed if completed is None else completed)
                stage.total = stage.total if total is None else total

        with self.lock:
            self.running, self.opening = stage, False
        try:
            yield advance
        finally:
            with self.lock:
                self.running, stage.end = None, monotonic()
                if stage.is_pass:
                    self.passes.append(stage)

    def status(self, now: float) -> Status:
        """Say how far the job is."""
        with self.lock:
            stage, passes, elapsed = self.running, self._started(), _clock(now - self.start)
            if stage is not None and not stage.is_pass:
                step = f", step {stage.completed + 1:,.0f}" if stage.completed and not stage.total else ""
                return Status(f"{self.label}: {stage.label}{step}", None, elapsed)
            if not passes or (stage is None and len(passes) >= self.expected):
                return Status(f"{self.label}: {'opening' if self.opening else 'computing'}", None, elapsed)
            count, latest = len(passes), passes[-1]
            # The pace is that of the last two passes, with the work between them.
            recent = passes[-2:]
            done = len(recent) - 1 + latest.share
            left = 1 - latest.share + max(self.expected - count, 0)
            remaining = f"{_clock(left * (now - recent[0].start) / done)} left" if done else ""
            heading, share = f"pass {count}", latest.share
            if count <= self.expected:
                heading, share = f"{heading} of about {self.expected}", 1 - left / self.expected
            elif remaining and self.label != latest.label:
                remaining += " in this pass"
            details = ", ".join(filter(None, (latest.rate(now), remaining)))
            if self.label == latest.label:  # a pass that is a job by itself
                return Status(self.label, share, details or elapsed)
            return Status(f"{self.label}: {heading}", share, details or elapsed)

    def summary(self, now: float) -> Status:
        """Say what the finished job did."""
        count, heading = len(self.passes), self.label
        if labels := [label for label in dict.fromkeys(s.label for s in self.passes) if label != heading]:
            heading += f": {count} pass{'es' * (count > 1)} ({', '.join(labels)})"
        return Status(heading, 1, _clock(now - self.start))


def _ignore(**_: object) -> None:
    pass


def _lines(statuses: list[Status], console: Console) -> RenderableType:
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 1))
    for heading, share, details in statuses:
        cells: list[RenderableType] = [Text(heading)]
        if _can_redraw(console):
            width = min(max(console.width - 66, 5), 40)
            cells.append(ProgressBar(None if share is None else 1, share or 0, width))
        table.add_row(*cells, Text(details if share is None else f"{share:4.0%} {details}"))
    return table


def _can_redraw(console: Console) -> bool:
    return console.is_interactive or console.is_jupyter


def _console() -> Console:
    from rich.console import Console

    class QuietConsole(Console):
        def on_broken_pipe(self) -> None:
            """Fall silent. By default, rich would end the program and discard its standard output."""
            self.quiet = True

    return QuietConsole(stderr=True)


class _Display:
    """Draws the open jobs on standard error, from a thread that lives while there are any."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = RLock()  # the garbage collector may end a job, in a generator, while one is drawn
        self._due: dict[Job, float] = {}  # when each job is next to be drawn
        self._live: Live | None = None
        self._ticking = False

    @contextmanager
    def showing(self, job: Job) -> Iterator[None]:
        """Draw a job until it ends, and then erase it."""
        done = False
        try:
            with self._lock:
                self._due[job] = job.start + _DELAY
                if not self._ticking:
                    Thread(target=self._tick, name="streampca-progress", daemon=True).start()
                    self._ticking = True
            yield
            done = True
        finally:
            with self._lock:
                self._due.pop(job, None)
                with suppress(*_CLOSED):  # a closed terminal must not cost the job its result
                    if self._live is not None:
                        self._draw()
                    if done and job.lasting:
                        console = self._live.console if self._live else _console()
                        console.print(_lines([job.summary(monotonic())], console))

    def _tick(self) -> None:
        while True:
            sleep(_REDRAW)
            with self._lock:
                self._ticking = False  # so that if this thread ends here, the next job starts another
                if not self._due:
                    return
                with suppress(*_CLOSED):
                    self._draw()
                self._ticking = True

    def _draw(self) -> None:
        now = monotonic()
        if not (jobs := [job for job, due in self._due.items() if due <= now]):
            live, self._live = self._live, None
            if live is not None:
                live.stop()
            return
        console = self._live.console if self._live else _console()
        lines = _lines([job.status(now) for job in jobs], console)
        if not _can_redraw(console):
            self._due.update(dict.fromkeys(jobs, now + _LOG_EVERY))
            console.print(lines)
            return
        if self._live is None:
            from rich.live import Live

            self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
            self._live.start()
        self._live.update(lines, refresh=True)


_display = _Display()
if hasattr(os, "register_at_fork"):  # a child has no drawing thread, which may have held the lock
    os.register_at_fork(after_in_child=_display.reset)
_job: ContextVar[Job | None] = ContextVar("streampca_job", default=None)


def _wanted(show: bool | None) -> bool:
    if show is not None:
        return show
    stream = getattr(sys.stderr, "rich_proxied_file", sys.stderr)  # a bar that is showing wraps the stream
    try:
        return bool(stream.isatty())
    except (AttributeError, ValueError):  # there is none, or it is closed
        return False


@contextmanager
def progress_job(show: bool | None, label: str) -> Iterator[None]:
    """Show one bar for all the passes that this thread makes. With `show=None`, only on a terminal.

    Inside another job, it is a part of that one.
    """
    if _job.get() is not None or not _wanted(show):
        yield
        return
    token = _job.set(job := Job(label, lasting=bool(show)))
    try:
        with _display.showing(job):
            yield
    finally:
        _job.reset(token)


@contextmanager
def progress_bar(show: bool | None, label: str, total: int | None) -> Iterator[Advance]:
    """Follow a stage of the open job, or else of a job of its own. With `show=None`, only on a terminal."""
    if (job := _job.get()) is not None and show is not False:
        with job.stage(label, total) as advance:
            yield advance
    elif _wanted(show):
        # This job is not made the open one, as a generator may hold it while its caller does other work.
        with _display.showing(job := Job(label, lasting=bool(show))), job.stage(label, total) as advance:
            yield advance
    else:
        yield _ignore


def expect(passes: int, nbytes: int) -> None:
    """Say that about so many passes, of `nbytes` decoded bytes each, have yet to start."""
    if (job := _job.get()) is not None:
        job.expect(passes, nbytes)


def expect_reading(source: Source, passes: int | None = None) -> None:
    """Say that the passes to come read `source`, and about how many there are if that is known."""
    if (job := _job.get()) is not None:
        job.expect(passes, source.n_samples * source.n_features * source.item_size)
