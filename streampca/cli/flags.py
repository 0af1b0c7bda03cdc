"""Rewording the library's messages, which name Python's options, so that they name flags."""

from __future__ import annotations

import re
import shlex
from ast import literal_eval
from collections.abc import Iterable

import click

# `name`, or name= with a simple value or none. Quotations match too, so that users' text is kept.
_VALUE = r"""r'[^']+'|'[\w.-]+'|"[\w.-]+"|True|False|-?\d(?:[\w.-]*\w)?|(?=[ ,.:;]|$)"""
_OPTION = re.compile(rf"`(?P<quoted>\w+)`|(?<![\w(/.=-])`?(?P<name>\w+)=(?P<value>{_VALUE})`?|(?<!\w)'[^']*'")

# Advice that names columns, as one string or a list of them. Their names may hold anything.
_TEXT = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_COLUMNS = re.compile(rf"(?<= )(labels|variables|dim)=({_TEXT}|\[{_TEXT}(?:, {_TEXT})*\])")
# The library's advice that is not just the name of an option, and what it is on the command line.
_PHRASES = {
    "sp.open's ": "",
    "give it first, as in orient(1, positive=...)": "add --mode N",
    "its name as 'variable'": "its name as variable=NAME",
    "truncate to fewer modes": "keep fewer modes with -k",
}
_COLUMN_FLAGS = {"labels": "--label", "variables": "--var", "dim": "--dim"}


def _column_flags(match: re.Match[str]) -> str:
    """The flag once for each column, quoted for the shell."""
    names = literal_eval(match[2])
    names = [names] if isinstance(names, str) else names
    if not all(name.isprintable() for name in names):
        return match[0]
    return " ".join(f"{_COLUMN_FLAGS[match[1]]} {shlex.quote(name)}" for name in names)


def with_flags(message: str, commands: Iterable[click.Command]) -> str:
    """Replace the options in a message by the flags that any of these commands has for them."""
    for phrase, replacement in _PHRASES.items():
        message = message.replace(phrase, replacement)
    message = _COLUMNS.sub(_column_flags, message)
    options = {
        param.name: param
        for group in commands
        for command in (*getattr(group, "commands", {}).values(), group)
        for param in command.params
        if isinstance(param, click.Option)
    }

    def reworded(match: re.Match[str]) -> str:
        if (option := options.get(match["quoted"] or match["name"])) is None:
            return match[0]
        flag, value = next(flag for flag in option.opts if flag.startswith("--")), match["value"]
        if value and value.startswith("r'"):  # the shell needs its quotes too
            return f"{flag} {value[1:]}"
        if value == "False":
            return option.secondary_opts[0] if option.secondary_opts else f"no {flag}"
        return flag + " " + value.strip("'\"") if value and value != "True" else flag

    return _OPTION.sub(reworded, message)
