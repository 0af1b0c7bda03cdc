"""Rewording the library's messages, which name Python's options, so that they name flags."""

from __future__ import annotations

import re
from collections.abc import Iterable

import click

# `name`, or name= with a simple value or none. Quotations match too, so that users' text is kept.
_VALUE = r"""r'[^']+'|'[\w.-]+'|"[\w.-]+"|True|False|-?\d(?:[\w.-]*\w)?|(?=[ ,.:;]|$)"""
_OPTION = re.compile(rf"`(?P<quoted>\w+)`|(?<![\w(/.=-])`?(?P<name>\w+)=(?P<value>{_VALUE})`?|(?<!\w)'[^']*'")


def with_flags(message: str, commands: Iterable[click.Command]) -> str:
    """Replace the options in a message by the flags that any of these commands has for them."""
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

    return _OPTION.sub(reworded, message.replace("sp.open's ", ""))
