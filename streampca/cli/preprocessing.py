"""The flags that select and average data, and that say what is subtracted from it."""

from __future__ import annotations

import re
from typing import Any

import click

from streampca.cli import options
from streampca.cli.options import number_or_word

_TIME_OF_DAY = re.compile(r"[\d-]+[ T]\d\d?:\d\dZ?")


def _value(word: str) -> Any:
    """A number, unless it is written as no number is, such as the station "01234"."""
    word = word.strip()
    return word if word[:1] == "0" and word[1:2].isdigit() else number_or_word(word)


def _ends(text: str) -> list[str | None] | None:
    """The two ends of a range, None if open. As a time of day has colons, ".." may separate them."""
    ends = text.split(".." if ".." in text else ":")
    if len(ends) != 2 or _TIME_OF_DAY.fullmatch(text.strip()):
        return None
    return [end.strip() or None for end in ends]


def _sel(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any] | None:
    sel: dict[str, Any] = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not (name and equals and text):
            raise click.BadParameter("write NAME=LOW:HIGH, NAME=VALUE or NAME=A,B,C.")
        if name in sel:
            raise click.BadParameter(f"{name} is selected twice: give one range, or a list as {name}=A,B.")
        if ends := _ends(text):
            sel[name] = slice(*(end and number_or_word(end) for end in ends))
        else:
            sel[name] = [_value(word) for word in text.split(",") if word] if "," in text else _value(text)
    return sel or None


def _months(ctx: click.Context, param: click.Parameter, text: str | None) -> object:
    return [number_or_word(word) for word in text.split(",")] if text and text[0].isdigit() else text


def _lags(ctx: click.Context, param: click.Parameter, text: str | None) -> object:
    if not text:
        return None
    return [number_or_word(word) for word in text.split(",")] if "," in text else number_or_word(text)


def _period(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[str | None, ...] | None:
    if text is None:
        return None
    if not (ends := _ends(text)) or not any(ends):
        raise click.BadParameter("write FIRST:LAST, such as 1991:2020.")
    return tuple(ends)


def _climatology(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> object:
    names = tuple(name for value in values for name in value.split(","))
    return names[0] if len(names) == 1 else names or None


selection = options.together(
    options.variables("A variable or column to analyse. Repeatable."),
    click.option(
        "--dim",
        metavar="NAME",
        multiple=True,
        callback=options.names,
        help="A sample dimension. Repeatable. [default: time, else the first]",
    ),
    click.option(
        "--sel",
        metavar="NAME=LOW:HIGH",
        multiple=True,
        callback=_sel,
        help="Select by a coordinate: lon=-90:40, level=500, time=1950:2020 or station=a,b. Repeatable.",
    ),
    click.option(
        "--months", metavar="DJF|N,N...", callback=_months, help="Use only these months: initials or numbers."
    ),
    click.option(
        "--average",
        type=click.Choice(["day", "month", "season", "year"]),
        help="Use the mean of each complete period. A season is each run of --months.",
    ),
)
baseline = options.together(
    click.option(
        "--climatology",
        metavar="GROUP[,GROUP]|FILE",
        multiple=True,
        callback=_climatology,
        help="Remove the mean of each month, dayofyear, hour, ..., or of each member of a sample dimension.",
    ),
    click.option("--harmonics", type=int, metavar="N", help="Remove N harmonics of the annual cycle."),
    click.option(
        "--base-period",
        metavar="FIRST:LAST",
        callback=_period,
        help="Take the mean, climatology and harmonics from these dates, such as 1991:2020.",
    ),
    click.option("--detrend", type=int, metavar="DEGREE", help="Remove a polynomial trend."),
)
lags = click.option(
    "--lags",
    metavar="N|0,N...",
    callback=_lags,
    help="Join each sample with the N steps before it, or with those at these lags.",
)
