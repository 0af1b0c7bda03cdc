"""The command that maps the regression of a field on an index."""

import click

COMMANDS: list[click.Command] = []
